"""From per-step records to totals and headline figures. Ratios are ratios of sums."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sim.config.setup import Setup
from sim.model.wear import MS_PER_DAY
from sim.support.ratios import complement, ratio
from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import METRICS

MIN_STEADY_STEPS = 20
Totals = dict[str, Any]


def step_table(columns: Mapping[str, Array], first_step: int, scored_from: int) -> Array:
    """The scored steps' records. This is the one place where the warm-up is dropped."""
    names = [name for name in METRICS if name in columns]
    kept = slice(scored_from - first_step, None)
    dtype = [("step", np.dtype(np.int64)), *((name, columns[name].dtype) for name in names)]
    table = scratch_zeros(len(columns[names[0]][kept]), dtype)
    table["step"] = np.arange(scored_from, scored_from + len(table))
    for name in names:
        table[name] = columns[name][kept]
    return table


def sum_up(steps: Array) -> Totals:
    """Counters and times are summed. A gauge gives its peak."""
    totals: Totals = {"steps": len(steps)}
    for name in (steps.dtype.names or ())[1:]:
        total = (steps[name].max() if METRICS[name].gauge else steps[name].sum()).item()
        totals[name] = None if np.isnan(total) else total
    return totals | {
        "hit_rate": complement(totals["unique_misses"], totals["unique_indices"]),
        "lookup_hit_rate": complement(totals["missed_indices"], totals["requested_indices"]),
        "l2_hit_rate": ratio(totals["l2_hits"], totals["l2_lookups"]),
    }


def speed(stall_ms: Array, step_time_ms: float) -> Totals:
    efficiency = step_time_ms / (step_time_ms + float(stall_ms.mean())) if step_time_ms else None
    return {"offload_efficiency": efficiency, "late_steps": int(np.count_nonzero(stall_ms))}


def steady_from(records: Array | Mapping[str, Array], setup: Setup) -> int | None:
    """The first step after every tier has filled and turned over once; None if none is."""
    cache, steps = setup.cache, len(records["evictions"])
    turned = [np.searchsorted(np.cumsum(records["evictions"]), cache.cache_rows)]
    if cache.l2_rows:
        turned.append(np.searchsorted(np.cumsum(records["l2_evictions"]), cache.l2_rows))
    return cache.warm_start + int(max(turned)) + 1 if max(turned) + 1 < steps else None


def demand(steps: Array, drive_reads: Array, steady_from_step: int | None, setup: Setup) -> Totals:
    """What the drives are asked for at the pace of the step time, whatever they are."""
    steady = steps[:0] if steady_from_step is None else steps[steps["step"] >= steady_from_step]
    figures: Totals = {"steady_from_step": steady_from_step, "steady_steps": len(steady)}
    per_second = 1e3 / setup.step_time_ms if setup.step_time_ms else None
    for name, amounts in {
        "reads_per_second": drive_reads,
        "read_bytes_per_second": drive_reads * setup.shape.row_bytes,
        "written_bytes_per_second": steps["written_bytes"],
    }.items():
        figures[name] = per_second and float(amounts.mean()) * per_second
        figures[f"{name}_p99"] = per_second and float(np.quantile(amounts, 0.99)) * per_second
    figures["written_bytes_per_day"] = figures["written_bytes_per_day_p99"] = None
    if len(steady) >= MIN_STEADY_STEPS and setup.step_time_ms:
        per_day = steady["written_bytes"] * (MS_PER_DAY / setup.step_time_ms)
        figures["written_bytes_per_day"] = float(per_day.mean())
        figures["written_bytes_per_day_p99"] = float(np.quantile(per_day, 0.99))
    return figures
