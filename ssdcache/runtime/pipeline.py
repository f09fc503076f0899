"""Orders a cache's work. Everything takes effect as called, through one bounded queue."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from ssdcache.clock import now_ms
from ssdcache.errors import Error, StateError, StoreError, WriteError
from ssdcache.planner.planner import Planner
from ssdcache.runtime.mover import Mover
from ssdcache.runtime.step import Step
from ssdcache.runtime.worker import Prefetched, Request, Values, Worker
from ssdcache.store.statistics import Probe

_Result = TypeVar("_Result")
QUEUE_LENGTH = 1024


class Pipeline:
    """The caller's side of the background thread.

    After a failure there no step is planned or entered. Steps that were planned still end, so that
    `flush` can save their updates; if it was a write that failed, that flush also ends the failure.
    """

    def __init__(
        self,
        planner: Planner,
        mover: Mover,
        *,
        seed: int,
        probe: Probe | None,
        on_step: Callable[[int, Values], None],
    ) -> None:
        self.buffers = mover.buffers
        self.seed = seed
        self.updates = 0
        self.in_flight: deque[Step] = deque()
        self.closed = False
        self._mover = mover
        self._worker = Worker(planner, mover, probe)
        self._on_step = on_step
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ssdcache")
        self._room = threading.Semaphore(QUEUE_LENGTH)
        self._blocked_ms = 0.0
        self._caller = threading.RLock()
        self._process = os.getpid()
        self._prefetched = 0
        self._failure: Error | None = None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    @contextmanager
    def call(self, *, despite_failure: bool = False) -> Iterator[None]:
        """Brackets every call from a user: one at a time, on a cache that is fit for it."""
        if self.forked:
            raise StateError("a cache cannot be used after a fork; start processes with 'spawn'")
        with self._caller:
            if self.closed:
                raise StateError("the cache is closed")
            if self._failure and not despite_failure:
                raise self._failure
            yield

    def prefetch(self, request: Request) -> Step:
        with self.call():
            number = self._prefetched
            ready: Future[Prefetched] = Future()
            self._enqueue(self._prefetch, number, request, ready)
            self._prefetched += 1
            self.in_flight.append(Step(self, number, ready))
            return self.in_flight[-1]

    def steps(self, prefetches: Iterable[Step], lookahead: int) -> Iterator[Step]:
        """Enter each step once `lookahead` more have been drawn from `prefetches`."""
        waiting: deque[Step] = deque()
        user = threading.get_ident()

        def visit_first() -> Iterator[Step]:
            nonlocal user
            user = threading.get_ident()
            yield waiting[0].__enter__()
            waiting.popleft()._leave()

        try:
            for step in prefetches:
                waiting.append(step)
                if len(waiting) > lookahead:
                    yield from visit_first()
            while waiting:
                yield from visit_first()
        finally:
            # The collector may end an abandoned loop on our own threads, where this would deadlock.
            for step in waiting if threading.get_ident() == user else ():
                step._leave()

    def end(self, number: int, updated: bool, values: Values) -> Future[Values]:
        self.in_flight.popleft()
        return self._enqueue(self._end, number, updated, values)

    def take_blocked_ms(self) -> float:
        """Time lost to a full queue since this was last asked. It counts as a stall."""
        blocked, self._blocked_ms = self._blocked_ms, 0.0
        return blocked

    def flush(self) -> int:
        """Make every update so far durable. Returns the rows that this took from buffers."""
        with self.call(despite_failure=True):
            if self.in_flight and self.in_flight[0]._take_updated():
                self._enqueue(self._worker.mark_dirty, self.in_flight[0].number)
            rows = self._enqueue(self._flush).result()
            if isinstance(self._failure, WriteError):
                self._failure = None
                while self.in_flight and self.in_flight[-1]._drop_if_failed():
                    self.in_flight.pop()
            if self._failure:
                raise self._failure
            return rows

    def run(self, task: Callable[[], _Result]) -> _Result:
        """Do `task` on the background thread, after all that is queued.

        Its errors are its caller's alone, except that a failed write stops the store for everyone.
        """

        def attempt() -> _Result | StoreError:
            if self._failure:
                raise self._failure
            try:
                return task()
            except WriteError:
                raise
            except StoreError as error:
                return error

        with self.call():
            outcome = self._enqueue(attempt).result()
        if isinstance(outcome, StoreError):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Drop what is queued, wait for what is running, and close the store."""
        with self._caller:
            self.closed = True
            self._thread.shutdown(cancel_futures=True)
            self._mover.store.close()

    def _enqueue(self, task: Callable[..., _Result], *args: Any) -> Future[_Result]:
        if not self._room.acquire(blocking=False):
            started = now_ms()
            self._room.acquire()
            self._blocked_ms += now_ms() - started
        return self._thread.submit(self._guarded, task, *args)

    def _guarded(self, task: Callable[..., _Result], *args: Any) -> _Result:
        try:
            return task(*args)
        except Exception as error:
            failure = self._fail(error)
            raise failure from failure.__cause__
        finally:
            self._room.release()

    def _fail(self, error: Exception) -> Error:
        # The first failure stands, unless it could be cured and this one cannot.
        if self._failure is None or isinstance(self._failure, WriteError):
            if isinstance(error, Error):
                self._failure = error
            else:
                self._failure = Error(f"the cache's background thread failed: {error!r}")
                self._failure.__cause__ = error
        return self._failure

    def _prefetch(self, number: int, request: Request, ready: Future[Prefetched]) -> None:
        try:
            if not self._failure:
                self._worker.prefetch(number, request, ready)
        except Exception as error:
            self._fail(error)
        if not ready.done():
            ready.set_exception(self._failure)

    def _flush(self) -> int:
        if isinstance(self._failure, WriteError):
            self._mover.store.reopen()
        return self._mover.flush()

    def _end(self, number: int, updated: bool, callers_values: Values) -> Values:
        if updated:
            self._worker.mark_dirty(number)
        if self._failure and not self._worker.has_planned(number):
            raise self._failure
        values = callers_values | self._worker.end(number)
        self._on_step(number, values)
        return values
