"""The engine of a live cache, whose callers name rows by key and may replace them in bulk."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from ssdcache import exits
from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.errors import StateError, WriteError
from ssdcache.planner.planner import Planner
from ssdcache.rows.codec import encode
from ssdcache.runtime.directory import Directory, positions_among
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Fetch
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.stats.delivery import Reporting
from ssdcache.store.store import Store

# Called now and then by a long task. It raises if the task is to stop.
_Check = Callable[[], None]


class KeyedEngine(Engine):
    """It is closed when Python ends, or once `cache` is dropped."""

    def __init__(self, cache: object, planner: Planner, store: Store, reporting: Reporting) -> None:
        super().__init__(planner, store, store.initial, reporting.add)
        self.cache = weakref.ref(cache)
        self._reporting = reporting
        self._directory = Directory(planner)
        self.on_close += [reporting.close, lambda _: exits.forget(self)]
        exits.close_after(self, cache)

    @property
    def restores(self) -> int:
        return self._worker.restores

    @property
    def saves_rows(self) -> bool:
        return not self.store.read_only

    def holds(self, folder: Path) -> bool:
        return self.store.home.is_at(folder)

    def request(self, keys: Array) -> PinRequest:
        return PinRequest(partial(self._directory.resolve, keys), keys=keys, cache=self.cache())

    def pin(self, keys: Array) -> tuple[Fetch, Array, PinRequest | None]:
        """The fetch that has the keys' rows, and their positions in it.

        That is the entered step's if it has them all, and otherwise that of a new request.
        """
        if (step := self.queue.entered()) and (fetch := step.fetch):
            self.enter(fetch)
            if step.keys is not None and np.array_equal(keys, step.keys):
                return fetch, fetch.lookups.inverse, None
            positions = positions_among(fetch.keys, keys)
            if positions.min(initial=0) >= 0:
                return fetch, positions.astype(np.uint32), None
        request = self.request(keys)
        request.preemptible = request.of_lookup = True
        self.queue.admit(request)
        fetch = self.prefetch(request)
        self.enter(fetch)
        return fetch, fetch.lookups.inverse, request

    def checkpoint(self, folder: Path) -> None:
        with self.lock():
            try:
                self.flush()
            except WriteError:
                if not self.store.removed:
                    raise
                self._wait_for(partial(self._worker.rescue, folder))
            else:
                self.run(partial(self.store.checkpoint, folder))

    def flush(self) -> int:
        started = now_ms()
        rows = super().flush()
        self._reporting.add_flush(now_ms() - started)
        return rows

    def restore(self, folder: Path) -> None:
        def restore(check: _Check) -> None:
            self._worker.restore(folder, check)
            self._directory.clear()

        self._replace_rows(restore)

    def load(self, pieces: Iterable[tuple[Array, Array]]) -> None:
        """Import all the rows or none. `pieces` is read on the background thread.

        Each has sorted keys, in a range of its own, and their values as floats.
        """
        encoded = ((keys, encode(self.store.shape, values)) for keys, values in pieces)

        def load(check: _Check) -> None:
            self._worker.run(partial(self.mover.load, encoded, self._directory.find, check))

        self._replace_rows(load)

    def _replace_rows(self, task: Callable[[_Check], None]) -> None:
        """With no step in flight. The task is stopped if its caller is interrupted."""
        interrupted = False

        def check() -> None:
            if interrupted:
                raise StateError("it was interrupted")

        def checked_task() -> None:
            self._worker.require_idle()
            task(check)

        self.store.require_writable()
        with self.lock():
            self.queue.require_empty()
            try:
                self._wait_for(checked_task)
            finally:
                interrupted = True
