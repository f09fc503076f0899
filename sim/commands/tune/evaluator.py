"""Simulates what several searches ask for, a round at a time, so that they share the cores."""

from collections.abc import Generator, Iterable, Sequence
from typing import TypeVar

from sim.commands.simulate import predicted_run, tasks_of
from sim.commands.tune.targets import Targets, Trial
from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.counting.running import Executor
from sim.counting.task import Task
from sim.support.progress import Progress, silent
from sim.traces.trace import Trace
from ssdcache.errors import Error

Found = TypeVar("Found")
# It yields setups, is sent their trials, and in the end returns what it found.
Inquiry = Generator[list[Setup], list[Trial], Found]


class Evaluator:
    def __init__(
        self, trace: Trace, targets: Targets, executor: Executor, progress: Progress = silent
    ) -> None:
        self.simulations = 0
        self.trials: dict[Setup, Trial] = {}
        self._trace = trace
        self._targets = targets
        self._executor = executor
        self._progress = progress
        self._counted: dict[Task, Counts | Error] = {}

    def trial(self, setup: Setup) -> Trial:
        return self._try([setup])[0]

    def pursue(self, inquiries: Iterable[Inquiry[Found]]) -> list[Found]:
        running = dict(enumerate(inquiries))
        found: dict[int, Found] = {}
        asked: dict[int, list[Setup]] = {}
        while running:
            for at, inquiry in list(running.items()):
                try:
                    asked[at] = inquiry.send(self._try(asked[at])) if at in asked else next(inquiry)
                except StopIteration as end:
                    found[at] = end.value
                    del running[at]
            self._try([setup for at in running for setup in asked[at]])
        return [found[at] for at in sorted(found)]

    def _try(self, setups: Sequence[Setup]) -> list[Trial]:
        groups: dict[Setup, list[Task]] = {}
        new: dict[Task, None] = {}
        for setup in setups:
            if setup not in self.trials:
                if isinstance(tasks := tasks_of(setup), Error):
                    raise tasks
                groups[setup] = tasks
                unknown = dict.fromkeys(t for t in tasks if t not in self._counted and t not in new)
                self.simulations += bool(unknown)
                new |= unknown
        if new:
            self._counted.update(zip(new, self._executor.run(list(new), silent), strict=True))
            self._progress("Simulating", self.simulations, None)
        for setup, tasks in groups.items():
            run = predicted_run(self._trace, setup, [self._counted[task] for task in tasks])
            if run.error:
                raise run.error
            self.trials[setup] = self._targets.judged(setup, run)
        return [self.trials[setup] for setup in setups]
