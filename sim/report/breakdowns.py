"""A run taken apart: by table, by rank, by metric, and against its prediction."""

from collections.abc import Iterator

from sim.report.detail_facts import a_step
from sim.report.outline import Facts, Grid, Section, grid, without_blanks
from sim.results.documents import distribution
from sim.results.runs import Run
from sim.results.summary import CacheTotals, HostTotals, Measurement, RankTotals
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
    yield from map(without_blanks, _by_part(run))
    rows = [
        [name, *(show(name, values[key]) for key in _STATISTICS)]
        for name, values in run.per_step.items()
        if values["max"]
    ]
    yield Grid(f"Per step, over {counted(len(run.steps), 'step')}", ["Metric", *_STATISTICS], rows)
    if tail := list(_slow_tail(run)):
        yield Facts("The slow tail", tail)


def _by_part(run: Run) -> Iterator[Grid]:
    # One cache for each rank is what the figures by rank already show.
    if len({cache.rank for cache in run.caches}) < len(run.caches):
        yield grid("Caches", map(_cache, run.caches), 3)
    if len(run.ranks) > 1:
        busiest = f"the busiest reads {show_number(run.totals.imbalance)}x the mean"
        title = "By rank, in a mean step" + (f": {busiest}" if run.totals.imbalance else "")
        yield grid(title, (_rank(run, rank) for rank in run.ranks), 2)
        yield grid("By host, in a mean step", (_host(run, host) for host in run.hosts))
    if run.tables:
        tiers = run.config.placement
        rows = [
            [t.name, tiers[t.name], a_step(run, t.unique_misses), a_step(run, t.rows_written)]
            for t in run.tables
        ]
        yield Grid("By table, in a mean step", ["Table", "Tier", "Misses", "Rows written"], rows, 2)


def prediction_grid(replay: Measurement) -> Grid:
    rows = []
    for name, entry in replay.prediction.items():
        form = "{:+.3f}" if name == "offload_efficiency" else "{:+.0%}"
        error = "n/a" if entry.error is None else form.format(entry.error)
        ends = f" ({show(name, entry.low)} to {show(name, entry.high)})" if entry.high else ""
        rows.append([name, show(name, entry.predicted) + ends, show(name, entry.measured), error])
    title = f"Predicted ({replay.prediction_basis}) against measured"
    return Grid(title, ["Mean of a step", "Predicted", "Measured", "Error"], rows)


def _cache(cache: CacheTotals) -> dict[str, str]:
    return {
        "Rank": str(cache.rank),
        "Tables": listing(cache.tables, 3),
        "Rows": f"{cache.dim} x {cache.dtype}, {cache.pooling}",
        "L1": show_bytes(cache.cache_rows * cache.row_bytes),
        "L1 rows": f"{cache.cache_rows:,}",
        "L2": show_bytes(cache.l2_rows * cache.row_bytes),
        "Hit rate": show_share(cache.hit_rate),
        "HBM": show_bytes(cache.hbm_bytes),
        "DRAM": show_bytes(cache.dram_bytes),
    }


def _rank(run: Run, rank: RankTotals) -> dict[str, str]:
    owners = run.config.table_ranks
    return {
        "Rank": str(rank.rank),
        "Tables": listing((t for t in owners if owners[t] == rank.rank), 4)
        if owners
        else "a part of each",
        **({"Host": str(rank.host)} if len(run.hosts) > 1 else {}),
        "Hit rate": show_share(rank.hit_rate),
        "Rows read": a_step(run, rank.rows_read),
        "Rows written": a_step(run, rank.rows_written),
        "Prefetch": show_ms(rank.prefetch_duration_ms / run.totals.steps),
        "HBM": show_bytes(rank.hbm_bytes),
    }


def _host(run: Run, host: HostTotals) -> dict[str, str]:
    return {
        "Host": str(host.host),
        "Rows read": a_step(run, host.rows_read),
        "Rows written": a_step(run, host.rows_written),
        "Drives busy": show_share(host.drive_utilisation),
        "Written a day": show_bytes(host.written_bytes_per_day, decimal=True),
        "DRAM": show_bytes(host.dram_bytes),
    }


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
        if rate := distribution(rates.finish())["p10"]:
            slow = show_ms(run.per_step[time]["p90"])
            yield label, f"p90 time {slow}, p10 throughput {show_rate(rate)}"
