"""A run taken apart: by table, by rank, by metric, and against its prediction."""

from collections.abc import Iterator

from sim.report.outline import Facts, Grid, Section
from sim.results import CacheTotals, Measurement, Run, distribution
from sim.support.scratch import Spool, pieces
from sim.support.units import (
    counted,
    listing,
    show_bytes,
    show_ms,
    show_number,
    show_rate,
    show_share,
)
from sim.totals import show

_STATISTICS = ("median", "p10", "p90", "p99", "mean", "min", "max")


def breakdowns(run: Run) -> Iterator[Section]:
    # One cache for each rank is what the figures by rank already show.
    if len({cache.rank for cache in run.caches}) < len(run.caches):
        yield _caches(run.caches)
    if len(run.ranks) > 1:
        yield from _job(run)
    if run.tables:
        rows = [
            [
                t.name,
                run.config.placement[t.name],
                f"{t.unique_misses:,}",
                f"{t.rows_written:,}",
            ]
            for t in run.tables
        ]
        yield Grid("By table", ["Table", "Tier", "Misses", "Rows written"], rows, 2)
    rows = [
        [name, *(show(name, values[key]) for key in _STATISTICS)]
        for name, values in run.per_step.items()
    ]
    yield Grid(f"Per step, over {counted(len(run.steps), 'step')}", ["Metric", *_STATISTICS], rows)
    yield Facts("The slow tail", list(_slow_tail(run)))


def _caches(caches: list[CacheTotals]) -> Grid:
    rows = [
        [
            str(cache.rank),
            listing(cache.tables, 3),
            f"{cache.dim} x {cache.dtype}, {cache.pooling}",
            f"{cache.cache_rows:,}",
            f"{cache.l2_rows:,}",
            show_share(cache.hit_rate),
            show_bytes(cache.hbm_bytes),
            show_bytes(cache.dram_bytes),
        ]
        for cache in caches
    ]
    headers = ["Rank", "Tables", "Rows", "L1 rows", "L2 rows", "Hit rate", "HBM", "DRAM"]
    return Grid("Caches", headers, rows, 3)


def _slow_tail(run: Run) -> Iterator[tuple[str, str]]:
    for label, amount, time in (
        ("Reads", "read_bytes", "read_duration_ms"),
        ("Writes", "written_bytes", "write_duration_ms"),
    ):
        parts = (run.steps[part] for part in pieces(0, len(run.steps)))
        rates = Spool(float)
        for steps in parts:
            busy = (steps[amount] > 0) & (steps[time] > 0)
            rates.append(1e3 * steps[amount][busy] / steps[time][busy])
        rate = distribution(rates.finish())["p10"]
        yield (
            label,
            f"p90 time {show_ms(run.per_step[time]['p90'])}, p10 throughput {show_rate(rate)}",
        )


def prediction_grid(replay: Measurement) -> Grid:
    rows = []
    for name, entry in replay.prediction.items():
        form = "{:+.3f}" if name == "offload_efficiency" else "{:+.0%}"
        error = "n/a" if entry.error is None else form.format(entry.error)
        rows.append([name, show(name, entry.predicted), show(name, entry.measured), error])
    return Grid(
        f"Predicted ({replay.prediction_basis}) against measured",
        ["Mean of a step", "Predicted", "Measured", "Error"],
        rows,
    )


def _job(run: Run) -> Iterator[Section]:
    table_ranks = run.config.table_ranks or {}
    rows = [
        [
            str(rank.rank),
            listing((name for name, owner in table_ranks.items() if owner == rank.rank), 4)
            if table_ranks
            else "a part of each",
            str(rank.host),
            show_share(rank.hit_rate),
            f"{rank.rows_read:,}",
            f"{rank.rows_written:,}",
            show_ms(rank.prefetch_duration_ms / run.totals.steps),
            show_bytes(rank.hbm_bytes),
        ]
        for rank in run.ranks
    ]
    title = f"By rank: the busiest reads {show_number(run.totals.imbalance)}x the mean"
    yield Grid(
        title,
        ["Rank", "Tables", "Host", "Hit rate", "Rows read", "Rows written", "Mean prefetch", "HBM"],
        rows,
        2,
    )
    rows = [
        [
            str(host.host),
            f"{host.rows_read:,}",
            f"{host.rows_written:,}",
            show_share(host.drive_utilisation),
            show_bytes(host.written_bytes_per_day, decimal=True),
            show_bytes(host.dram_bytes),
        ]
        for host in run.hosts
    ]
    yield Grid(
        "By host",
        ["Host", "Rows read", "Rows written", "Drives busy", "Written a day", "DRAM"],
        rows,
    )
