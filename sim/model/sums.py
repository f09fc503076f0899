"""From per-step records to totals. Ratios are ratios of sums, and no whole column is copied."""

import math
from collections.abc import Iterable

import numpy as np

from sim.config.cache import Cache
from sim.model.step_index import RecordRange, StepIndex
from sim.support.ratios import complement, ratio
from sim.support.scratch import pieces, scratch_zeros
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.stats.metrics import METRICS

MIN_STEADY_STEPS = 20
_STOPPED_GROWING = 0.01  # the share of its rows that are new in a run's second half


def step_table(
    names: Iterable[str], first_step: int, steps: int, floats: Iterable[str] = ()
) -> Array:
    """Empty records of those metrics, with their steps' numbers. Times are floats."""
    names, floats = set(names), set(floats)
    fields = [
        (name, float if metric.unit == "ms" or name in floats else np.int64)
        for name, metric in METRICS.items()
        if name in names
    ]
    table = scratch_zeros(steps, [("step", np.int64), *fields])
    for part in pieces(0, steps):
        table["step"][part] = np.arange(first_step + part.start, first_step + part.stop)
    return table


def sum_up(steps: Array, window: RecordRange | None = None) -> Totals:
    """Counters and times are summed. A gauge gives its peak."""
    window = window or RecordRange(0, len(steps))
    metrics = [METRICS[name] for name in (steps.dtype.names or ())[1:]]
    # Piece by piece, each is read from the processor's cache and not from memory.
    parts = [
        [(window.peak if m.gauge else window.sum)(steps[m.name][part], part) for m in metrics]
        for part in pieces(window.start, len(steps))
    ]
    totals: Totals = {"steps": window.steps}
    for metric, values in zip(metrics, zip(*parts, strict=True), strict=True):
        total = (np.max(values) if metric.gauge else np.sum(values)).item()
        if window.weights is not None and metric.unit != "ms":
            total = round(total)
        totals[metric.name] = None if math.isnan(total) else total
    return totals | {
        "hit_rate": complement(totals["unique_misses"], totals["unique_indices"]),
        "lookup_hit_rate": complement(totals["missed_indices"], totals["requested_indices"]),
        "l2_hit_rate": ratio(totals["l2_hits"], totals["l2_lookups"]),
    }


def speed(stall_ms: Array, step_time_ms: float, window: RecordRange | None = None) -> Totals:
    window = window or RecordRange(0, len(stall_ms))
    efficiency = step_time_ms / (step_time_ms + window.mean(stall_ms)) if step_time_ms else None
    late = sum(window.sum(stall_ms[part] != 0, part) for part in pieces(0, len(stall_ms)))
    return {"offload_efficiency": efficiency, "late_steps": int(late)}


def turned_over_at(evictions: Array, capacity: int, course: StepIndex) -> int:
    """The position of the step by which a tier has evicted as many rows as it holds, or its end."""
    left: float = capacity
    for part in pieces(0, course.length):
        evicted = np.cumsum(course.amounts(evictions, part))
        if evicted[-1] >= left:
            return int(part.start + np.searchsorted(evicted, left))
        left -= evicted[-1]
    return course.length


def steady_from(records: Array, cache: Cache, course: StepIndex) -> int | None:
    """The first step after every tier has filled and turned over once; None if none is."""
    tiers = {"evictions": cache.cache_rows, "l2_evictions": cache.l2_rows}
    if cache.trace.declared_rows is not None and cache.l2_rows >= cache.rows:
        del tiers["l2_evictions"]  # it holds its tables whole, and never will
    first = 1 + max(turned_over_at(records[name], rows, course) for name, rows in tiers.items())
    return course.step_at(first) if first < course.length else None


def holds_all_rows(records: Array, cache: Cache, course: StepIndex) -> bool:
    """All its declared rows or, without heights, all those of tables that have stopped growing."""
    if cache.cache_rows < cache.rows or cache.trace.declared_rows is not None:
        return cache.cache_rows >= cache.rows
    later = pieces(course.length // 2, course.length)
    new_rows = sum(course.amounts(records["cold_misses"], part).sum() for part in later)
    return bool(new_rows <= _STOPPED_GROWING * cache.rows)


def demand(name: str, amounts: Array, steps_in_period: float, window: RecordRange) -> Totals:
    """What the drives are asked for at the pace of the step time, whatever they are."""
    return {
        name: window.mean(amounts) * steps_in_period,
        f"{name}_p99": window.quantile(amounts, 0.99) * steps_in_period,
    }
