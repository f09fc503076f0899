"""Which charts each result gets. They draw the same trimmed records that its summary adds up."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from sim.model.ranking import best_value
from sim.report.detail_facts import components
from sim.report.drawing import (
    COLOURS,
    Chart,
    against_size,
    bars,
    lines,
    plain_numbers,
    start_at_zero,
)
from sim.report.sweep_charts import sweep_charts
from sim.results.curves import CurvePoint, Curves
from sim.results.inspection import Inspection
from sim.results.runs import Result, Run
from sim.results.summary import Extrapolation, RankTotals, TableTotals
from sim.support.units import unit_of_bytes
from sim.wording.settings import label, varied

_MOST_CURVES = 9
# Each curve's name, and its points as (cache rows, hit rate).
_MissCurves = Mapping[str, Sequence[tuple[int, float | None]]]


def run_charts(run: Run, recorded_steps: bool = True) -> Iterator[Chart]:
    """`recorded_steps` adds those to the charts of a forecast, though they are only its start."""
    if run.forecast and (beyond := run.extrapolation):
        yield Chart(
            "Misses over the whole job", partial(_course, run.forecast.recorded_steps, beyond)
        )
        for chart in _step_charts(run) if recorded_steps else ():
            yield chart._replace(title=f"{chart.title}, as recorded")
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
        "Memory by component", partial(_measured_memory if run.replay else _modelled_memory, run)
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
        yield _traffic("table", {table.name: table for table in run.tables}, run.totals.steps)
    if len(run.ranks) > 1:
        yield _traffic("rank", {f"rank {rank.rank}": rank for rank in run.ranks}, run.totals.steps)


def _traffic(by: str, parts: Mapping[str, TableTotals | RankTotals], steps: int) -> Chart:
    series = {
        "misses": [part.unique_misses / steps for part in parts.values()],
        "written": [part.rows_written / steps for part in parts.values()],
    }
    return Chart(
        f"Traffic by {by}", partial(bars, names=list(parts), series=series, unit="rows a step")
    )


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
    yield Chart(f"LRU's miss curve{estimate}", partial(miss_curves, {"lru": points(curves.curve)}))
    tables = sorted(curves.trace.tables, key=lambda table: -table.distinct_rows)[:_MOST_CURVES]
    if len(tables) > 1:
        own = {table.name: points(curves.table_curves[table.name]) for table in tables}
        yield Chart(
            f"The largest tables, each with a cache to itself{estimate}", partial(miss_curves, own)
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


def miss_curves(curves: _MissCurves, axes: Any) -> None:
    misses = {
        name: [(rows, 100 * (1 - rate)) for rows, rate in points if rate is not None]
        for name, points in curves.items()
    }
    against_size(axes, misses, "misses, % of distinct rows")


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
    start_at_zero(axes)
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
