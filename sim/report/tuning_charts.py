"""The charts of what `tune` found. They are of the whole job, as its verdict is."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sim.commands.tune.result import TunedSetup, Tuning
from sim.report.charts import miss_curves, run_charts
from sim.report.drawing import COLOURS, MARKERS, Chart, plain_numbers, start_at_zero
from sim.report.outline import printable
from sim.report.tuning_outline import cost_parts, trade_off_title
from sim.search.prices import Cost
from sim.support.units import show_bytes, show_ms, unit_of_bytes

_MS = (1, 10, 100, 1e3, 1e4, 6e4, 6e5, 3.6e6, 2.16e7, 8.64e7, 6.048e8, 8.64e9)


def tuning_charts(tuning: Tuning) -> Iterator[Chart]:
    run = tuning.best
    if run.config.step_time_ms:
        yield Chart("Speed kept over the job", partial(_speed, tuning))
    costs = {option.name: option.cost for option in tuning.side_by_side if option.cost}
    if cost := tuning.cost:
        title = f"Cost over {cost.years:g} years, at {cost.basis} prices"
        yield Chart(title, partial(_costs, costs or {run.config.stack: cost}))
    if len(tuning.trade_off) > 1:
        yield Chart(trade_off_title(tuning), partial(_trade_off, tuning))
    if run.caches:
        yield Chart("The job's misses, and the sizes that were tried", partial(_misses, tuning))
    yield from run_charts(run, recorded_steps=False)


def _speed(tuning: Tuning, axes: Any) -> None:
    step_ms = tuning.best.config.step_time_ms
    for name, course, colour in (
        ("best estimate", tuning.course, COLOURS[0]),
        ("cautious end", tuning.cautious_course, COLOURS[1]),
    ):
        edges = np.cumsum([0, *(pace.duration_ms for pace in course)]).clip(step_ms)
        speeds = [100 * (pace.offload_efficiency or 0) for pace in course]
        axes.stairs(speeds, edges, baseline=None, color=colour, linewidth=2, label=name)
        if tuning.cautious_course == tuning.course:
            break
    if target := tuning.targets.get("offload_efficiency"):
        axes.axhline(100 * target, color="black", linestyle=":", label="target")
    axes.set(xscale="log", xlabel="time (log scale)", ylabel="% of in-memory speed", ylim=(0, 104))
    low, high = axes.get_xlim()
    axes.set_xticks(ticks := [ms for ms in _MS if low <= ms <= high], map(show_ms, ticks))
    axes.minorticks_off()


def _costs(costs: dict[str, Cost], axes: Any) -> None:
    parts, so_far = [cost_parts(cost) for cost in costs.values()], np.zeros(len(costs))
    for name, colour in zip(parts[0], COLOURS, strict=False):
        if (amounts := np.array([own[name] for own in parts])).any():
            axes.barh(list(costs), amounts, 0.6, so_far, label=name, color=colour)
        so_far += amounts
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(printable(next(iter(costs.values())).currency))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    plain_numbers(axes.xaxis)


def _misses(tuning: Tuning, axes: Any) -> None:
    miss_curves({name: list(own.items()) for name, own in tuning.hit_rates.items()}, axes)
    size, name = tuning.best.config.l1_bytes, "recommended" if tuning.recommendation else "closest"
    axes.axvline(size, color="black", linestyle=":", label=f"{name}: {show_bytes(size)}")
    axes.set_xscale("log", base=2)
    axes.set_xlabel("L1 of a rank (log scale)")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: show_bytes(size)))


def _trade_off(tuning: Tuning, axes: Any) -> None:
    """Against the drives, with a line for each L2; or against DRAM, if the drives do not vary."""
    points, cost = tuning.trade_off, tuning.cost if tuning.minimize == "cost" else None
    by_drives = len({point.drives for point in points}) > 1
    hbm_unit, hbm_size = unit_of_bytes(max(point.hbm_bytes for point in points))
    dram_unit, dram_size = unit_of_bytes(max(point.dram_bytes for point in points))

    def place(point: TunedSetup) -> tuple[float, float]:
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
    start_at_zero(axes)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=by_drives))
    plain_numbers(axes.xaxis, axes.yaxis)
