"""Runs what several searches ask for, a round at a time, so that they share the cores."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from sim.config.setup import Setup
from sim.steps import StepTable
from sim.support.progress import Progress
from sim.trials.simulator import Failure, Simulator, Trial

Found = TypeVar("Found")
# It yields setups, is sent their trials, and in the end returns what it found.
Search = Generator[list[Setup], list[Trial], Found]


class Evaluator:
    """It runs no setup twice. Its trials have no steps, which would be most of their size."""

    def __init__(self, simulator: Simulator, progress: Progress, on_sample: bool = False) -> None:
        self.trials: dict[Setup, Trial] = {}
        self._simulator = simulator
        self._progress = progress
        self._on_sample = on_sample

    def trial(self, setup: Setup) -> Trial:
        return self._try([setup])[0]

    def run(self, searches: Iterable[Search[Found]]) -> list[Found]:
        running = dict(enumerate(searches))
        found: dict[int, Found] = {}
        asked: dict[int, list[Setup]] = {}
        while running:
            for at, search in list(running.items()):
                try:
                    asked[at] = search.send(self._try(asked[at])) if at in asked else next(search)
                except StopIteration as end:
                    found[at] = end.value
                    del running[at]
            self._try([setup for at in running for setup in asked[at]])
        return [found[at] for at in sorted(found)]

    def _try(self, setups: Sequence[Setup]) -> list[Trial]:
        if new := list(dict.fromkeys(setup for setup in setups if setup not in self.trials)):
            for outcome in self._simulator.run(new, on_sample=self._on_sample):
                if isinstance(outcome, Failure):
                    raise outcome.error
                summary = replace(outcome.summary, step_table=StepTable())
                self.trials[outcome.setup] = replace(outcome, summary=summary)
            self._progress("Simulating", self._simulator.simulations, None)
        return [self.trials[setup] for setup in setups]
