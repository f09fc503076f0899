"""A log's windows over time."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from sim.report.drawing import COLOURS, Chart, bars, lines
from sim.report.outline import printable
from sim.results.diagnosis import FIGURES, Diagnosis, is_time
from sim.wording.diagnosis import NAMES, name_of
from ssdcache.arrays import Array

_ROWS = ("unique_indices", "unique_misses", "conflict_unique_misses", "conflict_misses")
_TIMES = tuple(filter(is_time, FIGURES))
# For each line's name, its windows and the figure that it shows.
_Curves = Mapping[str, tuple[Array, str]]


def diagnosis_charts(diagnosis: Diagnosis) -> Iterator[Chart]:
    caches = [finding.cache for finding in diagnosis.findings]
    if not caches:
        return
    several, worst = len(caches) > 1, caches[0]
    shown = {f"{at}. {name_of(cache)}": cache for at, cache in enumerate(caches[: len(COLOURS)], 1)}
    gravest = f", in the gravest {len(shown)} caches" if len(shown) < len(caches) else ""
    of_worst = f": {name_of(worst)}" if several else ""

    def own(names: tuple[str, ...]) -> _Curves:
        return {NAMES[name]: (worst.windows, name) for name in names}

    def each(name: str) -> _Curves:
        return {label: (cache.windows, name) for label, cache in shown.items()}

    for title, curves, unit in (
        (f"Hit rate{gravest}", each("hit_rate"), "% of distinct rows"),
        (f"Distinct rows and misses{of_worst}", own(_ROWS), "count a step"),
        (f"Times{of_worst}", own(_TIMES), "ms a step"),
        (f"Prefetch duration{gravest}", each("prefetch_duration_ms") if several else {}, "ms"),
    ):
        if known := {n: c for n, c in curves.items() if not np.isnan(c[0][c[1]]).all()}:
            note = (
                "A dotted line is a restart, after which the steps count on."
                if worst.windows["restarts"][-1]
                else ""
            )
            yield Chart(title, partial(_over_time, known, unit), note=note)
    if prediction := diagnosis.prediction:
        sides = {"measured": prediction.measured, "predicted": prediction.predicted}
        for kind, names, unit in (
            ("counts", _ROWS, "count a step"),
            ("times", _TIMES, "ms a step"),
        ):
            if both := [n for n in names if all(side[n] is not None for side in sides.values())]:
                series = {label: [side[name] for name in both] for label, side in sides.items()}
                draw = partial(bars, names=[NAMES[name] for name in both], series=series, unit=unit)
                yield Chart(f"Measured against predicted {kind}", draw)


def _over_time(curves: _Curves, unit: str, axes: Any) -> None:
    points = {}
    for label, (windows, name) in curves.items():
        known = ~np.isnan(windows[name])
        scale = 100 if name == "hit_rate" else 1
        points[printable(label)[:40]] = _ends(windows)[known], scale * windows[name][known]
    steps = np.unique(np.concatenate([own for own, _ in points.values()]))
    series = {label: np.interp(steps, *own, np.nan, np.nan) for label, own in points.items()}
    lines(axes, steps, series, unit)
    windows, _ = next(iter(curves.values()))
    restarts = _ends(windows)[np.flatnonzero(np.diff(windows["restarts"]))]
    axes.vlines(restarts, *axes.get_ylim(), color="black", linestyle=":")


def _ends(windows: Array) -> Array:
    """Each window's last step. After a restart they go on from where the job had stopped."""
    ends = windows["first_step"] + windows["steps"] - 1
    stopped = np.r_[0, np.where(np.diff(windows["restarts"]), ends[:-1] + 1, 0)]
    return np.asarray(ends + np.cumsum(stopped))
