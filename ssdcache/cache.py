"""The cache that a trainer embeds."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats, as_integers
from ssdcache.checks import whole_number
from ssdcache.clock import now_ms
from ssdcache.errors import InputError
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies import find_policy
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.rows.codec import decode, encode
from ssdcache.rows.regions import Region, Regions, checked_range
from ssdcache.rows.shape import RowShape
from ssdcache.runtime.directory import Directory
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.lookup import Lookup, Source, update_together
from ssdcache.runtime.step import Step, steps
from ssdcache.runtime.ticket import Request
from ssdcache.stats.delivery import Reporter, Reporting
from ssdcache.store.restoring import restoring
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Store

_Result = TypeVar("_Result")
# Rows are numbered in 32 bits, and ghosts, the pad and the directory's slack need numbers too.
MAX_CACHE_ROWS = 2**30


class EmbeddingCache:
    """Rows of `dim` weights, stored in RocksDB under `path`, with `cache_rows` of them in memory.

    `l2_rows` adds a second tier behind them, an LRU like FBGEMM's.

    A new or empty folder becomes a store. An existing store must have the same `dim`, `dtype`
    ("fp32", "fp16" or "bf16"), `optimizer` ("sgd", "rowwise_adagrad", "adagrad", "adam" or
    "partial_rowwise_adam") and `seed`.

    A row that was never stored starts uniform in `init_range`, a pair (low, high). By default that
    is the store's own, and ±0.01 for a new one. Any number of processes may hold a store with
    `read_only=True`, while none writes to it.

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
        init_range: tuple[float, float] | None = None,
        read_only: bool = False,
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
        l2_rows = whole_number("l2_rows", l2_rows, 0, MAX_CACHE_ROWS)
        check_fits_in_memory(capacity + l2_rows, self._shape.row_bytes)
        self._new_planner = partial(Planner, spec, capacity, l2_rows=l2_rows)
        self._new_store = partial(
            Store,
            shape=self._shape,
            seed=whole_number("seed", seed, 0),
            settings=store or StoreSettings(),
            statistics=store_metrics,
            regions=self._regions(init_range),
            read_only=bool(read_only),
        )
        self._reporting = Reporting(reporters, report_every, self._shape.row_bytes)
        self._reported_steps = count()
        self._open(Path(path).absolute())
        self._reporting.start()

    @property
    def cache_rows(self) -> int:
        """L1's capacity: what was asked for, rounded to the policy's whole sets."""
        return self._planner.capacity

    def prefetch(self, keys: ArrayLike) -> Step:
        """Start fetching the rows of the next step, and return at once. `keys` is copied."""
        return Step(self._engine, self._request(as_integers("keys", keys)))

    def steps(self, batches: Iterable[ArrayLike], lookahead: int = 1) -> Iterator[Step]:
        """Yield an entered step for each batch of keys, with `lookahead` more being prefetched.

        Loops may be nested or left early. The steps of an outer one are then fetched again.
        """
        depth = whole_number("lookahead", lookahead, 0)
        requests = (self._request(as_integers("keys", keys)) for keys in batches)
        return steps(self._engine, requests, depth)

    def lookup(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        pooling: Literal["sum", "mean"] = "sum",
        weights: ArrayLike | None = None,
    ) -> Lookup:
        """As `Step.lookup`, but the result takes its own gradients, so several can be open.

        It uses the entered step if that has all the keys. Otherwise it is a step of its own, and
        waits for its rows.
        """
        wanted = as_integers("keys", keys)
        bags = checked_bags(len(wanted), offsets, weights, [self._shape.dim], [pooling])
        return Lookup(self._source, wanted, bags)

    def update(self, gradients: Mapping[Lookup, ArrayLike], lr: float) -> None:
        """Take one optimizer step for several lookups: a row's gradients add up across them."""
        update_together(self._source, gradients, lr)

    def release_steps(self) -> None:
        """Unpin the steps in flight. Their updates stand, and one that is used is fetched again."""
        with self._engine.turn():
            self._engine.line.clear()

    def flush(self) -> None:
        """Make every update so far durable, those of a step still in its block included.

        After a `WriteError`, this reopens the store and writes what failed.
        """
        started = now_ms()
        self._engine.flush()
        self._reporting.add_flush(now_ms() - started)

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Flush, and make `folder` a store with exactly the updates so far. It must not exist.

        After a crash the store itself mixes steps, so this is what training resumes from.
        """
        self._store.require_writable()
        if os.path.lexists(folder):
            raise InputError(f"{folder} exists; a checkpoint needs a new folder")
        self._after_flush(partial(self._store.checkpoint, Path(folder).absolute()))

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace all rows and their state by those of a checkpoint, which is left unchanged."""
        self._store.require_writable()
        own, other = self._store.folder, Path(folder).absolute()
        if own.resolve() == other.resolve():
            raise InputError(f"{folder} is this cache's own store, not a checkpoint of it")
        with self._engine.turn():
            self._engine.check()
            self._engine.line.require_empty()
            with closing(self._new_store(other, read_only=True)) as source, restoring(own, source):
                self._engine.close(save=False)
            self._open(own)

    def import_rows(self, keys: ArrayLike, rows: ArrayLike, *, with_state: bool = False) -> None:
        """Store `rows`, of shape (keys, dim), durably and in bulk, replacing what was there.

        `with_state` adds the optimizer's state as the last columns; otherwise it starts at zero.
        All rows are written aside first, so an import that runs out of space changes none.
        """
        self._store.require_writable()
        wanted = as_integers("keys", keys)
        values = as_floats("rows", rows, (len(wanted), self._columns(with_state)))
        distinct, order = np.unique(wanted, return_index=True)
        if len(distinct) < len(wanted):
            raise InputError("keys to import must be distinct")
        engine, store = self._engine, self._store

        def stage(part: slice) -> None:
            store.stage(distinct[part], encode(self._shape, values[order[part]]))

        def refresh_cached_copies(shard: int) -> None:
            for part in store.pieces(len(distinct)):
                cached = self._directory.find(distinct[part])
                own = (cached >= 0) & (store.shard_of(distinct[part]) == shard)
                engine.mover.refresh(cached[own], encode(self._shape, values[order[part][own]]))

        with engine.turn():
            engine.check()
            engine.line.require_empty()
            try:
                engine.run(store.unstage)
                for part in store.pieces(len(distinct)):
                    engine.run(partial(stage, part))
                engine.run(partial(store.commit, refresh_cached_copies))
            except BaseException:
                engine.run_later(store.unstage)
                raise

    def export_rows(self, keys: ArrayLike, *, with_state: bool = False) -> Array:
        """The present rows of `keys`, shaped as for `import_rows`. It flushes, and caches none."""
        self._columns(with_state)
        distinct, inverse = np.unique(as_integers("keys", keys), return_inverse=True)
        stored = self._after_flush(partial(self._engine.mover.fetch, distinct))
        return decode(self._shape, stored[inverse], with_state)

    def export_all(self, *, with_state: bool = False) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) in pieces, for every row that was ever imported or updated.

        It flushes first, and shows the rows as they were then, whatever steps follow.
        """
        self._columns(with_state)
        scan = self._after_flush(self._store.begin_scan)
        try:
            while piece := self._engine.run(partial(self._store.continue_scan, scan)):
                yield piece[0], decode(self._shape, piece[1], with_state)
        finally:
            self._engine.run_later(partial(self._store.end_scan, scan))

    def close(self) -> None:
        """Flush and release the store. Closing again does nothing.

        If the flush raises `WriteError` the cache stays open: make room, and close it again.
        """
        self._close(save=True)

    def abandon(self) -> None:
        """Release the store without a flush, and so give up the updates since the last one."""
        self._close(save=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _regions(self, init_range: object) -> Regions:
        return () if init_range is None else (Region(0, *checked_range("init_range", init_range)),)

    def _open(self, folder: Path) -> None:
        reporting, numbers = self._reporting, self._reported_steps
        self._planner = self._new_planner()
        self._directory = Directory(self._planner)
        self._store = self._new_store(folder)
        self._engine = Engine(
            self._planner,
            self._store,
            self._store.initial,
            lambda _, values: reporting.add(next(numbers), values),
        )
        self._source = Source(self._engine, self._request)

    def _request(self, keys: Array) -> Request:
        return Request(partial(self._directory.resolve, keys), keys=keys)

    def _after_flush(self, task: Callable[[], _Result]) -> _Result:
        """No step of another thread can come between the two."""
        with self._engine.turn():
            self.flush()
            return self._engine.run(task)

    def _close(self, *, save: bool) -> None:
        started = now_ms()
        try:
            self._engine.close(save=save)
        finally:
            if self._engine.closed and not self._engine.forked:
                self._reporting.add_flush(now_ms() - started)
                self._reporting.close()

    def _columns(self, with_state: bool) -> int:
        if with_state and not self._shape.state_columns:
            raise InputError(f"the optimizer {self._shape.optimizer} keeps no state")
        return self._shape.dim + bool(with_state) * self._shape.state_columns
