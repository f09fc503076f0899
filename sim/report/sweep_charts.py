"""The charts that compare a sweep's runs: lines against L1's size or, at one size, bars."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sim.model.ranking import misses_a_step, step_ms
from sim.report.drawing import Chart, against_size, bars
from sim.results.runs import Result, Run
from sim.wording.settings import Setting, label, varied

_MOST_LINES, _MOST_PANELS = 9, 6
_Measure = Callable[[Run], float | None]
_Series = dict[str, list[Run]]
# What lies behind L1, and the pace of the steps, change no miss.
_BEHIND_L1 = ("l2_rows", "device", "drives", "shards", "queue_depth", "io_uring", "l2_write_back")
_CHANGE_NO_MISS = (*_BEHIND_L1, "init", "step_time_ms", "backward_time_ms", "link_bytes_per_second")


def sweep_charts(result: Result) -> Iterator[Chart]:
    runs = [run for run in result.runs if not run.error]
    settings = [setting for setting in varied(runs) if setting.key != "cache_rows"]
    of_misses = [setting for setting in settings if setting.key not in _CHANGE_NO_MISS]
    relative = _relative_misses(result)
    measures: list[tuple[str, str, _Measure, Sequence[Setting]]] = [
        ("Misses", "misses a step", misses_a_step, of_misses),
        (f"Misses against {runs[0].config.policy}", "% more misses", relative.get, of_misses),
        ("Step time, with its wait for rows", "mean ms a step", step_ms, settings),
        ("Rows written", "rows a step", lambda r: r.totals.rows_written / r.totals.steps, settings),
    ]
    has_sizes = any(len(own) > 1 for own in _grouped(runs, settings).values())
    for title, unit, measure, deciding in measures:
        if not any(map(measure, runs)):
            continue
        shown = [run for run in runs if measure(run) is not None]
        if not has_sizes:
            values = {name: measure(own[0]) or 0 for name, own in _grouped(shown, deciding).items()}
            series = {unit: list(values.values())}
            yield Chart(title, partial(bars, names=list(values), series=series, unit=unit))
            continue
        for where, lines in _panels(shown, deciding):
            curves = {
                name: list({run.config.cache_rows: measure(run) or 0 for run in own}.items())
                for name, own in lines.items()
            }
            draw = partial(against_size, curves=curves, unit=unit, from_zero=unit[0] != "%")
            yield Chart(f"{title}{where}", draw)


def _relative_misses(result: Result) -> dict[Run, float]:
    """Policies' curves lie close together, so each is also drawn against the first."""
    relative: dict[Run, float] = {}
    for comparison in result.comparisons:
        runs = [result.runs[number] for number in comparison.runs]
        is_first = runs[0].config.policy == result.runs[0].config.policy
        if comparison.setting == "policy" and is_first and (first := misses_a_step(runs[0])):
            relative |= {run: 100 * (misses_a_step(run) / first - 1) for run in runs}
    return relative


def _panels(runs: Sequence[Run], settings: Sequence[Setting]) -> Iterator[tuple[str, _Series]]:
    """Where the lines are too many for one chart, each has only those of one setting."""
    if len(series := _grouped(runs, settings)) <= _MOST_LINES or len(settings) == 1:
        yield "", series
        return
    lines = next((setting for setting in settings if setting.key == "policy"), settings[0])
    panels = _grouped(runs, [setting for setting in settings if setting is not lines])
    for at, (name, own) in enumerate(list(panels.items())[:_MOST_PANELS]):
        cut = f" ({at + 1} of {len(panels)} cases)" if len(panels) > _MOST_PANELS else ""
        yield f": {name}{cut}", _grouped(own, [lines])


def _grouped(runs: Sequence[Run], settings: Sequence[Setting]) -> _Series:
    groups = defaultdict(list)
    for run in runs:
        groups[label(run, settings) or run.config.policy].append(run)
    return groups
