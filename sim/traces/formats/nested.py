"""Arrow batches as sheets. Nested fields become columns with dotted names, such as `events.aid`."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sim.traces.formats.sheet import Batch, Sheet, batch_slices
from ssdcache.arrays import Array
from ssdcache.errors import InputError

MAX_DEPTH = 32
FieldPath = tuple[str, ...]


def arrow_sheet(schema: Any, batches_of: Callable[[list[str]], Iterable[Any]]) -> Sheet:
    """`batches_of` streams record batches, of any size, that have at least those fields."""
    paths = leaves(schema)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        wanted = [paths[position] for position in positions]
        fields = list(dict.fromkeys(path[0] for path in wanted))
        for whole in batches_of(fields):
            batch = whole.select(fields)
            # Kernels trust the offsets of lists and strings, which a damaged file may not keep.
            batch.validate(full=True)
            for part in batch_slices(len(batch), batch.nbytes / 8 / max(len(batch), 1)):
                yield batch_of(batch[part], wanted)

    return Sheet(names=leaf_names(paths), read=read)


def leaves(schema: Any) -> list[FieldPath]:
    return [path for field in schema for path in _leaves(field.type, (field.name,), 0)]


def leaf_names(paths: list[FieldPath]) -> list[str]:
    return [".".join(path) for path in paths]


def batch_of(record_batch: Any, paths: list[FieldPath]) -> Batch:
    columns = [_project(record_batch.column(path[0]), path[1:]) for path in paths]
    return Batch(record_batch.num_rows, columns)


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _leaves(kind: Any, path: FieldPath, depth: int) -> Iterator[FieldPath]:
    if depth > MAX_DEPTH:
        raise InputError(f"{path[0]!r} is nested more than {MAX_DEPTH} levels deep")
    if _is_list(kind):
        yield from _leaves(kind.value_type, path, depth + 1)
    elif pa.types.is_map(kind):
        yield from _leaves(pa.struct([kind.key_field, kind.item_field]), path, depth + 1)
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(field.type, (*path, field.name), depth + 1)
    else:
        yield path


def _project(column: Any, path: FieldPath) -> Any:
    """The leaf at `path`, inside all the lists that lie above it."""
    if not path:
        return column
    kind = column.type
    if pa.types.is_struct(kind):
        return _project(column.flatten()[kind.get_field_index(path[0])], path[1:])
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    column = column.cast(pa.large_list(column.type.value_field))
    return pa.LargeListArray.from_arrays(column.offsets, _project(column.values, path))


def as_numpy(numbers: Any) -> Array:
    # Arrow's own conversions import pandas, which takes longer than reading most traces.
    return np.from_dlpack(numbers)


def strings_of(text: str) -> Any:
    """An array of that one string. It is built from buffers, for the same reason."""
    data = text.encode(errors="replace")
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), 1, buffers)
