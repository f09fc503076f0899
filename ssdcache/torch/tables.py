"""A module's tables, laid end to end in one cache, as the simulator lays them."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.batches import Table
from ssdcache.cache import EmbeddingCache
from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.keys import TableKeys
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.rows.codec import decode
from ssdcache.rows.regions import Region, Regions
from ssdcache.runtime.lookup import Lookup
from ssdcache.runtime.step import steps
from ssdcache.runtime.ticket import Request
from ssdcache.torch.recording import Recording
from ssdcache.torch.tensors import piece_of

_Batch = TypeVar("_Batch")
Ids = Mapping[str, Array]  # by feature


class TableCache(EmbeddingCache):
    """Rows are as wide as the widest table's, and a narrower table uses their first columns.

    With `ranges`, one for each table, the store remembers the tables and refuses any others.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[Table],
        ranges: Sequence[tuple[float, float]],
        record: str | os.PathLike[str] | None,
        **options: Any,
    ) -> None:
        self.tables = {table.name: table for table in tables}
        self._uses = [(table, feature) for table in tables for feature in table.features]
        self._table_keys = TableKeys({table.name: table.height for table in tables})
        starts = accumulate((table.height for table in tables), initial=0)
        self._starts = dict(zip(self.tables, starts, strict=False))
        self._layout = tuple(
            Region(self._starts[table.name], *bounds, table.name, table.dim)
            for table, bounds in zip(tables, ranges, strict=False)
        )
        self._recording: Recording | None = None
        dim = max(table.dim for table in tables)
        super().__init__(path, dim=dim, dtype=tables[0].dtype, **options)
        # PyTorch's own modules need no closing, so a program that swaps them for ours has none.
        atexit.register(self.close)
        try:
            self._recording = None if record is None else Recording(record, tables)
        except BaseException:
            self.abandon()
            raise

    @property
    def folder(self) -> Path:
        return self._store.folder

    @property
    def read_only(self) -> bool:
        return self._store.read_only

    @property
    def trained(self) -> bool:
        return bool(self._store.updates[0])

    def revision(self) -> str:
        """Flush, and name the rows as they are now."""
        if self._engine.closed:
            return self._store.revision
        return self._after_flush(lambda: self._store.revision)

    def revision_of(self, folder: Path) -> str:
        with closing(self._new_store(folder, read_only=True)) as store:
            return store.revision

    def prefetched(
        self, batches: Iterable[_Batch], ids_of: Callable[[_Batch], Ids], lookahead: int
    ) -> Iterator[_Batch]:
        """Yield each batch once its step is entered."""
        waiting: deque[tuple[_Batch, Ids]] = deque()

        def request(batch: _Batch) -> Request:
            waiting.append((batch, ids_of(batch)))
            return self._request(self._keys(waiting[-1][1]))

        def visit(depth: int) -> Iterator[_Batch]:
            with closing(steps(self._engine, map(request, batches), depth)) as entered:
                for _ in entered:
                    self._record(waiting[0][1])
                    yield waiting.popleft()[0]

        return visit(whole_number("lookahead", lookahead, 0))

    def lookup_features(self, ids: Ids, offsets: Array | None, weights: Array | None) -> Lookup:
        """Bags and weights go table by table and, within a table, feature by feature."""
        keys, tables = self._keys(ids), [table for table, _ in self._uses]
        poolings = ["mean" if table.pooling == "mean" else "sum" for table in tables]
        bags = checked_bags(len(keys), offsets, weights, [table.dim for table in tables], poolings)
        with self._engine.turn():
            steps_before = self._engine.line.steps
            lookup = Lookup(self._source, keys, bags)
            if self._engine.line.steps > steps_before:
                self._record(ids)
            if self._recording:
                self._recording.saw_samples(bags.samples)
        return lookup

    def zero_unless_stored(self, key: int) -> None:
        keys = np.array([key])
        initial = self._initial(keys)
        if not self.read_only and initial.any() and np.array_equal(self.export_rows(keys), initial):
            self.import_rows(keys, np.zeros_like(initial))

    def import_tables(self, weights: Mapping[str, Any]) -> None:
        """In pieces, so that memory stays bounded. The rows' optimizer state starts again."""
        self._check_shapes(weights)
        for name, source in weights.items():
            for rows, keys in self._pieces(name):
                piece = piece_of(source, rows)
                padding = self._shape.dim - piece.shape[1]
                self.import_rows(keys, np.pad(piece, ((0, 0), (0, padding))) if padding else piece)

    def export_tables(self, outs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """One scan of the store is far faster than a read of each row."""
        if outs is None:
            height = sum(table.height for table in self.tables.values())
            size = sum(4 * table.height * table.dim for table in self.tables.values())
            check_fits_in_memory(height, size // height, "without a memory map as `out`, an export")
            outs = {name: torch.empty(t.height, t.dim) for name, t in self.tables.items()}
        self._check_shapes(outs)
        for name, out in outs.items():
            for rows, keys in self._pieces(name):
                _assign(out, rows, self._initial(keys)[:, : self.tables[name].dim])
        for keys, values in self.export_all():
            for name, out in outs.items():
                ids, table = keys - self._starts[name], self.tables[name]
                own = (ids >= 0) & (ids < table.height)
                _assign(out, ids[own], values[own, : table.dim])
        return outs

    def _keys(self, ids: Ids) -> Array:
        parts = [self._table_keys.keys(table.name, ids[feature]) for table, feature in self._uses]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _initial(self, keys: Array) -> Array:
        return decode(self._shape, self._store.initial(keys))

    def _pieces(self, name: str) -> Iterator[tuple[slice, Array]]:
        height, start = self.tables[name].height, self._starts[name]
        for rows in self._store.pieces(height):
            yield rows, np.arange(start + rows.start, start + min(rows.stop, height))

    def _check_shapes(self, arrays: Mapping[str, Any]) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError("give a dict with an array for each table that you mean")
        for name, array in arrays.items():
            if name not in self.tables:
                raise InputError(f"unknown table {name!r}; there are {', '.join(self.tables)}")
            wanted = self.tables[name].height, self.tables[name].dim
            found = tuple(getattr(array, "shape", ())), getattr(array, "dtype", type(array))
            if found[0] != wanted or "float" not in str(found[1]):
                raise InputError(
                    f"the table {name!r} needs floats of shape {wanted}, "
                    f"not {found[1]} of shape {found[0]}"
                )

    def _record(self, ids: Ids) -> None:
        if self._recording:
            self._recording.begin_step(ids, self._engine.stalled_ms)

    def _regions(self, init_range: object) -> Regions:
        return self._layout or super()._regions(init_range)

    def _close(self, *, save: bool) -> None:
        if self._engine.forked:
            return
        self.release_steps()  # so that reporters hear of them
        try:
            super()._close(save=save)
        finally:
            if self._engine.closed:
                atexit.unregister(self.close)
                if self._recording:
                    self._recording.close(self._engine.stalled_ms)


def _assign(out: Any, rows: slice | Array, values: Array) -> None:
    with torch.no_grad():
        out[rows] = torch.from_numpy(values).to(out) if torch.is_tensor(out) else values
