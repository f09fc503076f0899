"""A module's tables, laid end to end in one cache, as the simulator lays them."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ssdcache.arrays import Array
from ssdcache.batches import TableConfig
from ssdcache.cache import EmbeddingCache
from ssdcache.keys import TableKeys
from ssdcache.rows.bags import Bags, checked_bags
from ssdcache.rows.regions import Regions
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.runtime.lookup import Lookup
from ssdcache.runtime.step import steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.store.description import Description
from ssdcache.store.parts import Part
from ssdcache.torch.recording import Recording

_Batch = TypeVar("_Batch")
Ids = Mapping[str, Array]  # by feature
Reach = tuple[int, int]  # a loop's depth, and its view


class TableCache(EmbeddingCache):
    """Rows are as wide as the widest table's, and a narrower table uses their first columns.

    The store has one of `regions` for each table. With `follows`, it takes the optimizer of any
    checkpoint. `part` is the rank's share, if it serves several ranks.
    """

    def __init__(
        self,
        path: Path,
        tables: Sequence[TableConfig],
        regions: Regions,
        follows: bool,
        record: str | os.PathLike[str] | None = None,
        part: Part | None = None,
        **options: Any,
    ) -> None:
        self.tables = {table.name: table for table in tables}
        self.first_keys = first_keys(tables)
        self.served_lookups = 0  # by a prefetched step
        self.fetched_lookups = 0  # as steps of their own
        self.uses = [(table, feature) for table in tables for feature in table.features]
        self._table_keys = TableKeys({table.name: table.height for table in tables})
        self._layout, self._follows = regions, follows
        self.recording: Recording | None = None
        dim = max(table.dim for table in tables)
        super().__init__(path, dim=dim, dtype=tables[0].dtype, **options)
        self.engine.reporting.rank = part.rank if part else None
        if record is not None:
            engine = self.engine

            def optimizer() -> str | None:
                known = engine.store.updates[0] or not follows
                return engine.store.shape.optimizer if known else None

            try:
                self.recording = recording = Recording(record, tables, part, optimizer)
            except BaseException:
                self.abandon()
                raise
            engine.on_close.insert(0, lambda _: recording.close(engine.stalled_ms))

    @property
    def engine(self) -> KeyedEngine:
        return self._engine

    @property
    def folder(self) -> Path:
        return self.engine.store.folder

    @property
    def read_only(self) -> bool:
        return self.engine.store.read_only

    @property
    def trained(self) -> bool:
        return bool(self.engine.store.updates[0])

    def revision(self) -> str:
        """Flush, and name the rows as they are now."""
        with self.engine.lock():
            if not self.engine.closed:
                self.flush()
            return self.engine.store.revision

    def reach(self, lookahead: int | None, inert: bool) -> Reach:
        return self._reach(lookahead, inert)

    def prefetched(
        self, loader: Iterable[_Batch], ids_of: Callable[[_Batch], Ids], reach: Reach
    ) -> Generator[_Batch, None, None]:
        """Yield each batch once its step is entered."""
        waiting: deque[tuple[_Batch, Ids]] = deque()
        early: deque[tuple[_Batch, Ids, PinRequest]] = deque()

        def pick(batch: _Batch) -> tuple[_Batch, Ids, PinRequest]:
            ids = ids_of(batch)
            return batch, ids, self.engine.request(self.keys_of(ids))

        def foresee(batch: _Batch) -> PinRequest:
            early.append(pick(batch))
            return early[-1][2]

        def request(batch: _Batch) -> PinRequest:
            seen = early.popleft() if early else None
            _, ids, made = seen if seen and seen[0] is batch else pick(batch)
            waiting.append((batch, ids))
            return made

        # The loop may add to a list, or replace its batches.
        foreseen = map(foresee, loader) if type(loader) is list else None
        with closing(steps(self.engine, map(request, loader), *reach, foreseen)) as entered:
            for _ in entered:
                batch, ids = waiting.popleft()
                self.record(ids)
                yield batch

    def lookup_features(self, ids: Ids, offsets: Array | None, weights: Array | None) -> Lookup:
        keys, bags = self.keys_and_bags(ids, offsets, weights)
        with self.engine.lock():
            lookup = Lookup(self.engine, keys, bags)
            if lookup.was_prefetched:
                self.served_lookups += 1
            else:
                self.fetched_lookups += 1
                self.record(ids)
            self.saw_samples(bags.samples)
        return lookup

    def look_up(self, name: str, keys: Array, bags: Bags) -> Lookup:
        """In one table, and unrecorded."""
        return Lookup(self.engine, keys, bags)

    def keys_and_bags(
        self, ids: Ids, offsets: Array | None, weights: Array | None
    ) -> tuple[Array, Bags]:
        """Bags and weights go table by table and, within a table, feature by feature."""
        keys, tables = self.keys_of(ids), [table for table, _ in self.uses]
        poolings = ["mean" if table.pooling == "mean" else "sum" for table in tables]
        return keys, checked_bags(len(keys), offsets, weights, [t.dim for t in tables], poolings)

    def keys(self, name: str, ids: Array) -> Array:
        return self._table_keys.keys(name, ids)

    def pieces(self, name: str) -> Iterator[tuple[slice, Array]]:
        """A table's rows and their keys, in pieces of bounded memory."""
        height, start = self.tables[name].height, self.first_keys[name]
        for rows in self.engine.store.pieces(height):
            yield rows, np.arange(start + rows.start, start + min(rows.stop, height))

    def keys_of(self, ids: Ids) -> Array:
        parts = [self.keys(table.name, ids[feature]) for table, feature in self.uses]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def record(self, ids: Ids) -> None:
        if self.recording:
            self.recording.begin_step(ids, self.engine.stalled_ms)

    def saw_samples(self, samples: int) -> None:
        if self.recording:
            self.recording.saw_samples(samples)

    def _regions(self, init_range: object) -> Regions:
        return self._layout

    def _restorable(self, found: Description) -> Description:
        """Each module is seeded and initialised anew, so a checkpoint brings its initial rows."""
        own = super()._restorable(found)
        return replace(
            own,
            seed=found.seed,
            regions=found.regions if same_tables(found.regions, self._layout) else own.regions,
            optimizer=found.optimizer if self._follows else own.optimizer,
        )


def same_tables(first: Regions, second: Regions) -> bool:
    return [region.place for region in first] == [region.place for region in second]


def first_keys(tables: Sequence[TableConfig]) -> dict[str, int]:
    starts = accumulate((table.height for table in tables), initial=0)
    return {table.name: start for table, start in zip(tables, starts, strict=False)}
