"""The charts of a ranking: the schemes under the ceiling, and a few steps of each in time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from sim.model.ranking import moved_a_step, speed_kept, traffic
from sim.report.drawing import COLOURS, COLUMN_INCHES, Chart, plain_numbers
from sim.report.outline import printable
from sim.report.ranking_outline import labelled
from sim.results.ranking import Activity, Ranking, Timeline
from sim.results.runs import Run
from sim.support.units import show_number, show_share
from sim.wording.ranking import why_it_waits

_BLUE, _RED, _GREEN, _PINK, _ORANGE, _SKY, _GREY, _ = COLOURS
# Each has its lane, its colour, and its name in the legend.
_ACTIVITIES: dict[Activity, tuple[str, str, str]] = {
    "compute": ("compute", _GREEN, "computing"),
    "waiting": ("compute", _RED, "waiting for rows"),
    "reaching": ("compute", _PINK, "crossing the link within the step"),
    "reads": ("reads", _BLUE, "reading that step's rows"),
    "guesses": ("reads", _SKY, "reading guessed rows"),
    "writes": ("writes", _ORANGE, "writing the rows that it puts out"),
}
_LANES = ["compute", "reads", "writes"]


def ranking_charts(ranking: Ranking) -> Iterator[Chart]:
    runs = [run for run in ranking.runs if not run.error]
    size = COLUMN_INCHES, 1.2 + 0.22 * len(runs)
    yield Chart("Speed kept, best first", partial(_speeds, ranking, runs), size)
    yield Chart("Rows read and written", partial(_traffic, ranking, runs), size)
    shown = list(dict.fromkeys([ranking.baseline, ranking.best]))
    # One scale, so that the quicker run is seen to end sooner.
    length_ms = max(ranking.timelines[at].length_ms for at in shown)
    for at in [*shown, *(at for at in range(len(runs)) if at not in shown)]:
        timeline = ranking.timelines[at]
        steps = f"steps {timeline.steps[0]:,} to {timeline.steps[-1]:,}"
        yield Chart(
            f"{labelled(ranking, runs[at])}: {steps}{timeline.queue and ', on '}{timeline.queue}",
            partial(_timeline, timeline, length_ms if at in shown else timeline.length_ms),
            (2 * COLUMN_INCHES, 2.1),
            note=why_it_waits(timeline),
            folded_under="" if at in shown else "The timelines of the other schemes",
        )


def _speeds(ranking: Ranking, runs: list[Run], axes: Any) -> None:
    speeds = [run.totals.offload_efficiency for run in runs]
    colours = {ranking.baseline: _GREY, ranking.best: _GREEN}
    style = {"color": [colours.get(at, _SKY) for at in range(len(runs))]}
    axes.barh(range(len(runs)), [100 * speed for speed in speeds], alpha=0.5, **style)
    axes.barh(range(len(runs)), [100 * speed_kept(run) for run in runs], **style)
    for at, speed in enumerate(speeds):  # in a column, clear of the ceiling's line
        axes.text(114, at, show_share(speed), ha="right", va="center", fontsize=9)
    _bound(
        axes, 100 * ranking.ceiling.efficiency, f"ceiling: {show_share(ranking.ceiling.efficiency)}"
    )
    has_range = any(speed_kept(run) < speed for run, speed in zip(runs, speeds, strict=True))
    axes.set(xlim=(0, 115), xticks=range(0, 101, 25))
    axes.set_xlabel("% of in-memory speed" + (" (pale: only at best)" if has_range else ""))
    _name_lines(axes, ranking, runs)


def _traffic(ranking: Ranking, runs: list[Run], axes: Any) -> None:
    reads, writes = zip(*map(moved_a_step, runs), strict=True)
    axes.barh(range(len(runs)), reads, color=_BLUE)
    bars = axes.barh(range(len(runs)), writes, left=reads, color=_ORANGE)
    axes.bar_label(bars, [show_number(traffic(run)) for run in runs], padding=3, fontsize=9)
    if least := ranking.ceiling.rows_read / runs[0].totals.steps:
        _bound(axes, least, f"fewest reads: {show_number(least)}")
    axes.set(
        xlabel="rows a step: read in blue, written in orange",
        xlim=(0, 1.18 * max(*map(traffic, runs), 1)),
    )
    axes.locator_params("x", nbins=5)
    plain_numbers(axes.xaxis)
    _name_lines(axes, ranking, runs)


def _bound(axes: Any, value: float, name: str) -> None:
    axes.axvline(value, color="black", linestyle="--")
    axes.annotate(
        name, (value, 1.01), xycoords=axes.get_xaxis_transform(), ha="center", va="bottom"
    )


def _name_lines(axes: Any, ranking: Ranking, runs: list[Run]) -> None:
    axes.set_yticks(range(len(runs)), [printable(labelled(ranking, run))[-40:] for run in runs])
    axes.set_ylim(len(runs) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    for at in (ranking.baseline, ranking.best):
        axes.get_yticklabels()[at].set_fontweight("bold")


def _timeline(timeline: Timeline, length_ms: float, axes: Any) -> None:
    for activity, (lane, colour, name) in _ACTIVITIES.items():
        spans = [
            (each.step, start, end - start)
            for each in timeline.intervals
            if each.activity == activity
            and (start := max(each.start_ms, 0)) < (end := min(each.end_ms, timeline.length_ms))
        ]
        if not spans:
            continue
        height = _LANES.index(lane)
        style = {"color": colour, "edgecolor": "white", "linewidth": 0.5}
        axes.broken_barh([span[1:] for span in spans], (height - 0.4, 0.8), label=name, **style)
        for step, start, width in spans:
            if width > 0.008 * length_ms * len(text := f"{step:,}"):
                axes.text(start + width / 2, height, text, color="white", ha="center", va="center")
    axes.set_yticks(range(len(_LANES)), _LANES)
    axes.set(
        xlim=(0, length_ms),
        ylim=(len(_LANES) - 0.5, -0.5),
        xlabel="ms; a bar has its step's number",
    )
    axes.grid(axis="y", visible=False)
    plain_numbers(axes.xaxis)
