"""Plays one rank's caches through the library's engine, at the pace of the step time."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from sim.commands.replay.contents import Checked, Unchecked
from sim.commands.replay.scratch_store import StorePlan, fill_store
from sim.counting.task import Task
from sim.counting.warm_start import WarmStart
from sim.layout.parts import TraceParts
from sim.results.summary import Verified
from sim.support.progress import Progress, silent
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.planner.prefetchers import parse_prefetch
from ssdcache.runtime.directory import StepLookups
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Fetch, Values
from ssdcache.runtime.step import Step, steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Store


class RankPlan(NamedTuple):
    """Plain values, which can be sent to another process."""

    caches: list[tuple[Task, StorePlan]]
    folder: Path
    step_ms: float
    trains: bool
    preloaded: bool
    verify: bool
    seed: int


class Closed(NamedTuple):
    flush: Values
    statistics_ms: float
    settings: StoreSettings


class Report(NamedTuple):
    """What a rank has done since its last report. Each list is by cache."""

    cpu_seconds: float  # of its process so far
    ended: list[list[Values]]  # by step
    closed: Sequence[Closed] = ()
    verified: Sequence[Verified] = ()


def play(parts: TraceParts, plan: RankPlan, progress: Progress) -> Generator[Report, None, None]:
    """It reports once its stores are loaded, as each step's rows are ready, after the closing
    flush, and after verifying. Whoever draws the reports thereby keeps the ranks in step.
    """
    rehearse(parts.trace, plan)
    yield from _play([parts.of(task.spans, task.steps) for task, _ in plan.caches], plan, progress)


def rehearse(trace: Trace, plan: RankPlan) -> None:
    """A tiny run through the same kernels, so that no clock ever includes compiling them."""
    rows = np.arange(200, dtype=np.uint32) % 100
    tiny = replace(
        trace,
        rows=rows,
        counts=np.ones_like(rows),
        starts=np.arange(0, len(rows) + 1, 50),
        keys=np.arange(100),
        row_tables=np.zeros(100, np.uint16),
    )
    caches = []
    for task, store in plan.caches:
        guessing = replace(parse_prefetch("history:1"), guides=task.prefetch.guides)
        small = task._replace(
            cache_rows=32,
            l2_rows=min(task.l2_rows, 1),
            prefetch=guessing if task.prefetch.kind.predicts else task.prefetch,
            warm_start=0,
        )
        caches.append((small, store._replace(rows=0, settings=replace(store.settings, shards=1))))
    with TemporaryDirectory(prefix="rehearsal", dir=plan.folder.parent) as folder:
        brief = plan._replace(caches=caches, folder=Path(folder), step_ms=0)
        deque(_play([tiny] * len(caches), brief, silent), 0)


def _play(traces: list[Trace], plan: RankPlan, progress: Progress) -> Iterator[Report]:
    def report(**more: Any) -> Report:
        count = min(len(cache.ended) for cache in caches)
        ended = [[cache.ended.popleft() for cache in caches] for _ in range(count)]
        return Report(time.process_time(), ended, **more)

    with ExitStack() as stack:
        turns = deque[threading.Event](maxlen=1) if len(traces) > 1 else None
        caches = [
            _Cache(trace, plan, number, turns, stack, progress)
            for number, trace in enumerate(traces)
        ]
        for cache in caches:
            cache.start_sampling()
        yield report()
        for at, entered in enumerate(zip(*(cache.steps() for cache in caches), strict=True)):
            yield report()
            due_ms = now_ms() + plan.step_ms
            for cache, step in zip(caches, entered, strict=True):
                cache.compute(step, at)
            if (left_ms := due_ms - now_ms()) > 0:
                time.sleep(left_ms / 1e3)
        # The first cache speaks for the process, so it is sampled when all have been flushed.
        yield report(closed=[cache.flush() for cache in caches[::-1]][::-1])
    yield report(verified=[each for cache in caches if (each := cache.verify())])


class _Cache:
    def __init__(
        self,
        trace: Trace,
        plan: RankPlan,
        number: int,
        turns: deque[threading.Event] | None,
        stack: ExitStack,
        progress: Progress,
    ) -> None:
        """Loaded and warm. `stack` closes it."""
        self.ended: deque[Values] = deque()
        self._trace, self._plan = trace, plan
        self._task, planned = plan.caches[number]
        self._compute_ms: deque[float] = deque()
        self._contents = (Checked if plan.verify else Unchecked)(trace, planned.shape, plan.seed)
        self._open = partial(
            Store,
            plan.folder / f"cache_{number}",
            self._contents.shape,
            plan.seed,
            planned.settings,
        )
        store = stack.enter_context(closing(self._open(True, log=False)))
        keys, filler_rows = trace.keys, max(planned.rows - len(trace.keys), 0)
        initial = self._contents.initial
        fill_store(store, keys if plan.preloaded else keys[:0], filler_rows, initial, progress)
        self._start = start = WarmStart(trace, self._task)
        self._engine = _TakingTurns(start.planner, store, initial, self._on_step)
        stack.callback(self._engine.close, save=False)
        if start.warms:
            warm = partial(_lookups, start.warm_rows, np.ones_like(start.warm_rows))
            with Step(self._engine, PinRequest(warm)):
                pass
            self._engine.run(start.warmed)
        self._engine.turns = turns

    def start_sampling(self) -> None:
        """What loading the other stores wrote is no part of the first step."""
        assert self._engine.sampler
        self._engine.run(self._engine.sampler.sample)

    def steps(self) -> Iterator[Step]:
        trace, prefetch = self._trace, self._task.prefetch

        def request(step: int) -> PinRequest:
            span = trace.span(step)
            resolve = partial(_lookups, trace.rows[span], trace.counts[span])
            return PinRequest(resolve, self._start.rows_of if prefetch.kind.predicts else None)

        requests = map(request, range(self._task.warm_start, trace.steps))
        return steps(self._engine, requests, prefetch.depth, prefetch.view)

    def compute(self, step: Step, at: int) -> None:
        started = now_ms()
        self._contents.compute(step, self._task.warm_start + at, self._plan.trains)
        self._compute_ms.append(now_ms() - started)

    def flush(self) -> Closed:
        engine = self._engine
        assert engine.sampler
        started = engine.run(now_ms)
        rows = engine.flush()
        flush: Values = {"rows_written": rows, "written_bytes": rows * engine.store.shape.row_bytes}
        flush |= {"duration_ms": now_ms() - started} | engine.sampler.sample()
        return Closed(flush, engine.sampler.spent_ms, engine.store.settings)

    def verify(self) -> Verified | None:
        """Once it is closed."""
        if not isinstance(contents := self._contents, Checked):
            return None
        with closing(self._open(False)) as reopened:
            contents.check_store(reopened, self._plan.preloaded)
        return Verified(contents.lookups_checked, contents.rows_checked)

    def _on_step(self, number: int, values: Values) -> None:
        if number >= self._start.warms:
            self.ended.append(values | {"compute_duration_ms": self._compute_ms.popleft()})


class _TakingTurns(Engine):
    """A rank's caches prefetch one after another, as FBGEMM's do on their one stream."""

    turns: deque[threading.Event] | None = None  # the end of the last prefetch that any has queued

    def prefetch(self, request: PinRequest) -> Fetch:
        if self.turns is None:
            return super().prefetch(request)
        for earlier in self.turns:
            self.run_later(partial(_wait_for, earlier))
        self.turns.append(done := threading.Event())
        try:
            return super().prefetch(request)
        finally:
            self.run_later(done.set)


def _wait_for(event: threading.Event) -> None:
    event.wait()


def _lookups(rows: Array, counts: Array) -> StepLookups:
    """A prepared trace keeps how often a row is looked up, not where, so repeats are adjacent."""
    return StepLookups(rows, counts, np.repeat(np.arange(len(rows), dtype=np.uint32), counts))
