"""Runs trials on this machine."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from sim.counting.running import memory_needed, run_task, trace_of
from sim.layout.parts import TraceParts
from sim.results.summary import Summary
from sim.support.progress import Progress
from sim.trials.executor import Executor, Pending, Work, score
from ssdcache.errors import Error


class LocalExecutor(Executor):
    """Kernels and NumPy release the GIL, so threads use the cores and share one prepared trace."""

    def __init__(self, parts: TraceParts) -> None:
        super().__init__()
        self._parts = parts

    def run(self, works: Sequence[Work], progress: Progress) -> list[Summary | Error]:
        parts, tasks = self._parts, [task for work in works for task in work.tasks]
        if len(works) == 1 and all(task in self._counted for task in tasks):
            # Searches ask for many such scores in turn, each quicker than a thread is to wake.
            return [self._score(works[0], *(self._counted[task] for task in tasks))]
        each = max((memory_needed(task, trace_of(parts, task)) for task in tasks), default=1)
        jobs = max(min(parts.jobs, psutil.virtual_memory().available // each), 1)
        spare = parts.jobs // max(len(set(tasks) - self._counted.keys()), 1)  # for each count
        stopping, pool = threading.Event(), ThreadPoolExecutor(jobs, "ssdcache-run")
        try:
            counts, scores = self._submit(
                works,
                lambda task: pool.submit(run_task, parts, task, stopping, spare),
                lambda work, *counted: pool.submit(self._score, work, *counted),
            )
            for done, _ in enumerate(as_completed(counts + scores), 1):
                progress("Simulating", done, len(counts) + len(scores))
            return [future.result() for future in scores]
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _score(self, work: Work, *counts: Pending) -> Summary | Error:
        return score(self._parts, work, *(future.result() for future in counts))
