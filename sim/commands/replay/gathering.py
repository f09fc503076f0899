"""Adds the ranks' reports up, step by step, as `simulate` adds a job's caches up."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sim.commands.replay.player import Report
from sim.counting.task import Task
from sim.model.sums import new_records
from sim.results.summary import Verified
from sim.support.others_cpu import OthersCpu
from sim.support.progress import Progress
from sim.support.scratch import scratch_zeros
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.runtime.fetch import Values
from ssdcache.stats.delivery import Reporting
from ssdcache.stats.metrics import COUNTER_NAMES, COUNTERS, METRICS
from ssdcache.stats.process import HAS_DEVICE_COUNTERS
from ssdcache.store.settings import StoreSettings

_UNMEASURED = () if HAS_DEVICE_COUNTERS else ("device_read_bytes", "device_written_bytes")
_OF_A_PROCESS = {name for name, metric in METRICS.items() if metric.source == "system"}


class Played(NamedTuple):
    """Records are by step, from the first that was not skipped."""

    records: Array
    by_rank: list[Array]
    by_cache: list[Array]  # only the counters
    closing_flush: Values
    totals: Totals
    settings: StoreSettings  # of the first store
    verified: Verified | None


def gather(
    rounds: Iterator[list[Report]], task: Task, reporting: Reporting, progress: Progress
) -> Played:
    """`rounds` has each rank's reports, in the order of `play`. `task` is any of the caches'."""
    first, count = task.warm_start, task.steps - task.warm_start
    reports = next(rounds)
    records = new_records(METRICS, first, count, _UNMEASURED)
    by_rank = [new_records(METRICS, first, count, _UNMEASURED) for _ in reports]
    by_cache: list[Array] = []
    waiting = [deque[list[Values]]() for _ in reports]
    others_cpu, started, at = OthersCpu(_children_seconds(reports)), now_ms(), 0
    reporting.start()
    try:
        while not reports[0].closed:
            reports = next(rounds)
            for queue, report in zip(waiting, reports, strict=True):
                queue.extend(report.ended)
            while all(waiting):
                ended = [queue.popleft() for queue in waiting]
                caches = [values for rank in ended for values in rank]
                by_cache = by_cache or [scratch_zeros(count, COUNTERS) for _ in caches]
                for table, values in zip(by_cache, caches, strict=True):
                    table[at] = tuple(values[name] for name in COUNTER_NAMES)
                ranks = list(map(_of_a_rank, ended))
                host = _of_a_host(ranks)
                for table, values in zip([records, *by_rank], [host, *ranks], strict=True):
                    table[at] = first + at, *(values.get(name, np.nan) for name in METRICS)
                if first + at >= task.scored_from:
                    reporting.add(first + at, host)
                at += 1
                progress("Replaying", at, count)
        totals: Totals = {"elapsed_ms": now_ms() - started}
        totals["busy_cores"] = others_cpu.cores_if_many(_children_seconds(reports))
    finally:
        reporting.close()
    flush = _of_a_host([_of_a_rank([each.flush for each in rank.closed]) for rank in reports])
    totals["closing_flush_rows"] = flush["rows_written"]
    totals["statistics_ms"] = max(sum(c.statistics_ms for c in rank.closed) for rank in reports)
    checks = [each for last in rounds for rank in last for each in rank.verified]
    verified = Verified(sum(c.lookups for c in checks), sum(c.rows for c in checks))
    settings = reports[0].closed[0].settings
    return Played(records, by_rank, by_cache, flush, totals, settings, verified if checks else None)


def _of_a_rank(caches: Sequence[Values]) -> Values:
    """Its caches take turns, and share a process."""
    first = {name: value for name, value in caches[0].items() if name in _OF_A_PROCESS}
    return _added(caches, sum) | first


def _of_a_host(ranks: Sequence[Values]) -> Values:
    """Its ranks work side by side, so a time is the slowest one's."""
    return _added(ranks, max)


def _added(parts: Sequence[Values], of_times: Callable[[Iterable[Any]], Any]) -> Values:
    if len(parts) == 1:
        return parts[0]
    return {
        name: (of_times if name.endswith("_ms") else sum)(part[name] for part in parts)
        for name in parts[0]
    }


def _children_seconds(reports: Sequence[Report]) -> float:
    """A single rank runs in this process."""
    return sum(report.cpu_seconds for report in reports) if len(reports) > 1 else 0
