"""From per-step records to totals. Ratios are ratios of sums, and no whole column is copied."""

import math
from collections.abc import Iterable

import numpy as np

from sim.steps import RecordRange
from sim.support.ratios import complement, ratio
from sim.support.scratch import pieces, scratch_zeros
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.stats.metrics import METRICS


def new_records(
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


def sum_up(steps: Array, within: RecordRange | None = None) -> Totals:
    """Counters and times are summed. A gauge gives its peak."""
    within = within or RecordRange(0, len(steps))
    metrics = [METRICS[name] for name in (steps.dtype.names or ())[1:]]
    # Piece by piece, each is read from the processor's cache and not from memory.
    parts = [
        [(within.peak if m.gauge else within.sum)(steps[m.name][part], part) for m in metrics]
        for part in pieces(within.start, len(steps))
    ]
    totals: Totals = {"steps": within.steps}
    for metric, values in zip(metrics, zip(*parts, strict=True), strict=True):
        total = (np.max(values) if metric.gauge else np.sum(values)).item()
        if within.weights is not None and metric.unit != "ms":
            total = round(total)
        totals[metric.name] = None if math.isnan(total) else total
    return totals | {
        "hit_rate": complement(totals["unique_misses"], totals["unique_indices"]),
        "lookup_hit_rate": complement(totals["missed_indices"], totals["requested_indices"]),
        "l2_hit_rate": ratio(totals["l2_hits"], totals["l2_lookups"]),
    }


def speed(stall_ms: Array, step_time_ms: float, within: RecordRange | None = None) -> Totals:
    within = within or RecordRange(0, len(stall_ms))
    efficiency = step_time_ms / (step_time_ms + within.mean(stall_ms)) if step_time_ms else None
    late = sum(within.sum(stall_ms[part] != 0, part) for part in pieces(0, len(stall_ms)))
    return {"offload_efficiency": efficiency, "late_steps": int(late)}


def demand(name: str, amounts: Array, steps_in_period: float, within: RecordRange) -> Totals:
    """What the drives are asked for at the pace of the step time, whatever they are."""
    return {
        name: within.mean(amounts) * steps_in_period,
        f"{name}_p99": within.quantile(amounts, 0.99) * steps_in_period,
    }
