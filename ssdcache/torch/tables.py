"""A module's tables, laid end to end in one cache, as the simulator lays them."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ssdcache import exits
from ssdcache.arrays import Array
from ssdcache.batches import TableConfig
from ssdcache.cache import EmbeddingCache
from ssdcache.keys import TableKeys
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.codec import decode
from ssdcache.rows.regions import Region, Regions
from ssdcache.runtime.lookup import Lookup
from ssdcache.runtime.step import steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.store.description import read_description
from ssdcache.torch.recording import Recording

_Batch = TypeVar("_Batch")
Ids = Mapping[str, Array]  # by feature


class TableCache(EmbeddingCache):
    """Rows are as wide as the widest table's, and a narrower table uses their first columns.

    With `ranges`, one for each table, the store remembers the tables and refuses any others.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[TableConfig],
        ranges: Sequence[tuple[float, float]],
        record: str | os.PathLike[str] | None,
        **options: Any,
    ) -> None:
        self.tables = {table.name: table for table in tables}
        starts = accumulate((table.height for table in tables), initial=0)
        self.first_keys = dict(zip(self.tables, starts, strict=False))
        self.served_lookups = 0  # by a prefetched step
        self.fetched_lookups = 0  # as steps of their own
        self._uses = [(table, feature) for table in tables for feature in table.features]
        self._table_keys = TableKeys({table.name: table.height for table in tables})
        self._layout = tuple(
            Region(self.first_keys[table.name], *bounds, table.name, table.dim)
            for table, bounds in zip(tables, ranges, strict=False)
        )
        self._recording: Recording | None = None
        super().__init__(
            path, dim=max(table.dim for table in tables), dtype=tables[0].dtype, **options
        )
        if record is not None:
            engine = self._engine
            try:
                self._recording = recording = Recording(record, tables)
            except BaseException:
                self.abandon()
                raise
            engine.on_close.insert(0, lambda _: recording.close(engine.stalled_ms))

    @property
    def folder(self) -> Path:
        return self._engine.store.folder

    @property
    def read_only(self) -> bool:
        return self._engine.store.read_only

    @property
    def closed(self) -> bool:
        return self._engine.closed

    @property
    def trained(self) -> bool:
        return bool(self._engine.store.updates[0])

    def revision(self) -> str:
        """Flush, and name the rows as they are now."""
        with self._engine.lock():
            if not self.closed:
                self.flush()
            return self._engine.store.revision

    def revision_of(self, folder: Path) -> str | None:
        found = read_description(folder, required=True)
        return found.revision if found else None

    def close_after(self, owner: object) -> None:
        exits.close_after(self._engine, owner)

    def prefetched(
        self, loader: Iterable[_Batch], ids_of: Callable[[_Batch], Ids], lookahead: int
    ) -> Generator[_Batch, None, None]:
        """Yield each batch once its step is entered."""
        waiting: deque[tuple[_Batch, Ids]] = deque()

        def request(batch: _Batch) -> PinRequest:
            ids = ids_of(batch)
            waiting.append((batch, ids))
            return self._engine.request(self._keys(ids))

        with closing(steps(self._engine, map(request, loader), lookahead)) as entered:
            for _ in entered:
                batch, ids = waiting.popleft()
                self._record(ids)
                yield batch

    def lookup_features(self, ids: Ids, offsets: Array | None, weights: Array | None) -> Lookup:
        """Bags and weights go table by table and, within a table, feature by feature."""
        keys, tables = self._keys(ids), [table for table, _ in self._uses]
        poolings = ["mean" if table.pooling == "mean" else "sum" for table in tables]
        bags = checked_bags(len(keys), offsets, weights, [table.dim for table in tables], poolings)
        with self._engine.lock():
            lookup = Lookup(self._engine, keys, bags)
            if lookup.was_prefetched:
                self.served_lookups += 1
            else:
                self.fetched_lookups += 1
                self._record(ids)
            if self._recording:
                self._recording.saw_samples(bags.samples)
        return lookup

    def import_pieces(self, pieces: Iterable[tuple[Array, Array]]) -> None:
        self.release_steps()
        self._engine.load(pieces)

    def initial_rows(self, keys: Array) -> Array:
        """The weights of keys that were never stored."""
        return decode(self._engine.store.shape, self._engine.store.initial(keys))

    def pieces(self, name: str) -> Iterator[tuple[slice, Array]]:
        """A table's rows and their keys, in pieces of bounded memory."""
        height, start = self.tables[name].height, self.first_keys[name]
        for rows in self._engine.store.pieces(height):
            yield rows, np.arange(start + rows.start, start + min(rows.stop, height))

    def _keys(self, ids: Ids) -> Array:
        parts = [self._table_keys.keys(table.name, ids[feature]) for table, feature in self._uses]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _record(self, ids: Ids) -> None:
        if self._recording:
            self._recording.begin_step(ids, self._engine.stalled_ms)

    def _regions(self, init_range: object) -> Regions:
        return self._layout or super()._regions(init_range)
