"""From setups to their numbers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from sim.config.setup import Setup
from sim.counting.task import tasks_of
from sim.forecast.footprint import Side
from sim.layout.checks import check
from sim.layout.layout import Layout
from sim.layout.layouts import Layouts
from sim.model.estimates import WholeJob
from sim.model.job import JobRecords
from sim.options import Simulate
from sim.results.summary import Summary
from sim.support.progress import Progress, silent
from sim.trials.executor import Executor, Work
from sim.trials.local import LocalExecutor
from ssdcache.errors import Error


@dataclass(frozen=True, eq=False)
class Trial:
    setup: Setup
    layout: Layout
    summary: Summary


class Failure(NamedTuple):
    setup: Setup
    layout: Layout
    error: Error


class Simulator:
    def __init__(self, layouts: Layouts, executor: Executor, by_table: bool) -> None:
        self.layouts = layouts
        self._executor = executor
        self._by_table = by_table
        self._counted: set[object] = set()

    @property
    def simulations(self) -> int:
        """How many sets of caches it has counted on the whole trace."""
        return len(self._counted)

    def run(
        self, setups: Sequence[Setup], progress: Progress = silent, on_sample: bool = False
    ) -> list[Trial | Failure]:
        """Their tables must have been placed. `on_sample` is quick, and only good as a guide."""
        layouts = list(map(self.layouts.of, setups))
        outcomes: dict[Layout, Summary | Error] = {}
        works = []
        for layout in layouts:
            try:
                check(self.layouts.trace, layout)
                works.append(
                    Work(layout, tasks_of(layout, self._by_table, on_sample), self._by_table)
                )
            except Error as error:
                outcomes[layout] = error
        outcomes |= zip((w.layout for w in works), self._executor.run(works, progress), strict=True)
        self._counted.update(work.tasks for work in works if work.tasks and not on_sample)
        return [
            Failure(setup, layout, outcome)
            if isinstance(outcome := outcomes[layout], Error)
            else Trial(setup, layout, outcome)
            for setup, layout in zip(setups, layouts, strict=True)
        ]

    def records(self, layout: Layout, side: Side = 0) -> JobRecords:
        """Of the whole job, for a layout that has run."""
        tasks = tasks_of(layout, self._by_table)
        counts = self._executor.counts(Work(layout, tasks, self._by_table))
        return WholeJob(self.layouts.parts, layout, tasks, counts).records(side)


@contextmanager
def open_simulator(layouts: Layouts, options: Simulate) -> Iterator[Simulator]:
    with ExitStack() as stack:
        executor: Executor
        if options.cluster:
            from sim.trials.cluster import open_cluster

            cluster = open_cluster(layouts.trace, options.cluster, options.shared_dir)
            executor = stack.enter_context(cluster)
        else:
            executor = LocalExecutor(layouts.parts)
        yield Simulator(layouts, executor, options.details)
