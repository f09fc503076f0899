"""Adds a job's caches up step by step, and lays their predicted times beside the counters."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.model.course import Course
from sim.model.drive import Columns, DriveModel
from sim.model.sums import step_table
from sim.model.timeline import new_queue_times, stalls
from sim.support.scratch import pieces, scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTERS, METRICS, byte_metrics

_SIMULATED = {m.name for m in METRICS.values() if m.source in ("plan", "shape", "clock")}
_SIMULATED -= {"compute_duration_ms"}


class Timed(NamedTuple):
    steps: Array  # all of them
    drive_reads: Array  # likewise: `rows` and `bytes`
    prefetch_ms: Array  # by rank, over the scored steps
    drive_busy_ms: Array  # by host, likewise
    drive_queue_ms: Array  # by host, over the steady ones
    loads: dict[str, float]  # the time that each resource alone would take


def time_steps(
    setup: Setup,
    counts: Sequence[Counts],
    resident: Sequence[Array],
    course: Course,
    scored: int,
    steady: int,
) -> Timed:
    """`counts` is by cache. The last two are positions in its records."""
    count, kind = course.length, np.int64 if course.weights is None else np.float64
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
        counted, settled = (slice(max(at - part.start, 0), None) for at in (scored, steady))
        weighted = partial(course.weighted, part=part)
        prefetch_ms = prefetch_ms + weighted(prediction.queue.until_ready)[:, counted].sum(axis=1)
        drive_busy_ms = drive_busy_ms + weighted(prediction.drive_busy_ms)[:, counted].sum(axis=1)
        drive_queue_ms = drive_queue_ms + weighted(prediction.drive_queue_ms)[:, settled].sum(
            axis=1
        )
        for name, times in prediction.limits.items():
            loads[name] += float(weighted(times.max(axis=0))[counted].sum())
    backward_ms = (setup.run.backward_time or 0) if setup.stack.waits_in_backward else None
    steps["stall_ms"] = stalls(queue, setup.prefetch.depth, setup.step_time_ms, backward_ms)
    return Timed(steps, drive_reads, prefetch_ms, drive_busy_ms, drive_queue_ms, loads)


def _by_cache(counts: Sequence[Counts], part: slice, kind: type) -> Columns:
    names = COUNTERS.names or ()
    table = np.zeros((len(names) + 1, len(counts), part.stop - part.start), kind)
    for number, each in enumerate(counts):
        table[:-1, number] = structured_to_unstructured(each.records[part]).T
        if len(each.memtable_hits):
            table[-1, number] = each.memtable_hits[part]
    return dict(zip([*names, "memtable_hits"], table, strict=True))
