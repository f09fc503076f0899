"""All the records of a run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sim.counting.driver import Counts, count_resident
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.steps import RecordRange, StepIndex
from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTER_NAMES, METRICS

ASKED = ("requested_indices", "unique_indices", "resident_hits")
FROM_MISSES = [name for name in COUNTER_NAMES if name not in ASKED and not METRICS[name].gauge]
_ESTIMATES = np.dtype([(name, np.float64) for name in COUNTER_NAMES])


class JobRecords(NamedTuple):
    counts: Sequence[Counts]  # by cache
    resident: Sequence[Array]  # for each rank that has tables in HBM
    step_index: StepIndex
    scored_from: int

    @property
    def records(self) -> int:
        return len(self.counts[0].records if self.counts else self.resident[0])

    def records_from(self, position: int) -> RecordRange:
        return self.step_index.records_from(position, self.records)


def with_misses_times(job: JobRecords, factor: float) -> JobRecords:
    """As it would be if so many times as many rows missed, and all that follows from that."""
    if factor == 1:
        return job

    def scaled(counts: Counts) -> Counts:
        records = as_estimates(counts.records)
        factors = np.minimum(
            factor, records["unique_indices"] / records["unique_misses"].clip(1e-30)
        )
        for name in FROM_MISSES:
            records[name] *= factors
        hits = counts.memtable_hits
        return counts._replace(records=records, memtable_hits=hits * factors[: len(hits)])

    index = job.step_index
    if index.weights is None:
        index = index._replace(weights=np.broadcast_to(1.0, index.length))
    return job._replace(counts=list(map(scaled, job.counts)), step_index=index)


def as_estimates(counted: Array, more: int = 0) -> Array:
    """A copy whose counters may have fractions, with so many empty records after it."""
    records = scratch_zeros(len(counted) + more, _ESTIMATES, brief=True)
    records[: len(counted)] = counted
    return records


def recorded_job(parts: TraceParts, layout: Layout, counts: Sequence[Counts]) -> JobRecords:
    first, steps = layout.stack.scheme.warm_start, layout.steps
    resident = [count_resident(parts.of(tables.spans, steps), first) for tables in layout.resident]
    index = counts[0].step_index if counts else StepIndex(first, steps - first)
    return JobRecords(counts, resident, index, layout.scored_from)
