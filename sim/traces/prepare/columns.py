"""From a reader's column, however it is nested or encoded, to flat values and their samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sim.traces.formats.nested import as_numpy
from sim.traces.formats.sheet import Jagged, Runs
from ssdcache.arrays import Array
from ssdcache.recorder import as_arrow


class Text(NamedTuple):
    """Cell i is `data[offsets[i]:offsets[i + 1]]`, in UTF-8."""

    data: Array
    offsets: Array

    def cell(self, index: int) -> str:
        raw = self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()
        return raw.decode(errors="replace")

    def filled_cells(self, first: int = 0) -> Iterator[str]:
        return (self.cell(first + int(at)) for at in np.flatnonzero(np.diff(self.offsets[first:])))

    def to_arrow(self, kind: Any) -> Any:
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(kind, len(self.offsets) - 1, buffers)

    def replaced(self, pattern: bytes, by: bytes) -> "Text":
        return _as_text(pc.replace_substring_regex(self.to_arrow(pa.large_binary()), pattern, by))


class Flat(NamedTuple):
    values: Array | Text  # without nulls
    sample_of: Array | None  # the sample of each value; None if every sample has exactly one
    nested: bool = False


def flatten(column: Any) -> Flat:
    if isinstance(column, Jagged):
        lengths = np.diff(column.offsets)
        return Flat(column.values, np.repeat(np.arange(len(lengths)), lengths), True)
    if isinstance(column, Runs):
        return Flat(*column, True)
    if not isinstance(column, np.ndarray):
        return _flatten_arrow(column)
    values = column.reshape(-1)
    width = len(values) // max(len(column), 1)
    sample_of = None if width == 1 else np.repeat(np.arange(len(column)), width)
    if values.dtype.kind in "USO":
        cells = [
            each if isinstance(each, bytes) else str(each).encode() for each in values.tolist()
        ]
        offsets = np.cumsum([0, *map(len, cells)], dtype=np.int64)
        return Flat(Text(np.frombuffer(b"".join(cells), np.uint8), offsets), sample_of, width > 1)
    return Flat(values, sample_of, width > 1)


def digits_of(numbers: Array) -> Text:
    return _as_text(as_arrow(numbers.astype(np.uint64)).cast(pa.large_string()))


def take(column: Any, samples: Array) -> Any:
    return column[samples] if isinstance(column, np.ndarray) else column.take(as_arrow(samples))


def _flatten_arrow(column: Any) -> Flat:
    sample_of: Array | None = None
    nested = False
    while True:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            present = np.flatnonzero(as_numpy(column.is_valid().cast(pa.uint8())))
            sample_of = present if sample_of is None else sample_of[present]
            column = column.drop_null()
        if not hasattr(column, "value_lengths"):
            return Flat(_leaf_values(column), sample_of, nested)
        parents = np.arange(len(column)) if sample_of is None else sample_of
        sample_of = np.repeat(parents, as_numpy(pc.list_value_length(column)))
        column, nested = column.flatten(), True


def _leaf_values(column: Any) -> Array | Text:
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return as_numpy(column)
    if pa.types.is_boolean(kind):
        return as_numpy(column.cast(pa.uint8())).view(bool)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        stamps = column if pa.types.is_timestamp(kind) else column.cast(pa.timestamp("s"))
        return as_numpy(stamps.view(pa.int64())).view(f"datetime64[{stamps.type.unit}]")
    if pa.types.is_decimal(kind) or pa.types.is_temporal(kind) or pa.types.is_null(kind):
        column = column.cast(pa.large_string())
    return _as_text(getattr(column, "storage", column))


def _as_text(column: Any) -> Text:
    width = "i4"
    if not pa.types.is_string(column.type):
        column, width = column.cast(pa.large_binary()), "i8"
    _, offsets, data = column.buffers()
    bytes_view = np.frombuffer(data or b"", np.uint8)
    bytes_view.flags.writeable = False  # one array type, so one compilation
    bounds = np.frombuffer(offsets or bytes(8), width, column.offset + len(column) + 1)
    return Text(bytes_view, bounds[column.offset :].astype(np.int64))
