"""A run's summary for its whole job, with a range wherever a sample or a forecast leaves doubt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.forecast.footprint import Side
from sim.model.forecast_records import ForecastRecords
from sim.model.job import JobRecords, recorded_job, with_misses_times
from sim.model.sampling_error import sampling_error
from sim.model.summary import Summary, summarise
from sim.totals import RANGED, Totals
from sim.traces.trace import Trace

_ENDS: tuple[Side, Side] = (-1, 1)
_EARLY_STRETCHES = 8


def estimated(trace: Trace, setup: Setup, counts: Sequence[Counts]) -> Summary:
    """Its `steps` are the recorded ones only."""
    job = recorded_job(setup, counts)
    summary = summarise(trace, setup, job)
    error = sampling_error(setup) if trace.sample else 0.0
    ranges: Totals = {}
    if setup.forecasts:
        summary, ranges = _forecast(trace, setup, job, summary, error)
    elif trace.sample:
        ends = [
            summarise(trace, setup, with_misses_times(job, (1 + error) ** end)) for end in _ENDS
        ]
        ranges = _ranges([each.totals for each in (summary, *ends)])
    elif setup.job_steps:
        ranges = _ranges([summary.totals])
    if setup.job_steps and not setup.forecasts:
        steps = {"recorded_steps": trace.steps, "job_steps": setup.job_steps}
        summary.details["forecast"] = steps | ranges | _size([setup]) | {"backtest_error": 0.0}
    if trace.sample:
        facts = {"rate": trace.rate, "sampled_rows": len(trace.keys), "error": error}
        summary.details["sample"] = facts | ranges
    return summary


def whole_job(setup: Setup, counts: Sequence[Counts]) -> JobRecords:
    job = recorded_job(setup, counts)
    return ForecastRecords(setup, job, setup.job_steps or 0).job(0) if setup.forecasts else job


def _forecast(
    trace: Trace, setup: Setup, job: JobRecords, recorded: Summary, error: float
) -> tuple[Summary, Totals]:
    later = ForecastRecords(setup, job, setup.job_steps or 0)
    whole = summarise(trace, setup, later.job(0))
    ends = [
        summarise(trace, setup, with_misses_times(later.job(end), (1 + error) ** end))
        for end in _ENDS
    ]
    ranges = _ranges([each.totals for each in (whole, *ends)])
    grown = [_grown(setup, end, later.widening(end, "cold_misses")) for end in _ENDS]
    doubt = max(
        (later.doubts[name] for name in ("unique_misses", "rows_read")),
        key=lambda d: d.backtest_error,
    )
    forecast = {
        "recorded_steps": trace.steps,
        "job_steps": setup.job_steps,
        **ranges,
        **_size([setup, *grown]),
        "backtest_error": doubt.backtest_error,
        "reasons": list(doubt.reasons()),
        "start": _rates(recorded.totals),
        "settled": {
            f"{name}_per_step": float(later.rate(name)[-1])
            for name in ("unique_misses", "rows_read", "rows_written")
        },
        "fills_at_step": later.fills_at(),
        "course": _course(
            recorded,
            later,
            [later.widening(end, "unique_misses") * (1 + error) ** end for end in _ENDS],
        ),
    }
    return Summary(recorded.steps, whole.totals, whole.details | {"forecast": forecast}), ranges


def _ranges(totals: Sequence[Totals]) -> Totals:
    """A figure that one end lacks, as a drive's life does without writes, has no top."""
    ranges = {}
    for name in RANGED:
        known = [each[name] for each in totals if each[name] is not None]
        ranges[f"{name}_low"] = min(known, default=None)
        ranges[f"{name}_high"] = max(known) if len(known) == len(totals) else None
    return ranges


def _rates(totals: Totals) -> Totals:
    names = ("unique_misses", "rows_read", "rows_written")
    return {f"{name}_per_step": totals[name] / totals["steps"] for name in names}


def _grown(setup: Setup, end: Side, factor: float) -> Setup:
    """With the rows that its tables come to at one end of the range."""
    groups = []
    for group in (setup.caches, setup.resident):
        caches = []
        for cache in group:
            assert cache.outlook
            used, tables = cache.outlook.distinct_rows(end, factor).tolist(), cache.trace.tables
            parts = tuple(
                p._replace(used=used[at], rows=p.rows if tables[at].height_declared else used[at])
                for p in cache.parts
                for at in [p.span.table]
            )
            caches.append(replace(cache, parts=parts))
        groups.append(tuple(caches))
    return replace(setup, caches=groups[0], resident=groups[1])


def _size(setups: Sequence[Setup]) -> Totals:
    """Of the job at its end; the first setup is the best guess."""
    figures: dict[str, list[Any]] = {"distinct_rows": [], "store_bytes": []}
    for setup in setups:
        # The columns of a table have the same rows.
        rows = {p.span: p.used for cache in (*setup.caches, *setup.resident) for p in cache.parts}
        figures["distinct_rows"].append(sum(rows.values()))
        figures["store_bytes"].append(sum(setup.space_on_drive(c) or 0 for c in setup.caches))
    return {
        f"{name}{end}": pick(values) if name != "store_bytes" or setups[0].stack.has_drive else None
        for name, values in figures.items()
        for end, pick in (("", lambda values: values[0]), ("_low", min), ("_high", max))
    }


def _course(recorded: Summary, later: ForecastRecords, factors: Sequence[float]) -> list[Totals]:
    """Misses a step, for stretches that grow with the job."""
    steps, points = recorded.steps, []
    assert not callable(steps)
    bounds = (
        np.unique(np.geomspace(1, len(steps) + 1, _EARLY_STRETCHES + 1).round().astype(int)) - 1
    )
    rates = np.add.reduceat(steps["unique_misses"], bounds[:-1]) / np.diff(bounds)
    ends = [
        later.rate("unique_misses", end) * factor
        for end, factor in zip(_ENDS, factors, strict=True)
    ]
    best = later.rate("unique_misses")
    for edges, columns in (
        (bounds + steps["step"][0], (rates, rates, rates)),
        (later.bounds, (best, np.minimum(ends[0], best), np.maximum(ends[1], best))),
    ):
        names = ("from_step", "to_step", "unique_misses", "unique_misses_low", "unique_misses_high")
        lines = zip(*(column.tolist() for column in (edges[:-1], edges[1:], *columns)), strict=True)
        points += [dict(zip(names, line, strict=True)) for line in lines]
    return points
