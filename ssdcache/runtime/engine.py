"""The one assembly of a running cache, for `EmbeddingCache` and for `replay`, as callers see it.

A caller can be interrupted between any two lines, or have a signal handler call in from there. So
it changes nothing that must stay consistent: it only queues whole tasks for the worker, each of
which is harmless if it is queued twice.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.errors import StateError
from ssdcache.jit.decorators import compiling_on_this_thread
from ssdcache.planner.planner import Planner
from ssdcache.rows.buffers import Buffers
from ssdcache.rows.optimizers import STORED_OPTIMIZERS
from ssdcache.rows.updating import RELEASED, Update
from ssdcache.runtime.fetch import Fetch, Values
from ssdcache.runtime.mover import Mover
from ssdcache.runtime.sampler import Sampler
from ssdcache.runtime.step_queue import PinRequest, StepQueue
from ssdcache.runtime.worker import Worker
from ssdcache.store.store import Store
from ssdcache.threads import Threads, outlived_by_exit

_Result = TypeVar("_Result")
QUEUE_LENGTH = 1024
_FULL_QUEUE_SECONDS = 0.0005


class Engine:
    """Takes over the store. `initial` gives the rows of keys that were never stored.

    `on_step` hears of each step that has ended, on the background thread.
    """

    def __init__(
        self,
        planner: Planner,
        store: Store,
        initial: Callable[[Array], Array],
        on_step: Callable[[int, Values], None],
    ) -> None:
        self.planner, self.store = planner, store
        self.buffers = Buffers(store.shape, planner.most_held(planner.capacity))
        self.mover = Mover(planner, store, self.buffers, initial)
        self.sampler = Sampler(store) if store.keeps_statistics else None
        self.blocked_ms = 0.0  # lost to a full queue, and not yet counted as a step's stall
        self.stalled_ms = 0.0  # by all steps
        self.on_close: list[Callable[[float], None]] = []  # given how long closing took, in ms
        self._worker = Worker(planner, self.mover, self.sampler, on_step)
        self.coming = self._worker.coming
        self._thread = Threads(1, "ssdcache")
        self._thread.await_at_exit()
        # Not a method, which would tie the engine's memory up in a cycle.
        self.release = partial(_release, self._thread, self._worker)
        self.queue = StepQueue(self.release)
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._awaiting_worker = False
        self._warned_of_damage = False

    @property
    def closed(self) -> bool:
        return self._worker.closed

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def lock(self) -> AbstractContextManager[object]:
        """Callers on several threads take turns. The lock is C's, so no signal can strand it."""
        if self.forked:
            raise StateError("a cache cannot be used after a fork; start processes with 'spawn'")
        return self._lock

    def check(self) -> None:
        """Under the lock, before touching rows: raise unless the cache is fit for that."""
        if self._awaiting_worker and not self.closed:
            # A flush or the like outlived its interrupted caller, and may be copying rows.
            self._wait_for(lambda: None)
        if failure := self._worker.failure:
            raise failure
        if outlived_by_exit():
            raise StateError("Python is exiting, so a daemon thread can no longer use the cache")

    def prefetch(self, request: PinRequest) -> Fetch:
        """Under the lock: fetch the request's rows, for the first time or again."""
        if self._thread.backlog() >= QUEUE_LENGTH:
            started = now_ms()
            while self._thread.backlog() >= QUEUE_LENGTH and not self.closed:
                time.sleep(_FULL_QUEUE_SECONDS)
            self.blocked_ms += now_ms() - started
        fetch = Fetch(self._thread)
        try:
            self.queue.append(fetch, request)
            self._thread.post(
                partial(self._worker.prefetch, fetch, request.resolve, request.rows_of)
            )
            if fetch.end_queued:  # by a signal handler, perhaps before there was anything to end
                self._thread.post(partial(self._worker.end, fetch))
            request.fetch = fetch
        except BaseException:
            self.release(fetch)
            raise
        return fetch

    def enter(self, fetch: Fetch) -> Values:
        """Under the lock: wait for the rows, and give the metrics so far. The first wait stalls."""
        asked_ms, late = now_ms(), not fetch.ready.done
        values = fetch.ready.result()
        if "stall_ms" not in fetch.caller_metrics:
            fetch.entered_ms = now_ms()
            stall_ms = self.blocked_ms + (fetch.entered_ms - asked_ms if late else 0)
            fetch.caller_metrics["stall_ms"], self.blocked_ms = stall_ms, 0.0
            self.stalled_ms += stall_ms
        return values

    def own_update(self, lr: float) -> Update:
        """Under the lock: that of the store's optimizer."""
        spec = STORED_OPTIMIZERS[self.store.shape.optimizer]
        return Update(spec.rule(lr, int(self.store.updates[0]) + 1))

    def run(self, task: Callable[[], _Result]) -> _Result:
        """Do `task` on the background thread, after all that is queued and with no step running."""
        return self._wait_for(partial(self._worker.run, task))

    def run_later(self, task: Callable[[], None]) -> None:
        self._thread.submit(task)

    def flush(self) -> int:
        """Make every update so far durable. Returns how many rows were still in memory."""
        return self._wait_for(self._worker.flush)

    def close(self, *, save: bool) -> None:
        def close_and_stop() -> None:
            try:
                self._worker.close(save)
            finally:
                if self.closed:
                    self._thread.stop()

        if self.forked:
            return
        with self._lock:
            started = now_ms()
            try:
                self._wait_for(close_and_stop)
            except StateError:
                if not self.closed:
                    raise
            finally:
                while self.closed and self.on_close:
                    self.on_close.pop()(now_ms() - started)

    def _wait_for(self, task: Callable[[], _Result]) -> _Result:
        if compiling_on_this_thread():
            raise StateError("the cache cannot be waited for while numba compiles; try again")
        with self.lock():
            self._awaiting_worker = True
            result = self._thread.submit(task).result()
            self._awaiting_worker = False
        if not self.store.generation.compacting and not self._warned_of_damage:
            self._warned_of_damage = True
            logging.getLogger("ssdcache").warning(
                "%s has a damaged table file. Updates are being saved, but without compaction, "
                "so the store will grow and slow down. Restore the file, or a checkpoint.",
                self.store.folder,
            )
        return result


def _release(thread: Threads, worker: Worker, fetch: Fetch) -> None:
    """Unpin its rows. It takes no lock, since the collector may call it on any thread."""
    fetch.marks[RELEASED] = True
    if not fetch.end_queued:
        thread.post(partial(worker.end, fetch))
        fetch.end_queued = True
