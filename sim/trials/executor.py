"""A trial's work as a graph: a count for each cache, and one score that needs them all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sim.counting.driver import Counts
from sim.counting.task import Task
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.model.estimates import WholeJob, estimated
from sim.results.summary import Summary
from sim.support.progress import Progress, silent
from ssdcache.errors import Error

_STEPS_KEPT = 2**18  # in all the counts of earlier runs, at about 250 B each

Pending = Any  # a future, of the standard library's or of Dask's


@dataclass(frozen=True)
class Work:
    layout: Layout
    tasks: tuple[Task, ...]
    by_table: bool


def score(parts: TraceParts, work: Work, *outcomes: Counts | Error) -> Summary | Error:
    counts = []
    for outcome in outcomes:
        if isinstance(outcome, Error):
            return outcome
        counts.append(outcome)
    job = WholeJob(parts, work.layout, work.tasks, counts)
    return estimated(parts, work.layout, job, work.by_table)


class Executor(ABC):
    """It keeps its latest counts, so that trials which share a task count it once."""

    def __init__(self) -> None:
        self._counted: dict[Task, Pending] = {}

    @abstractmethod
    def run(self, works: Sequence[Work], progress: Progress) -> list[Summary | Error]:
        """The outcome of each, in their order."""

    def counts(self, work: Work) -> list[Counts]:
        """Of a trial that has run without failing."""
        if not self._counted.keys() >= set(work.tasks):
            self.run([work], silent)
        return [self._counted[task].result() for task in work.tasks]

    def _submit(
        self,
        works: Sequence[Work],
        counting: Callable[..., Pending],
        scoring: Callable[..., Pending],
    ) -> tuple[list[Pending], list[Pending]]:
        """The new counts, and the scores. Counts go first, so no score waits on a queued one."""
        tasks = dict.fromkeys(task for work in works for task in work.tasks)
        new = {task: counting(task) for task in tasks if task not in self._counted}
        wanted = {task: self._counted.pop(task) for task in tasks if task not in new} | new
        kept = sum(task.steps for task in self._counted)
        while kept > _STEPS_KEPT:
            oldest = next(iter(self._counted))
            kept -= oldest.steps
            del self._counted[oldest]
        self._counted |= wanted
        scores = [scoring(work, *(self._counted[task] for task in work.tasks)) for work in works]
        return list(new.values()), scores
