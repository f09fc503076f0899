"""The cache that a trainer embeds."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats, as_integers
from ssdcache.checks import whole_number
from ssdcache.clock import now_ms
from ssdcache.errors import InputError, StateError
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies import find_policy
from ssdcache.rows.buffers import Buffers, check_fits_in_memory
from ssdcache.rows.codec import decode, encode, initial_rows
from ssdcache.rows.shape import RowShape
from ssdcache.runtime.directory import Directory
from ssdcache.runtime.mover import Mover
from ssdcache.runtime.pipeline import Pipeline
from ssdcache.runtime.step import Step
from ssdcache.runtime.worker import Request
from ssdcache.stats.delivery import Reporter, Reporting
from ssdcache.store.settings import StoreSettings
from ssdcache.store.statistics import Probe
from ssdcache.store.store import Store

# Rows are numbered in 32 bits, and ghosts, the pad and the directory's slack need numbers too.
MAX_CACHE_ROWS = 2**30


class EmbeddingCache:
    """Rows of `dim` weights, stored in RocksDB under `path`, with `cache_rows` of them in memory.

    `l2_rows` adds a second tier behind them, an LRU like FBGEMM's.

    A new or empty folder becomes a store. An existing store must have the same `dim`, `dtype`
    ("fp32" or "fp16"), `optimizer` ("sgd" or "rowwise_adagrad") and `seed`.

    Each of `reporters` hears of every `report_every` steps. `store_metrics=False` leaves out the
    figures from RocksDB and the operating system, which cost a fixed time for each step.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dim: int,
        cache_rows: int,
        l2_rows: int = 0,
        policy: str = "fbgemm",
        dtype: str = "fp32",
        optimizer: str = "sgd",
        seed: int = 0,
        store: StoreSettings | None = None,
        reporters: Sequence[Reporter] = (),
        report_every: int = 100,
        store_metrics: bool = True,
    ) -> None:
        self._shape = RowShape(dim, dtype, optimizer)
        spec = find_policy(policy)
        if spec.needs_future:
            raise InputError(f"{spec.name} needs a whole trace; use it in simulate or replay")
        capacity = spec.capacity(whole_number("cache_rows", cache_rows, 1, MAX_CACHE_ROWS))
        seed = whole_number("seed", seed, 0)
        self._reporting = Reporting(reporters, report_every, self._shape.row_bytes)
        self._planner = Planner(
            spec, capacity, l2_rows=whole_number("l2_rows", l2_rows, 0, MAX_CACHE_ROWS)
        )
        self._directory = Directory(self._planner)
        check_fits_in_memory(capacity + l2_rows, self._shape.row_bytes)
        buffers = Buffers(self._shape, capacity)
        self._store = Store(
            Path(path).absolute(), self._shape, seed, store or StoreSettings(), store_metrics
        )
        initial = partial(initial_rows, self._shape, seed)
        self._mover = Mover(self._planner, self._store, buffers, initial)
        self._pipeline = Pipeline(
            self._planner,
            self._mover,
            seed=seed,
            probe=Probe(self._store) if store_metrics else None,
            on_step=self._reporting.add,
        )

    @property
    def cache_rows(self) -> int:
        """L1's capacity: what was asked for, rounded to the policy's whole sets."""
        return self._planner.capacity

    def prefetch(self, keys: ArrayLike) -> Step:
        """Start fetching the rows of the next step, and return at once. `keys` is copied."""
        resolve = partial(self._directory.resolve, as_integers("keys", keys))
        return self._pipeline.prefetch(Request(resolve))

    def steps(self, batches: Iterable[ArrayLike], lookahead: int = 1) -> Iterator[Step]:
        """Yield an entered step for each batch of keys, with `lookahead` more being prefetched.

        Leaving the loop early ends the steps that were prefetched for it.
        """
        depth = whole_number("lookahead", lookahead, 0)
        return self._pipeline.steps(map(self.prefetch, batches), depth)

    def flush(self) -> None:
        """Make every update so far durable, those of a step still in its block included.

        After a `WriteError`, this reopens the store and writes what failed. Steps that were
        prefetched behind the failure must then be prefetched again.
        """
        started = now_ms()
        self._pipeline.flush()
        self._reporting.add_flush(now_ms() - started)

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Flush, and make `folder` a store with exactly the updates so far. It must not exist.

        After a crash the store itself mixes steps, so this is what training resumes from.
        """
        target = Path(folder).absolute()
        with self._pipeline.call(despite_failure=True):
            if os.path.lexists(target):
                raise InputError(f"{folder} exists; a checkpoint needs a new folder")
            self.flush()
            self._pipeline.run(partial(self._store.checkpoint, target))

    def import_rows(self, keys: ArrayLike, rows: ArrayLike, *, with_state: bool = False) -> None:
        """Store `rows`, of shape (keys, dim), durably and in bulk, replacing what was there.

        `with_state` adds a last column: the optimizer's state, which otherwise starts at zero.
        """
        wanted = as_integers("keys", keys)
        values = as_floats("rows", rows, (len(wanted), self._columns(with_state)))
        distinct, order = np.unique(wanted, return_index=True)
        if len(distinct) < len(wanted):
            raise InputError("keys to import must be distinct")

        def load(part: slice) -> None:
            stored = encode(self._shape, values[order[part]])
            self._store.load(distinct[part], stored)
            self._mover.refresh(self._directory.find(distinct[part]), stored)

        with self._pipeline.call():
            if self._pipeline.in_flight:
                raise StateError("rows cannot be imported while steps are in flight")
            for part in self._store.pieces(len(distinct)):
                self._pipeline.run(partial(load, part))

    def export_rows(self, keys: ArrayLike, *, with_state: bool = False) -> Array:
        """The present rows of `keys`, shaped as for `import_rows`. It flushes, and caches none."""
        self._columns(with_state)
        distinct, inverse = np.unique(as_integers("keys", keys), return_inverse=True)
        self.flush()
        stored = self._pipeline.run(partial(self._mover.fetch, distinct))
        return decode(self._shape, stored[inverse], with_state)

    def export_all(self, *, with_state: bool = False) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) in pieces, for every row that was ever imported or updated.

        It flushes first. Steps taken while it runs may or may not show.
        """
        self._columns(with_state)
        self.flush()
        scan = self._store.scan()
        while piece := self._pipeline.run(lambda: next(scan, None)):
            yield piece[0], decode(self._shape, piece[1], with_state)

    def close(self) -> None:
        """Flush and release the store. Closing again does nothing."""
        if self._pipeline.closed or self._pipeline.forked:
            return
        try:
            self.flush()
        finally:
            try:
                self._pipeline.stop()
            finally:
                self._reporting.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _columns(self, with_state: bool) -> int:
        if with_state and self._shape.width == self._shape.dim:
            raise InputError(f"the optimizer {self._shape.optimizer} keeps no state")
        return self._shape.dim + bool(with_state)
