"""Adds a job's caches up step by step, and lays their predicted times beside the counters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.counting.folding import LEVELS, Folded
from sim.model.drive import Columns, DriveModel
from sim.model.job import JobRecords
from sim.model.step_index import RecordRange
from sim.model.sums import step_table
from sim.model.timeline import new_queue_times, stalls
from sim.support.scratch import pieces, scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTER_NAMES, METRICS, byte_metrics

_SIMULATED = {m.name for m in METRICS.values() if m.source in ("plan", "shape", "clock")}
_SIMULATED -= {"compute_duration_ms"}


class Timed(NamedTuple):
    steps: Array  # by record
    stall_ms: Array  # by position
    drive_reads: Array  # by record: `rows` and `bytes`
    prefetch_ms: Array  # by rank, over the scored steps
    drive_busy_ms: Array  # by host, likewise
    drive_queue_ms: Array  # by host, over those that wear goes by
    loads: dict[str, float]  # the time that each resource alone would take


def time_steps(setup: Setup, job: JobRecords, scored: RecordRange, worn: RecordRange) -> Timed:
    counts, resident, course, count = job.counts, job.resident, job.course, job.records
    kind = np.int64 if course.weights is None else np.float64
    model = DriveModel(setup, any(each.records["rows_written"].max() for each in counts))
    has_memtables = any(len(each.memtable_hits) for each in counts)
    names = _SIMULATED | ({"memtable_hits"} if has_memtables else set())
    steps = step_table(names, course.first_step, count, () if course.weights is None else names)
    queue = new_queue_times(setup.ranks, count)
    drive_reads = scratch_zeros(count, [("rows", kind), ("bytes", kind)])
    capacities, row_bytes = (
        np.array([getattr(cache, name) for cache in setup.caches], np.int64)[:, None]
        for name in ("cache_rows", "row_bytes")
    )
    prefetch_ms = drive_busy_ms = drive_queue_ms = np.zeros(1)
    loads: defaultdict[str, float] = defaultdict(float)
    for part in pieces(0, count, max(len(counts), setup.ranks)):
        counters = _by_cache(counts, part, kind)
        prediction = model.predict(counters)
        for whole, piece in zip(queue, prediction.queue, strict=True):
            whole[:, part] = piece
        counters |= byte_metrics(counters, capacities, row_bytes)
        for name in counters.keys() & set(steps.dtype.names or ()):
            steps[name][part] = counters[name].sum(axis=0)
        for tables in resident:
            for name in ("requested_indices", "unique_indices", "resident_hits"):
                steps[name][part] += tables[name][part]
        for name, times in prediction.times.items():
            steps[name][part] = times.max(axis=0)
        drive_reads["rows"][part] = prediction.drive_reads.sum(axis=0)
        drive_reads["bytes"][part] = (prediction.drive_reads * row_bytes).sum(axis=0)
        prefetch_ms = prefetch_ms + scored.sum(prediction.queue.until_ready, part)
        drive_busy_ms = drive_busy_ms + scored.sum(prediction.drive_busy_ms, part)
        drive_queue_ms = drive_queue_ms + worn.sum(prediction.drive_queue_ms, part)
        for name, times in prediction.limits.items():
            loads[name] += float(scored.sum(times.max(axis=0), part))
    backward_ms = (setup.run.backward_time or 0) if setup.stack.waits_in_backward else None
    stall_ms = stalls(queue, setup.prefetch.depth, setup.step_time_ms, backward_ms, course.order)
    if course.order is None:
        steps["stall_ms"] = stall_ms
    return Timed(steps, stall_ms, drive_reads, prefetch_ms, drive_busy_ms, drive_queue_ms, loads)


def unfolded(kinds: Array, stall_ms: Array, folded: Folded, first_step: int, start: int) -> Array:
    """A record for each step of a folded run, from that position on."""
    steps = scratch_zeros(len(stall_ms) - start, kinds.dtype)
    for part in pieces(start, len(stall_ms)):
        own = steps[part.start - start : part.stop - start]
        np.take(kinds, folded.order[part], out=own)
        own["step"], own["stall_ms"] = np.arange(part.start, part.stop) + first_step, stall_ms[part]
        for at, name in enumerate(LEVELS):
            own[name] = folded.levels[part, at]
    return steps


def _by_cache(counts: Sequence[Counts], part: slice, kind: type) -> Columns:
    table = np.zeros((len(COUNTER_NAMES) + 1, len(counts), part.stop - part.start), kind)
    for number, each in enumerate(counts):
        table[:-1, number] = structured_to_unstructured(each.records[part]).T
        if len(each.memtable_hits):
            table[-1, number] = each.memtable_hits[part]
    return dict(zip([*COUNTER_NAMES, "memtable_hits"], table, strict=True))
