"""The cache that a trainer embeds."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ssdcache import exits
from ssdcache.arrays import Array, as_floats, as_integers
from ssdcache.checks import switch, whole_number
from ssdcache.errors import InputError
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies import POLICIES, PolicySpec, find_policy
from ssdcache.planner.prefetchers import Prefetch, Prefetcher, parse_prefetch
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.rows.codec import decode_scaled
from ssdcache.rows.regions import Region, Regions, checked_range
from ssdcache.rows.shape import RowShape
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.runtime.lookup import Lookup, update_together
from ssdcache.runtime.step import Step, steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.stats.delivery import Reporter, Reporting
from ssdcache.store.description import Description, read_description
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Store

_Result = TypeVar("_Result")
# Rows are numbered in 32 bits, and ghosts, the pad and the directory's slack need numbers too.
MAX_CACHE_ROWS = 2**30
DEFAULT_SCHEME = ("lrfu", "window:16")


class EmbeddingCache:
    """Rows of `dim` weights, stored in RocksDB under `path`, with `cache_rows` of them in memory.

    `l2_rows` adds a second tier behind them, an LRU like FBGEMM's. `policy` and `prefetch` are
    spelled as for `simulate`. With neither, they are `DEFAULT_SCHEME`.

    A new or empty folder becomes a store. That needs a `dim`, and may have a `dtype` ("fp32",
    "fp16" or "bf16"), an `optimizer` ("sgd", "rowwise_adagrad", "adagrad", "adam" or
    "partial_rowwise_adam") and a `seed`. An existing store supplies those that are left out.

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
        dim: int | None = None,
        cache_rows: int,
        l2_rows: int = 0,
        policy: str | os.PathLike[str] | None = None,
        prefetch: str | os.PathLike[str] | Prefetcher | None = None,
        dtype: str | None = None,
        optimizer: str | None = None,
        seed: int | None = None,
        init_range: tuple[float, float] | None = None,
        read_only: bool = False,
        store: StoreSettings | None = None,
        reporters: Sequence[Reporter] = (),
        report_every: int = 100,
        store_metrics: bool = True,
    ) -> None:
        folder = Path(path).absolute()
        read_only = switch("read_only", read_only)
        shape, seed = _shape_and_seed(folder, dim, dtype, optimizer, seed, read_only)
        self._by_default = policy is None and prefetch is None
        spec, prefetcher = _scheme(*(DEFAULT_SCHEME if self._by_default else (policy, prefetch)))
        capacity = spec.capacity(whole_number("cache_rows", cache_rows, 1, MAX_CACHE_ROWS))
        l2_rows = whole_number("l2_rows", l2_rows, 0, MAX_CACHE_ROWS)
        exits.close_dropped(folder)
        check_fits_in_memory(capacity + l2_rows, shape.row_bytes)
        reporting = Reporting(reporters, report_every, shape.row_bytes, capacity)
        planner = Planner(spec, capacity, prefetch=prefetcher, l2_rows=l2_rows)
        self._asked_regions = regions = self._regions(init_range)
        settings = store or StoreSettings()
        opened = Store(
            folder, shape, seed, settings, store_metrics, regions=regions, read_only=read_only
        )
        try:
            self._engine = KeyedEngine(self, planner, opened, reporting)
        except BaseException:
            opened.close()
            raise
        reporting.start()

    @property
    def dim(self) -> int:
        return self._store.shape.dim

    @property
    def dtype(self) -> str:
        return self._store.shape.dtype

    @property
    def optimizer(self) -> str:
        return self._store.shape.optimizer

    @property
    def seed(self) -> int:
        return self._store.seed

    @property
    def cache_rows(self) -> int:
        """L1's capacity: what was asked for, rounded to the policy's whole sets."""
        return self._engine.planner.capacity

    def prefetch(self, keys: ArrayLike) -> Step:
        """Start fetching the rows of the next step, and return at once. `keys` is copied."""
        return Step(self._engine, self._engine.request(as_integers("keys", keys)))

    def steps(self, batches: Iterable[ArrayLike], lookahead: int | None = None) -> Iterator[Step]:
        """Yield an entered step for each batch of keys. It reads as far ahead as `prefetch` needs.

        `lookahead` replaces its depth. Loops may be nested or left early. The steps of an outer one
        are then fetched again.
        """

        def requests() -> Iterator[PinRequest]:
            return (self._engine.request(as_integers("keys", keys)) for keys in batches)

        in_memory = type(batches) in (list, tuple, np.ndarray)
        depth, view = self._reach(lookahead, in_memory)
        return steps(self._engine, requests(), depth, view, requests() if in_memory else None)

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
        bags = checked_bags(len(wanted), offsets, weights, [self._store.shape.dim], [pooling])
        return Lookup(self._engine, wanted, bags)

    def update(self, gradients: Mapping[Lookup, ArrayLike], lr: float) -> None:
        """Take one optimizer step for several lookups: a row's gradients add up across them."""
        update_together(self._engine, gradients, lr)

    def release_steps(self) -> None:
        """Unpin the steps in flight. Their updates stand, and one that is used is fetched again."""
        with self._engine.lock():
            self._engine.queue.clear()

    def flush(self) -> None:
        """Make every update so far durable, those of a step still in its block included.

        After a `WriteError`, this reopens the store and writes what failed.
        """
        self._engine.flush()

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Flush, and make `folder` a store with exactly the updates so far. It must not exist.

        After a crash the store itself mixes steps, so this is what training resumes from.
        """
        self._store.require_writable()
        if os.path.lexists(folder):
            raise InputError(f"{folder} exists; a checkpoint needs a new folder")
        self._engine.checkpoint(Path(folder).absolute())

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace all rows and their state by those of a checkpoint, which is left unchanged.

        The checkpoint is read through first. If this raises an error, the cache is as it was.
        """
        self._engine.restore(Path(folder).absolute(), self._restorable)

    def import_rows(self, keys: ArrayLike, rows: ArrayLike, *, with_state: bool = False) -> None:
        """Store `rows`, of shape (keys, dim), durably and in bulk, replacing what was there.

        `with_state` adds the optimizer's state as the last columns; otherwise it starts at zero.
        Either all the rows are stored, or none.
        """
        wanted = as_integers("keys", keys)
        values = as_floats("rows", rows, (len(wanted), self._columns(with_state)))
        distinct, order = np.unique(wanted, return_index=True)
        if len(distinct) < len(wanted):
            raise InputError("keys to import must be distinct")
        pieces = self._store.pieces(len(distinct))
        self._engine.load((distinct[part], values[order[part]]) for part in pieces)

    def export_rows(self, keys: ArrayLike, *, with_state: bool = False) -> Array:
        """The present rows of `keys`, shaped as for `import_rows`. It flushes, and caches none."""
        self._columns(with_state)
        distinct, inverse = np.unique(as_integers("keys", keys), return_inverse=True)
        with self._engine.lock():
            store = self._store
            stored = self._after_flush(partial(self._engine.mover.fetch, distinct))
            return decode_scaled(store.shape, store.regions, distinct, stored, with_state)[inverse]

    def export_all(self, *, with_state: bool = False) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) in pieces, for every row that was ever imported or updated.

        It flushes first, and shows the rows as they were then, whatever steps follow.
        """
        self._columns(with_state)
        with self._engine.lock():
            scan = self._after_flush(self._store.scan)
            shape, regions = self._store.shape, self._store.regions
        try:
            while piece := self._engine.run(lambda: next(scan, None)):
                yield piece[0], decode_scaled(shape, regions, *piece, with_state)
        finally:
            self._engine.run_later(scan.close)

    def close(self) -> None:
        """Flush and release the store. The end of the program does it too.

        If the flush raises `WriteError` the cache stays open: make room, and close it again.
        """
        self._engine.close(save=True)

    def abandon(self) -> None:
        """Release the store without a flush, and so give up the updates since the last one."""
        self._engine.close(save=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _store(self) -> Store:
        return self._engine.store

    def _reach(self, lookahead: int | None, inert: bool) -> tuple[int, int]:
        """A loop's depth, and its view. Reading an `inert` source early cannot change a program.

        Any other may depend on the steps so far, or lose what was read if the loop is left. So it
        is read for a view only if that was asked for.
        """
        own = self._engine.planner.prefetch
        depth = own.depth if lookahead is None else whole_number("lookahead", lookahead, 0)
        return depth, 0 if self._by_default and not (inert and lookahead is None) else own.view

    def _regions(self, init_range: object) -> Regions:
        return () if init_range is None else (Region(0, *checked_range("init_range", init_range)),)

    def _restorable(self, found: Description) -> Description:
        """What the checkpoint that was `found` must be."""
        own = asdict(self._store.shape)
        return replace(found, **own, seed=self.seed, regions=self._asked_regions)

    def _after_flush(self, task: Callable[[], _Result]) -> _Result:
        """No step of another thread can come between the two."""
        with self._engine.lock():
            self.flush()
            return self._engine.run(task)

    def _columns(self, with_state: bool) -> int:
        state_columns = self._store.shape.state_columns
        if switch("with_state", with_state) and not state_columns:
            raise InputError(f"the optimizer {self.optimizer} keeps no state")
        return self.dim + state_columns if with_state else self.dim


def _scheme(policy: object, prefetch: Any) -> tuple[PolicySpec, Prefetch]:
    prefetcher = parse_prefetch("lookahead:1" if prefetch is None else prefetch)
    asked = None if policy is None else find_policy(policy, POLICIES).text
    spec = find_policy(prefetcher.policy_for(asked))
    if asked not in (None, spec.text):
        warnings.warn(
            f"{prefetcher.name} evicts nothing, so it has no use for {asked}", stacklevel=3
        )
    if spec.knows_future():
        own = ", or give it profile=N to count its first N steps" if spec.ranks_by_profile else ""
        raise InputError(f"{spec.text} needs a whole trace; use it in simulate or replay{own}")
    if problem := prefetcher.refusal(spec):
        raise InputError(problem)
    return spec, prefetcher


def _shape_and_seed(
    folder: Path,
    dim: int | None,
    dtype: str | None,
    optimizer: str | None,
    seed: int | None,
    must_exist: bool,
) -> tuple[RowShape, int]:
    """What is not given is the store's own or, for a new one, the default."""
    found = read_description(folder, required=must_exist)
    if not found and dim is None:
        raise InputError(f"{folder} is not a store yet, and a new one needs a dim")
    given = {"dim": dim, "dtype": dtype, "optimizer": optimizer, "seed": seed}
    values: dict[str, Any] = {"seed": found.seed, **asdict(found.shape)} if found else {"seed": 0}
    values |= {name: value for name, value in given.items() if value is not None}
    seed = whole_number("seed", values.pop("seed"), 0)
    return RowShape(**values), seed
