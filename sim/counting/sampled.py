"""Estimates a cache's counters from a miniature of it, run on a sample's rows.

Only what misses is scaled up. Hot rows never miss, and the sums that they dominate are known.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from sim.counting.driver import Counts, count
from sim.counting.task import Task
from sim.support.scratch import pieces, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.planner.policies import POLICIES
from ssdcache.stats.metrics import COUNTER_NAMES, COUNTERS, METRICS

# Steps are pooled until they have this many sampled misses, or their noise would read as stalls.
_POOLED_MISSES = 1000
_FEWEST_POOLS = 16
_FLOWS = [at for at, name in enumerate(COUNTER_NAMES) if not METRICS[name].gauge]


def estimate(trace: Trace, task: Task, check: Callable[[], None]) -> Counts:
    rate, first, rows = trace.kept_share, task.warm_start, trace.distinct_rows
    small = _miniature(task, rate)
    counts = count(trace.miniature, small, check)
    records = scratch_zeros(len(counts.records), COUNTERS)
    memtable_hits = scratch_zeros(len(counts.memtable_hits), np.int64)
    for part, starts in _pools(counts.records["unique_misses"], task.scored_from - first):
        own, sampled = records[part], counts.records[part]
        steps = slice(first + part.start, first + part.stop)
        step_rows, even = trace.step_rows(steps), np.ones(len(own))
        scales = _scales(sampled["unique_misses"], starts, step_rows, rate)[:, None]
        _table(own)[:, _FLOWS] = _spread(_table(sampled)[:, _FLOWS] * scales, starts, step_rows)
        if len(memtable_hits):
            hits = counts.memtable_hits[part, None] * scales
            memtable_hits[part] = _spread(hits, starts, step_rows)[:, 0]
        levels = sampled["pad_rows"], sampled["pinned_rows"] - sampled["unique_indices"]
        own["pad_rows"], from_earlier = _spread(np.stack(levels, 1) / rate, starts, even).T
        own["pinned_rows"] = np.minimum(step_rows + from_earlier, np.maximum(step_rows, rows))
        own["requested_indices"], own["unique_indices"] = trace.step_lookups()[steps], step_rows
        # A full miniature is a full cache, however its size was rounded.
        for name, size in (("resident_rows", "cache_rows"), ("l2_resident_rows", "l2_rows")):
            held = sampled[name] * getattr(task, size) // max(getattr(small, size), 1)
            own[name] = np.minimum(held, rows)
        missed = np.maximum(own["missed_indices"], own["unique_misses"])
        own["missed_indices"] = np.minimum(missed, own["requested_indices"])
    by_table = np.rint(np.array([counts.table_misses, counts.table_writes]) / rate).astype(np.int64)
    if task.by_table:
        by_table[0] = np.minimum(by_table[0], trace.table_uses())
    return counts._replace(
        records=records,
        memtable_hits=memtable_hits,
        table_misses=by_table[0],
        table_writes=by_table[1],
        dirty_at_end=min(round(counts.dirty_at_end / rate), task.cache_rows + task.l2_rows),
    )


def _miniature(task: Task, rate: float) -> Task:
    def shrunk(rows: int) -> int:
        return rows and max(round(rows * rate), 1)

    spec, prefetch = task.spec, task.prefetch
    if shrunk(task.cache_rows) < spec.set_rows:
        spec = POLICIES["lru"]
    if prefetch.kind.predicts:
        prefetch = replace(prefetch, amount=shrunk(prefetch.amount))
    return task._replace(
        spec=spec,
        prefetch=prefetch,
        cache_rows=max(round(task.cache_rows * rate / spec.set_rows), 1) * spec.set_rows,
        l2_rows=shrunk(task.l2_rows),
        memtable_rows=shrunk(task.memtable_rows),
        alone=False,  # its records are scaled up step by step
    )


def _pools(misses: Array, scored: int) -> Iterator[tuple[slice, Array]]:
    """Stretches of steps, and where their pools start. None straddles the end of the warm-up."""
    wanted = -(-_POOLED_MISSES * len(misses) // max(int(misses.sum()), 1))
    width = max(min(wanted, len(misses) // _FEWEST_POOLS), 1)
    for start, stop in ((0, scored), (scored, len(misses))):
        for pools in pieces(0, -(-(stop - start) // width), width):
            part = slice(start + pools.start * width, min(start + pools.stop * width, stop))
            yield part, np.arange(0, part.stop - part.start, width)


def _scales(misses: Array, starts: Array, step_rows: Array, rate: float) -> Array:
    """By step. Where a pool would miss more rows than it has, the others take the surplus."""
    sampled, most = (np.add.reduceat(each, starts) for each in (misses, step_rows))
    scaled = np.minimum(sampled / rate, most)
    room = (most - scaled) * (sampled > 0)
    scaled += room * min((sampled.sum() / rate - scaled.sum()) / max(room.sum(), 1e-30), 1)
    scales = np.where(sampled, scaled / sampled.clip(1), 1 / rate)
    return np.repeat(scales, np.diff(starts, append=len(misses)))


def _spread(amounts: Array, starts: Array, shares: Array) -> Array:
    """Each pool's sum over its steps, by their shares, rounded so that errors do not add up."""
    widths = np.diff(starts, append=len(amounts))
    for_each = np.add.reduceat(amounts, starts) / np.add.reduceat(shares, starts).clip(1)[:, None]
    running = np.cumsum(np.repeat(for_each, widths, axis=0) * shares[:, None], axis=0)
    rounded: Array = np.diff(np.rint(running), axis=0, prepend=0).astype(np.int64)
    return rounded


def _table(records: Array) -> Array:
    return records.view(np.int64).reshape(len(records), -1)
