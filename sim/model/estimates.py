"""A run's summary for its whole job, with a range wherever it rests on a sample or a forecast."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sim.config.cache import Cache
from sim.config.warmup import first_scored
from sim.counting.driver import Counts
from sim.counting.task import Task
from sim.forecast.footprint import ENDS, Side
from sim.forecast.uncertainty import bounded, widening
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.model.forecast_records import ForecastRecords, cache_forecast
from sim.model.job import JobRecords, recorded_job, with_misses_times
from sim.model.sampling_error import sampling_error
from sim.model.summary import ranged_totals, summarise, table_totals
from sim.model.sums import new_records
from sim.results.summary import (
    Estimate,
    Extrapolation,
    Forecast,
    Range,
    Rates,
    Repetition,
    Sampling,
    Stretch,
    Summary,
    repetition,
)
from sim.steps import StepTable
from sim.support.ratios import complement
from sim.totals import RANGED
from ssdcache.arrays import Array

_EARLY_STRETCHES = 8
# A sample can lack so many rows for each that it keeps, and show none, one time in twenty.
_UNSAMPLED = 3
_RATES = ("unique_misses", "rows_read", "rows_written")


class WholeJob:
    """What was counted and, if the job outlasts the trace, what is forecast after it."""

    def __init__(
        self, parts: TraceParts, layout: Layout, tasks: Sequence[Task], counts: Sequence[Counts]
    ) -> None:
        self._recorded = recorded_job(parts, layout, counts)
        self.later = None
        self.rough = any(task.on_sample for task in tasks)  # it only guides a search
        workload, first = layout.stack.workload, self._recorded.step_index.first_step
        if layout.forecasts and (steps := workload.job_steps):
            forecasts = [
                cache_forecast(parts.forecast(cache.spans, steps), cache, task, own)
                for cache, task, own in zip(layout.caches, tasks, counts, strict=True)
            ]
            scored_from = first_scored(steps, workload.warmup, first)
            self.later = ForecastRecords(
                self._recorded, layout.caches, forecasts, steps, scored_from, self.rough
            )

    def records(self, side: Side = 0) -> JobRecords:
        return self.later.job(side) if self.later else self._recorded


def estimated(parts: TraceParts, layout: Layout, job: WholeJob, by_table: bool) -> Summary:
    """Its steps are the recorded ones only."""
    trace, best, job_steps = parts.trace, job.records(), layout.stack.workload.job_steps
    summary = summarise(layout, best)
    if by_table:
        summary = replace(summary, tables=table_totals(trace, best))
    if not (job_steps or trace.sample):
        return summary
    error = sampling_error(parts, layout) if trace.sample else 0.0
    sides = ENDS[1:] if job.rough else ENDS  # a search goes by the cautious end
    factors = {end: widening(end, math.log1p(error)) for end in sides}
    ends = [
        ranged_totals(layout, with_misses_times(job.records(end), factor), cautious=end > 0)
        for end, factor in factors.items()
        if job.later or error
    ]
    ranges = _ranges(summary, ends)
    if job.later or trace.sample:
        slack = job.later.unforeseen_rows if job.later else 0
        slack += math.ceil(_UNSAMPLED * (1 / trace.rate - 1))
        ranges |= _possible_ranges(layout, summary.totals, ranges, slack)
    summary = replace(summary, ranges=ranges)
    if trace.sample:
        sampling = Sampling(rate=trace.rate, sampled_rows=len(trace.keys), error=error)
        summary = replace(summary, sample=sampling)
    if not job_steps:
        return summary
    extrapolation, holders = None, [layout.holders]
    if (later := job.later) and not job.rough:
        steps = _as_counted(summary.step_table.by_step()[: layout.steps - layout.scored_from])
        summary = replace(summary, step_table=StepTable(steps))
        epochs = repetition(parts.epochs, trace)
        extrapolation = _extrapolation(steps, later, factors, epochs)
    for end in sides:
        factor = later.widening(end, "cold_misses") if later else 1
        holders.append(tuple(_grown(parts, c, job_steps, end, factor) for c in layout.holders))
    stores = [_store_bytes(layout, each[: len(layout.caches)]) for each in holders]
    # The columns of a table have the same rows.
    rows = [sum({p.span: p.used for c in each for p in c.parts}.values()) for each in holders]
    forecast = Forecast(
        recorded_steps=trace.steps,
        job_steps=job_steps,
        distinct_rows=Estimate(rows[0], min(rows), max(rows)),
        store_bytes=Estimate(stores[0], min(stores), max(stores))
        if layout.stack.has_drive
        else None,
        extrapolation=extrapolation,
    )
    return replace(summary, forecast=forecast)


def _ranges(summary: Summary, ends: Sequence[Mapping[str, Any]]) -> dict[str, Range]:
    ranges = {}
    for name in RANGED:
        values = [*summary.ranges.get(name, [summary.totals[name]]), *(end[name] for end in ends)]
        known = [value for value in values if value is not None]
        high = max(known) if len(known) == len(values) else None
        ranges[name] = Range(min(known, default=None), high)
    return ranges


def _possible_ranges(
    layout: Layout, totals: Mapping[str, Any], ranges: Mapping[str, Range], slack: int
) -> dict[str, Range]:
    """Of the counts. They leave room for `slack` more rows, unless there can be no more."""
    caches, uses = layout.caches, totals["unique_indices"]
    most = uses - totals["resident_hits"]
    # Such caches miss only the rows that they have not had yet, and write none.
    hold_all = totals["unique_misses"] == totals["cold_misses"] and all(
        cache.heights_declared and cache.cache_rows >= cache.height for cache in caches
    )
    if hold_all:
        unused = sum(cache.height - cache.used_rows for cache in caches)
        most, slack = min(most, totals["unique_misses"] + unused), min(slack, unused)

    def within(name: str, slack: int, most: int) -> Range:
        return Range(*bounded(totals[name], *ranges[name], slack, most))

    misses = within("unique_misses", slack, most)
    reads = misses.high + totals["speculative_reads"]
    writes = not hold_all and any(cache.writes_to_drive for cache in caches)
    return {
        "unique_misses": misses,
        "hit_rate": Range(complement(misses.high, uses), complement(misses.low, uses)),
        "rows_read": within("rows_read", slack * layout.needs_drives, reads),
        "rows_written": within(
            "rows_written", slack * writes, max(reads, ranges["rows_written"].high)
        ),
    }


def _as_counted(recorded: Array) -> Array:
    """With whole counters again, which beside forecast ones were not."""
    steps = new_records(recorded.dtype.names or (), 0, len(recorded))
    steps[:] = recorded
    return steps


def _grown(parts: TraceParts, cache: Cache, job_steps: int, end: Side, factor: float) -> Cache:
    """With the rows that its tables come to at one end of the range."""
    used = parts.forecast(cache.spans, job_steps).distinct_rows(end, factor).tolist()
    return replace(cache, parts=tuple(p._replace(used=used[p.span.table]) for p in cache.parts))


def _store_bytes(layout: Layout, caches: Sequence[Cache]) -> int:
    stack, device = layout.stack, layout.hardware.device
    return sum(stack.space_on_drive(cache, stack.io(cache, device)) or 0 for cache in caches)


def _extrapolation(
    steps: Array, later: ForecastRecords, of_sample: Mapping[Side, float], epochs: Repetition | None
) -> Extrapolation:
    """Its course has stretches that grow with the job."""
    edges = np.geomspace(1, len(steps) + 1, _EARLY_STRETCHES + 1).round().astype(int)
    bounds = np.unique(edges) - 1
    rates = np.add.reduceat(steps["unique_misses"], bounds[:-1]) / np.diff(bounds)
    best = later.rate("unique_misses")
    low, high = (
        later.rate("unique_misses", end) * (later.widening(end, "unique_misses") * of_sample[end])
        for end in ENDS
    )
    high = np.minimum(high, later.rate("unique_indices"))
    return Extrapolation(
        uncertainty=max(
            (later.uncertainties[name] for name in ("unique_misses", "rows_read")),
            key=lambda each: each.backtest_error,
        ),
        epochs=epochs,
        start=Rates(*(int(steps[name].sum()) / len(steps) for name in _RATES)),
        settled=Rates(*(float(later.rate(name)[-1]) for name in _RATES)),
        fills_at_step=later.fills_at(),
        course=[
            *_stretches(bounds + steps["step"][0], rates, rates, rates),
            *_stretches(later.bounds, best, np.minimum(low, best), np.maximum(high, best)),
        ],
    )


def _stretches(edges: Array, *misses: Array) -> list[Stretch]:
    return list(map(Stretch, *(column.tolist() for column in (edges[:-1], edges[1:], *misses))))
