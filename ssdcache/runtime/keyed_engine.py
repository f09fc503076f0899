"""The engine of a live cache, whose callers name rows by key and may replace them in bulk."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ssdcache import exits
from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.errors import StateError, WriteError
from ssdcache.planner.planner import Planner
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.rows.codec import decode_scaled, encode, encode_scaled
from ssdcache.rows.regions import Regions
from ssdcache.rows.updating import Update
from ssdcache.runtime.directory import Directory, positions_among
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Fetch
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.stats.delivery import Reporting
from ssdcache.store import copying
from ssdcache.store.store import Piece, Store

# Called now and then by a long task. It raises if the task is to stop.
_Check = Callable[[], None]


class KeyedEngine(Engine):
    """It is closed when Python ends, or once `cache` is dropped."""

    def __init__(self, cache: object, planner: Planner, store: Store, reporting: Reporting) -> None:
        super().__init__(planner, store, store.initial, reporting.add)
        self.cache = weakref.ref(cache)
        self.temporary = False  # its store is removed when it closes
        self.before_saving: Callable[[], None] | None = None
        self.reporting = reporting
        self._directory = Directory(planner)
        self.on_close += [reporting.close, lambda _: exits.forget(self)]
        exits.close_after(self, cache)

    @property
    def restores(self) -> int:
        return self._worker.restores

    @property
    def saves_rows(self) -> bool:
        return not (self.store.read_only or self.temporary)

    def holds(self, folder: Path) -> bool:
        return self.store.home.is_at(folder)

    def request(self, keys: Array) -> PinRequest:
        rows_of = self._directory.rows_of if self.planner.prefetch.kind.predicts else None
        return PinRequest(partial(self._directory.resolve, keys), rows_of, keys, self.cache())

    def pin(self, keys: Array) -> tuple[Fetch, Array, PinRequest | None]:
        """The fetch that has the keys' rows, and their positions in it.

        That is the entered step's if it has them all, and otherwise that of a new request.
        """
        if (step := self.queue.entered()) and (fetch := step.fetch):
            self.enter(fetch)
            if step.has_keys(keys):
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

    def peek(self, keys: Array) -> Array:
        """The weights of distinct keys. It is no step, and changes nothing in the cache."""
        store = self.store

        def read() -> Array:
            order, weights = np.argsort(keys), np.empty((len(keys), store.shape.dim), np.float32)
            rows = self.mover.peek(keys[order], self._directory.find(keys[order]))
            weights[order] = decode_scaled(store.shape, store.regions, keys[order], rows)
            return weights

        return self.run(read)

    def checkpoint(self, folder: Path) -> None:
        with self.lock():
            try:
                self.flush()
            except WriteError:
                if not self.store.removed:
                    raise
                self._wait_for(partial(self._worker.rescue, folder))
            else:
                self.run(partial(copying.checkpoint, self.store, folder))

    def flush(self) -> int:
        started = now_ms()
        if self.before_saving:
            self.before_saving()
        rows = super().flush()
        self.reporting.add_flush(now_ms() - started)
        return rows

    def close(self, *, save: bool) -> None:
        if save and not (self.forked or self.closed):
            with self.lock():
                if self.before_saving:
                    self.before_saving()
                self.queue.clear()  # so that reporters hear of those steps
        super().close(save=save and not self.temporary)

    def own_update(self, lr: float) -> Update:
        if any(region.scale != 1 for region in self.store.regions):
            self.rewrite()
        return super().own_update(lr)

    def restore(self, folder: Path, wanted: copying.Wanted) -> None:
        def restore(check: _Check) -> None:
            self._worker.restore(folder, wanted, check)
            self._directory.clear()

        self._change_in_bulk(restore, idle=True)

    def load(self, pieces: Iterable[tuple[Array, Array]]) -> None:
        """Import all the rows or none. `pieces` is read on the background thread.

        Each has sorted keys, in a range of its own, and their values as floats.
        """
        store = self.store
        rows = (
            (keys, encode_scaled(store.shape, store.regions, keys, own)) for keys, own in pieces
        )

        def load(check: _Check) -> None:
            self._worker.run(partial(self.mover.load, rows, self._directory.find, check))

        self._change_in_bulk(load, idle=True)

    def rewrite(
        self,
        optimizer: str | None = None,
        regions: Regions | None = None,
        change: Callable[[Array, Array], tuple[Array, Array]] = lambda *piece: piece,
    ) -> None:
        """Store every row anew, with its scale multiplied in. Another optimizer has no state yet.

        `change` is given keys, and their weights and state as floats. It may leave rows out.
        """
        store, planner = self.store, self.planner
        old, shape = store.shape, replace(store.shape, optimizer=optimizer or store.shape.optimizer)
        check_fits_in_memory(
            planner.capacity + planner.l2.capacity, shape.row_bytes - old.row_bytes
        )
        unscaled = [
            region._replace(initial_scale=region.initial_scale * region.scale, scale=1.0)
            for region in regions or store.regions
        ]

        def changed(keys: Array, rows: Array) -> Piece:
            with_state = shape == old and old.state_columns > 0
            keys, values = change(keys, decode_scaled(old, store.regions, keys, rows, with_state))
            return keys, encode(shape, values)

        def rewrite(check: _Check) -> None:
            self._worker.rewrite(
                partial(copying.rewrite, store, shape.optimizer, unscaled, changed, check)
            )

        self._change_in_bulk(rewrite, idle=False)

    def _change_in_bulk(self, task: Callable[[_Check], None], *, idle: bool) -> None:
        """`idle` asks that no step is in flight. The task stops if its caller is interrupted."""
        interrupted = False

        def check() -> None:
            if interrupted:
                raise StateError("it was interrupted")

        def change() -> None:
            if idle:
                self._worker.require_idle()
            task(check)
            self.reporting.row_bytes = self.store.shape.row_bytes

        self.store.require_writable()
        with self.lock():
            if idle:
                self.queue.require_empty()
            try:
                self._wait_for(change)
            finally:
                interrupted = True
