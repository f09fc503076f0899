"""Where simulations run: on local threads, or on a Dask cluster. Both give the same results."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import psutil

from sim.config.setup import CacheSetup
from sim.config.sharding import RankTraces
from sim.counting.driver import Counts, count
from sim.options import JobOptions
from sim.support.progress import Progress
from sim.support.units import show_bytes
from ssdcache.checks import whole_number
from ssdcache.errors import Error, InputError

_BYTES_PER_ROW = 64


class Task(NamedTuple):
    setup: CacheSetup
    rank: int
    scored_from: int


class Executor(Protocol):
    def run(self, tasks: Sequence[Task], progress: Progress) -> list[Counts | Error]:
        """The outcome of each task, in their order."""


def run_task(
    rank_traces: RankTraces, task: Task, stopping: threading.Event | None = None
) -> Counts | Error:
    def check() -> None:
        if stopping and stopping.is_set():
            raise CancelledError

    try:
        task.setup.check()
        rank_trace = rank_traces.get(task.setup, task.rank)
        needed, available = (
            _memory_needed(task, rank_trace.cached.distinct_rows),
            psutil.virtual_memory().available,
        )
        if needed > available:
            raise InputError(
                f"this run needs {show_bytes(needed)}, and {show_bytes(available)} is available"
            )
        return count(rank_trace, task.setup, task.scored_from, check)
    except Error as error:
        return error
    except MemoryError:
        return Error("this run ran out of memory")


class Threads:
    """Kernels release the GIL, so threads use every core and share one prepared trace."""

    def __init__(self, rank_traces: RankTraces, jobs: int) -> None:
        self._rank_traces = rank_traces
        self._jobs = jobs

    def run(self, tasks: Sequence[Task], progress: Progress) -> list[Counts | Error]:
        rows = self._rank_traces.trace.distinct_rows
        each = max((_memory_needed(task, rows // task.setup.ranks) for task in tasks), default=1)
        jobs = max(min(self._jobs, psutil.virtual_memory().available // each), 1)
        stopping, pool = threading.Event(), ThreadPoolExecutor(jobs, "ssdcache-run")
        try:
            futures = [pool.submit(run_task, self._rank_traces, task, stopping) for task in tasks]
            for done, _ in enumerate(as_completed(futures), 1):
                progress("Simulating", done, len(futures))
            return [future.result() for future in futures]
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def open_executor(rank_traces: RankTraces, job: JobOptions) -> Iterator[Executor]:
    if job.cluster:
        from sim.counting.cluster import open_cluster

        with open_cluster(rank_traces.trace, job.cluster, job.shared_dir) as cluster:
            yield cluster
    else:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        yield Threads(
            rank_traces, whole_number("--jobs", (cores or 1) if job.jobs is None else job.jobs, 1)
        )


def _memory_needed(task: Task, distinct_rows: int) -> int:
    """A set that no row touches costs little, but a sparse one costs as much as a full one."""
    set_rows = task.setup.spec.set_rows
    sets = min(task.setup.cache_rows // set_rows, distinct_rows) if set_rows > 1 else 0
    return _BYTES_PER_ROW * distinct_rows + 24 * set_rows * sets + 1
