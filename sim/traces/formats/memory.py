"""Arrays that are in memory or mapped into it: a matrix, an array for each feature, or a frame."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sim.support.cores import spread
from sim.support.units import listing
from sim.traces.formats.nested import arrow_sheet
from sim.traces.formats.sheet import Batch, Sheet, batch_slices
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_CACHED_CELLS = 2**15


def memory_sheet(source: Any) -> Sheet:
    if isinstance(source, Sheet):
        return source
    if isinstance(source, Mapping):
        return features_sheet({str(name): _column(values) for name, values in source.items()})
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return table_sheet(pa.table(source))
    try:
        # The caller passed it as (samples, tables), so its columns are no guess.
        return replace(matrix_sheet(np.asarray(source)), headless=False)
    except ValueError as error:
        raise InputError(f"{error}") from error


def matrix_sheet(matrix: Array) -> Sheet:
    if matrix.dtype.names and matrix.ndim == 1:
        return features_sheet({name: matrix[name] for name in matrix.dtype.names})
    if matrix.ndim not in (1, 2):
        raise InputError(f"an array must have the shape (samples, tables), not {matrix.shape}")
    columns = [matrix] if matrix.ndim == 1 else matrix.T
    if len(columns) > 2**16:
        raise InputError(f"an array of shape {matrix.shape} has too many tables; transpose it")
    sheet = features_sheet({str(number): column for number, column in enumerate(columns)})
    sheet.all_ids = sheet.headless = True
    if matrix.ndim == 2 and not matrix.flags.f_contiguous and np.can_cast(matrix.dtype, np.int64):
        sheet.read = partial(_read_transposed, matrix)
    return sheet


def _read_transposed(matrix: Array, positions: list[int]) -> Generator[Batch, None, None]:
    """Reading a column at a time would fetch each sample from memory once for every table."""
    chosen = slice(None) if positions == list(range(matrix.shape[1])) else positions
    stride = max(_CACHED_CELLS // matrix.shape[1], 16)

    def transposed(samples: Array) -> Batch:
        columns = np.empty((len(positions), len(samples)), np.int64)

        def copy(start: int) -> None:
            for at in range(start, min(start + 16 * stride, len(samples)), stride):
                columns[:, at : at + stride] = samples[at : at + stride, chosen].T

        spread(copy, range(0, len(samples), 16 * stride), samples.size)
        return Batch(len(samples), list(columns))

    return (transposed(matrix[part]) for part in batch_slices(len(matrix), len(positions)))


def features_sheet(features: Mapping[str, Any]) -> Sheet:
    """Each feature has a sample to a row. Further dimensions, or lists, make it multi-hot."""
    if not features:
        raise InputError("it holds no arrays that can be read")
    columns = list(features.values())
    names = list(features)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        chosen = [columns[position] for position in positions]
        samples = len(chosen[0])
        if any(len(column) != samples for column in chosen):
            found = listing(f"{names[at]} has {len(columns[at]):,}" for at in positions)
            raise InputError(
                f"every feature needs the same number of samples, but {found}; "
                "choose the features with --columns"
            )
        cells = sum(getattr(column, "size", samples) for column in chosen)
        for part in batch_slices(samples, cells / max(samples, 1)):
            yield Batch(part.stop - part.start, [column[part] for column in chosen])

    return Sheet(names=names, read=read)


def _column(values: Any) -> Any:
    """Lists go through Arrow, which allows ragged ones and turns no integer into a float."""
    if isinstance(values, list | tuple):
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            return np.array(values, object)
    return np.atleast_1d(np.asarray(values))


def table_sheet(table: Any) -> Sheet:
    return arrow_sheet(table.schema, lambda _: table.to_batches())
