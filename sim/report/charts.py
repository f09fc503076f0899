"""Which charts each result gets. They draw the same trimmed records that its summary adds up."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator

from sim.model.ranking import best_value
from sim.report.detail_facts import components
from sim.report.drawing import (
    COLOURS,
    MARKERS,
    Chart,
    against_size,
    bars,
    lines,
    plain_numbers,
)
from sim.report.outline import printable
from sim.report.sweep_charts import sweep_charts
from sim.report.tuning_outline import trade_off_title
from sim.results.curves import CurvePoint, Curves
from sim.results.inspection import Inspection
from sim.results.runs import Result, Run
from sim.results.summary import Extrapolation, RankTotals, TableTotals
from sim.support.units import show_bytes, unit_of_bytes
from sim.wording.settings import label, varied

if TYPE_CHECKING:
    from sim.commands.tune.result import TunedSetup, Tuning

_MOST_CURVES = 9
# Each curve's name, and its points as (cache rows, hit rate).
_MissCurves = Mapping[str, Sequence[tuple[int, float | None]]]


def run_charts(run: Run) -> Iterator[Chart]:
    if run.forecast and (beyond := run.extrapolation):
        yield Chart(
            "Misses over the whole job", partial(_course, run.forecast.recorded_steps, beyond)
        )
        yield from (c._replace(title=f"{c.title}, as recorded") for c in _step_charts(run))
    else:
        yield from _step_charts(run)
    yield from _whole_run_charts(run)


def _step_charts(run: Run) -> Iterator[Chart]:
    steps, how = run.steps, "measured" if run.replay else "predicted"
    numbers = steps["step"]
    rows = {"distinct rows": steps["unique_indices"], "misses": steps["unique_misses"]}
    yield Chart("Distinct rows and misses", lambda axes: lines(axes, numbers, rows, "rows a step"))

    def durations(axes: Any) -> None:
        axes.axhline(run.config.step_time_ms, color="black", linestyle="--", label="step time")
        lines(
            axes,
            numbers,
            {"prefetch duration": steps["prefetch_duration_ms"], "waiting": steps["stall_ms"]},
            "ms",
        )

    yield Chart(f"Prefetch duration against the step time ({how})", durations)
    period_ms = np.maximum(
        steps["stall_ms"]
        + np.maximum(run.config.step_time_ms, steps["compute_duration_ms"] if run.replay else 0),
        1e-6,
    )
    rates = {
        "read": steps["read_bytes"] / period_ms / 1e3,
        "written": steps["written_bytes"] / period_ms / 1e3,
    }
    yield Chart(
        "Bandwidth of rows, over each step and its wait",
        lambda axes: lines(axes, numbers, rates, "MB/s"),
    )


def _whole_run_charts(run: Run) -> Iterator[Chart]:
    yield Chart(
        "Memory by component",
        partial(_measured_memory if run.replay else _modelled_memory, run),
    )
    if run.replay and (errors := run.replay.prediction):
        times = {
            name[:-3].replace("_", " "): e for name, e in errors.items() if name.endswith("_ms")
        }
        series = {
            "predicted": [entry.predicted or 0 for entry in times.values()],
            "measured": [entry.measured or 0 for entry in times.values()],
        }
        draw = partial(bars, names=list(times), series=series, unit="mean ms a step")
        yield Chart("Predicted against measured", draw)
    if run.tables:
        yield _traffic("table", {table.name: table for table in run.tables})
    if len(run.ranks) > 1:
        yield _traffic("rank", {f"rank {rank.rank}": rank for rank in run.ranks})


def _traffic(by: str, parts: Mapping[str, TableTotals | RankTotals]) -> Chart:
    series = {
        "misses": [part.unique_misses for part in parts.values()],
        "written": [part.rows_written for part in parts.values()],
    }
    return Chart(f"Traffic by {by}", partial(bars, names=list(parts), series=series, unit="rows"))


def result_charts(result: Result) -> Iterator[Chart]:
    runs = [run for run in result.runs if not run.error]
    if len(runs) == 1:
        yield from run_charts(runs[0])
        return
    yield from sweep_charts(result)
    chosen = best_value(runs)
    for chart in run_charts(chosen):
        yield chart._replace(title=f"{label(chosen, varied(runs))}: {chart.title}")


def curves_charts(curves: Curves) -> Iterator[Chart]:
    def points(curve: list[CurvePoint]) -> list[tuple[int, float | None]]:
        return [(point["cache_rows"], point["hit_rate"]) for point in curve]

    estimate = " (an estimate)" if curves.curve[0]["estimate"] else ""
    yield Chart(
        f"LRU's miss curve{estimate}", partial(_miss_curves, {"lru": points(curves.curve)}, None)
    )
    tables = sorted(curves.trace.tables, key=lambda table: -table.distinct_rows)[:_MOST_CURVES]
    if len(tables) > 1:
        own = {table.name: points(curves.table_curves[table.name]) for table in tables}
        yield Chart(
            f"The largest tables, each with a cache to itself{estimate}",
            partial(_miss_curves, own, None),
        )


def inspection_charts(inspection: Inspection) -> Iterator[Chart]:
    tables, trace = inspection.tables, inspection.trace
    names = [table["name"] for table in tables]
    sizes = {
        "lookups": [t["lookups"] / trace.steps for t in tables],
        "distinct rows": [t["distinct_rows_per_step"] for t in tables],
    }
    yield Chart(
        "A step, by table", partial(bars, names=names, series=sizes, unit="mean count a step")
    )
    skews = {"skew": [100 * (table["hottest_1pct_share"] or 0) for table in tables]}
    yield Chart(
        "Skew",
        partial(bars, names=names, series=skews, unit="% of lookups on the hottest 1% of rows"),
    )
    counts = {
        "lookups": trace.step_lookups(),
        "distinct rows": trace.step_rows(slice(0, trace.steps)),
    }
    yield Chart(
        "Lookups and distinct rows",
        lambda axes: lines(axes, np.arange(trace.steps), counts, "count a step"),
    )


def tuning_charts(tuning: "Tuning") -> Iterator[Chart]:
    run, curves = tuning.best, {name: list(own.items()) for name, own in tuning.hit_rates.items()}
    if len(tuning.trade_off) > 1:
        yield Chart(trade_off_title(tuning), partial(_trade_off, tuning))
    mark = ("recommended" if tuning.recommendation else "closest", run.config.cache_rows)
    yield Chart("Miss curves, and the sizes that were tried", partial(_miss_curves, curves, mark))
    yield from run_charts(run)


def _miss_curves(curves: _MissCurves, mark: tuple[str, int] | None, axes: Any) -> None:
    misses = {
        name: [(rows, 100 * (1 - rate)) for rows, rate in points if rate is not None]
        for name, points in curves.items()
    }
    against_size(axes, misses, "misses, % of distinct rows")
    if mark:
        axes.axvline(mark[1], color="black", linestyle=":", label=f"{mark[0]}: {mark[1]:,} rows")


def _trade_off(tuning: "Tuning", axes: Any) -> None:
    """Against the drives, with a line for each L2; or against DRAM, if the drives do not vary."""
    points, cost = tuning.trade_off, tuning.cost if tuning.minimize == "cost" else None
    by_drives = len({point.drives for point in points}) > 1
    hbm_unit, hbm_size = unit_of_bytes(max(point.hbm_bytes for point in points))
    dram_unit, dram_size = unit_of_bytes(max(point.dram_bytes for point in points))

    def place(point: "TunedSetup") -> tuple[float, float]:
        across = point.drives if by_drives else point.dram_bytes / dram_size
        return across, point.cost or 0 if cost else point.hbm_bytes / hbm_size

    series = defaultdict(list)
    for point in points:
        dram = f", {show_bytes(point.dram_bytes)} of DRAM" if by_drives and point.l2_rows else ""
        series[printable(point.device)[-40:] + dram].append(place(point))
    for at, (name, places) in enumerate(series.items()):
        axes.plot(*zip(*sorted(places), strict=True), marker=MARKERS[at % len(MARKERS)], label=name)
    [chosen] = (point for point in points if point.chosen)
    axes.plot(*place(chosen), "o", color="black", fillstyle="none", markersize=14, label="chosen")
    across = "drives on a host" if by_drives else f"DRAM of a host, {dram_unit}"
    up = f"cost, {printable(cost.currency)}".rstrip(", ") if cost else f"HBM of a rank, {hbm_unit}"
    axes.set(xlabel=across, ylabel=up)
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=by_drives))
    plain_numbers(axes.xaxis, axes.yaxis)


def _course(recorded: int, beyond: Extrapolation, axes: Any) -> None:
    for name, colour, points in (
        ("recorded", COLOURS[0], [p for p in beyond.course if p.to_step <= recorded]),
        ("forecast", COLOURS[1], [p for p in beyond.course if p.to_step > recorded]),
    ):
        edges = np.maximum([points[0].from_step, *(point.to_step for point in points)], 0.5)
        best, low, high = (
            [getattr(p, f"unique_misses{end}") for p in points] for end in ("", "_low", "_high")
        )
        axes.stairs(best, edges, baseline=None, color=colour, linewidth=2, label=name)
    axes.stairs(high, edges, baseline=low, fill=True, color=colour, alpha=0.2, label="its range")
    if step := beyond.fills_at_step:
        axes.axvline(step, color="black", linestyle=":", label="L1 fills")
    axes.set(xscale="log", xlabel="step (log scale)", ylabel="misses a step")
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    plain_numbers(axes.xaxis, axes.yaxis)


def _measured_memory(run: Run, axes: Any) -> None:
    names = {
        "cache_bytes": "L1 and overflow rows",
        "memtable_bytes": "memtables",
        "table_readers_bytes": "index, filters",
        "block_cache_bytes": "block cache",
    }
    unit, size = unit_of_bytes(max(run.totals[name] for name in names))
    series = {shown: run.steps[name] / size for name, shown in names.items() if run.totals[name]}
    lines(axes, run.steps["step"], series, unit)


def _modelled_memory(run: Run, axes: Any) -> None:
    parts = {
        f"{tier.upper()}: {name}": size
        for tier in ("hbm", "dram")
        for name, size in components(run.memory[tier]).items()
    }
    unit, size = unit_of_bytes(max(parts.values(), default=0))
    bars(axes, list(parts), {"memory": [value / size for value in parts.values()]}, unit)
