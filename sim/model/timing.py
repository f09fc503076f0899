"""Adds a job's caches up step by step, and lays their predicted times beside the counters."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from sim.layout.layout import Layout
from sim.model.drive import Columns, DriveModel
from sim.model.job import ASKED, JobRecords
from sim.model.sums import new_records
from sim.model.timeline import QueueTimes, Starts, new_queue_times, stalls
from sim.steps import RecordRange
from sim.support.scratch import pieces, scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTER_NAMES, METRICS, byte_metrics

_SIMULATED = {m.name for m in METRICS.values() if m.source in ("plan", "shape", "clock")}
_SIMULATED -= {"compute_duration_ms"}


class Timed(NamedTuple):
    records: Array  # without their stalls
    stall_ms: Array  # by position
    cautious_stall_ms: Array | None  # likewise, where it is not known what hides a prefetch
    state_ms: float  # of the scored steps' stalls, the optimizer's state on the link
    drive_reads: Array  # by record: `rows` and `bytes`
    prefetch_ms: Array  # by rank, over the scored steps
    drive_busy_ms: Array  # by host, likewise
    drive_queue_ms: Array  # by host, over those that wear goes by
    loads: dict[str, float]  # the time that each resource alone would take


class Timer:
    def __init__(self, layout: Layout, job: JobRecords) -> None:
        self._job = job
        self._caches, self._stack, self._ranks = layout.caches, layout.stack, layout.hardware.ranks
        self._kind = np.int64 if job.step_index.weights is None else np.float64
        writes = any(each.records["rows_written"].max() for each in job.counts)
        self._model = DriveModel(layout, writes)

    def stall_ms(self, cautious: bool) -> Array:
        """By position. It spares all else that `timed` works out."""
        return self._stalls(self._queue(), cautious)

    def laid_out(self) -> tuple[QueueTimes, Starts, Array]:
        """The jobs, when each starts at the best end, and the stalls."""
        queues, steps = self._model.queues, self._job.step_index.length
        lines = scratch_zeros((2 * queues + 2) * steps, float).reshape(-1, steps)
        queue, starts = self._queue(), Starts(lines[:queues], lines[queues:-2], *lines[-2:])
        return queue, starts, self._stalls(queue, False, starts)

    def timed(self, scored: RecordRange, worn: RecordRange) -> Timed:
        job, index, count = self._job, self._job.step_index, self._job.records
        has_memtables = any(len(each.memtable_hits) for each in job.counts)
        names = _SIMULATED | ({"memtable_hits"} if has_memtables else set())
        records = new_records(
            names, index.first_step, count, () if index.weights is None else names
        )
        queue = new_queue_times(self._model.queues, count)
        drive_reads = scratch_zeros(count, [("rows", self._kind), ("bytes", self._kind)])
        capacities, row_bytes = (
            np.array([getattr(cache, name) for cache in self._caches], np.int64)[:, None]
            for name in ("cache_rows", "row_bytes")
        )
        prefetch_ms = busy_ms = queue_ms = np.zeros(1)
        state_ms = 0.0
        loads: defaultdict[str, float] = defaultdict(float)
        for part, counters in self._counters():
            prediction = self._model.predict(counters)
            _put(queue, part, prediction.queue)
            counters |= byte_metrics(counters, capacities, row_bytes)
            for name in counters.keys() & names:
                records[name][part] = counters[name].sum(axis=0)
            for tables in job.resident:
                for name in ASKED:
                    records[name][part] += tables[name][part]
            for name, times in prediction.times.items():
                records[name][part] = times.max(axis=0)
            drive_reads["rows"][part] = prediction.drive_reads.sum(axis=0)
            drive_reads["bytes"][part] = (prediction.drive_reads * row_bytes).sum(axis=0)
            prefetch_ms = prefetch_ms + scored.sum(prediction.queue.until_ready, part)
            state_ms += float(scored.sum(prediction.state.max(axis=0), part))
            busy, queued = self._model.drive_ms(prediction.drive_reads, counters["rows_written"])
            busy_ms, queue_ms = busy_ms + scored.sum(busy, part), queue_ms + worn.sum(queued, part)
            for name, times in self._model.limits(counters, prediction).items():
                loads[name] += float(scored.sum(times.max(axis=0), part))
        best = self._stalls(queue, cautious=False)
        cautious = self._stalls(queue, cautious=True) if self._stack.overlap_assumed else None
        return Timed(
            records, best, cautious, state_ms, drive_reads, prefetch_ms, busy_ms, queue_ms, loads
        )

    def _counters(self) -> Iterator[tuple[slice, Columns]]:
        """By cache and record, a piece at a time."""
        counts = self._job.counts
        for part in pieces(0, self._job.records, max(len(counts), self._ranks)):
            shape = len(COUNTER_NAMES) + 1, len(counts), part.stop - part.start
            table = np.zeros(shape, self._kind)
            for number, each in enumerate(counts):
                table[:-1, number] = structured_to_unstructured(each.records[part]).T
                if len(each.memtable_hits):
                    table[-1, number] = each.memtable_hits[part]
            yield part, dict(zip([*COUNTER_NAMES, "memtable_hits"], table, strict=True))

    def _queue(self) -> QueueTimes:
        queue = new_queue_times(self._model.queues, self._job.records)
        for part, counters in self._counters():
            _put(queue, part, self._model.predict(counters).queue)
        return queue

    def _stalls(self, queue: QueueTimes, cautious: bool, starts: Starts | None = None) -> Array:
        stack, order = self._stack, self._job.step_index.order
        step_ms, overlap = stack.workload.step_time_ms, stack.overlap(cautious)
        return stalls(queue, stack.scheme.depth, step_ms, overlap, order, starts)


def _put(queue: QueueTimes, part: slice, piece: QueueTimes) -> None:
    for whole, own in zip(queue, piece, strict=True):
        whole[:, part] = own
