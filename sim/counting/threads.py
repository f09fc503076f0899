"""Runs simulations on this machine."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from sim.config.sharding import SubTraces
from sim.counting.driver import Counts
from sim.counting.running import memory_needed, run_task
from sim.counting.task import Task
from sim.support.progress import Progress
from ssdcache.errors import Error


class LocalExecutor:
    """Kernels release the GIL, so threads use every core and share one prepared trace."""

    def __init__(self, traces: SubTraces, jobs: int) -> None:
        self._traces = traces
        self._jobs = jobs

    def run(self, tasks: Sequence[Task], progress: Progress) -> list[Counts | Error]:
        each = max((memory_needed(t, self._traces.of(t.spans)) for t in tasks), default=1)
        jobs = max(min(self._jobs, psutil.virtual_memory().available // each), 1)
        stopping, pool = threading.Event(), ThreadPoolExecutor(jobs, "ssdcache-run")
        try:
            futures = [pool.submit(run_task, self._traces, task, stopping) for task in tasks]
            for done, _ in enumerate(as_completed(futures), 1):
                progress("Simulating", done, len(futures))
            return [future.result() for future in futures]
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
