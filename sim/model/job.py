"""All the records of a run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sim.config.setup import Setup
from sim.counting.driver import Counts, count_resident
from sim.model.step_index import RecordRange, StepIndex
from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTER_NAMES, METRICS

ASKED = ("requested_indices", "unique_indices", "resident_hits")
FROM_MISSES = [name for name in COUNTER_NAMES if name not in ASKED and not METRICS[name].gauge]


class JobRecords(NamedTuple):
    counts: Sequence[Counts]  # by cache
    resident: Sequence[Array]  # for each rank that has tables in HBM
    course: StepIndex
    scored_from: int

    @property
    def records(self) -> int:
        return len(self.counts[0].records if self.counts else self.resident[0])

    def records_from(self, position: int) -> RecordRange:
        return self.course.records_from(position, self.records)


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

    course = job.course
    if course.weights is None:
        course = course._replace(weights=np.broadcast_to(1.0, course.length))
    return job._replace(counts=list(map(scaled, job.counts)), course=course)


def as_estimates(counted: Array, more: int = 0) -> Array:
    """A copy whose counters may have fractions, with so many empty records after it."""
    records = scratch_zeros(len(counted) + more, [(name, np.float64) for name in COUNTER_NAMES])
    records[: len(counted)] = counted
    return records


def recorded_job(setup: Setup, counts: Sequence[Counts]) -> JobRecords:
    first, trace = setup.run.warm_start, setup.widest.trace
    resident = [count_resident(tables.trace, first) for tables in setup.resident]
    folded = counts[0].folded if counts else None
    course = StepIndex(first, trace.steps - first, order=folded.order if folded else None)
    return JobRecords(counts, resident, course, setup.scored_from(trace))
