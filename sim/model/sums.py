"""From per-step records to totals. Ratios are ratios of sums, and no whole column is copied."""

from collections.abc import Iterable, Iterator

import numpy as np

from sim.config.cache import Cache
from sim.support.ratios import complement, ratio
from sim.support.scratch import pieces, quantiles, scratch_zeros
from sim.support.units import MS_PER_DAY
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.stats.metrics import METRICS

MIN_STEADY_STEPS = 20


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


def in_pieces(steps: Array) -> Iterator[Array]:
    return (steps[part] for part in pieces(0, len(steps)))


def sum_up(steps: Array) -> Totals:
    """Counters and times are summed. A gauge gives its peak."""
    totals: Totals = {"steps": len(steps)}
    combine = {n: np.max if METRICS[n].gauge else np.sum for n in (steps.dtype.names or ())[1:]}
    # Piece by piece, each is read from the processor's cache and not from memory.
    parts = [[how(part[name]) for name, how in combine.items()] for part in in_pieces(steps)]
    for (name, how), values in zip(combine.items(), zip(*parts, strict=True), strict=True):
        total = how(values).item()
        totals[name] = None if np.isnan(total) else total
    return totals | {
        "hit_rate": complement(totals["unique_misses"], totals["unique_indices"]),
        "lookup_hit_rate": complement(totals["missed_indices"], totals["requested_indices"]),
        "l2_hit_rate": ratio(totals["l2_hits"], totals["l2_lookups"]),
    }


def speed(stall_ms: Array, step_time_ms: float) -> Totals:
    efficiency = step_time_ms / (step_time_ms + float(stall_ms.mean())) if step_time_ms else None
    late = sum(int(np.count_nonzero(part)) for part in in_pieces(stall_ms))
    return {"offload_efficiency": efficiency, "late_steps": late}


def turned_over_at(evictions: Array, capacity: int) -> int:
    """The position of the step by which a tier has evicted as many rows as it holds, or its end."""
    left = capacity
    for part in pieces(0, len(evictions)):
        evicted = np.cumsum(evictions[part])
        if evicted[-1] >= left:
            return int(part.start + np.searchsorted(evicted, left))
        left -= int(evicted[-1])
    return len(evictions)


def steady_from(records: Array, cache: Cache, first_step: int) -> int | None:
    """The first step after every tier has filled and turned over once; None if none is."""
    tiers = {"evictions": cache.cache_rows, "l2_evictions": cache.l2_rows}
    if cache.trace.declared_rows is not None and cache.l2_rows >= cache.rows:
        del tiers["l2_evictions"]  # it holds its tables whole, and never will
    first = 1 + max(turned_over_at(records[name], rows) for name, rows in tiers.items())
    return first_step + first if first < len(records) else None


def demand(steps: Array, drive_reads: Array, steady: Array, step_time_ms: float) -> Totals:
    """What the drives are asked for at the pace of the step time, whatever they are."""
    rates = {
        "reads_per_second": (drive_reads["rows"], 1e3),
        "read_bytes_per_second": (drive_reads["bytes"], 1e3),
        "written_bytes_per_second": (steps["written_bytes"], 1e3),
    }
    if len(steady) >= MIN_STEADY_STEPS:
        rates["written_bytes_per_day"] = steady["written_bytes"], MS_PER_DAY
    figures: Totals = {}
    for name, (amounts, period_ms) in rates.items() if step_time_ms else ():
        steps_in_period = period_ms / step_time_ms
        figures[name] = float(amounts.mean()) * steps_in_period
        figures[f"{name}_p99"] = quantiles(in_pieces(amounts), [0.99])[0] * steps_in_period
    return figures
