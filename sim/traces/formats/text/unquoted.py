"""Splits text that has no quotes, as Criteo's has none, several times as fast as DuckDB does."""

from collections.abc import Generator
from pathlib import Path

import numpy as np
import pyarrow as pa

from sim.traces.formats.sheet import Batch
from sim.traces.formats.text.lines import whole_lines
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import trailing_zeros
from ssdcache.jit.text import BLOCK_BYTES, copy_block, places_of

_NEWLINE, _SPACE = b"\n "
# Each piece makes a pass over every table, so larger ones find more of a table still cached.
_PIECE_CHARACTERS = 2**23


def read_unquoted(
    path: Path, encoding: str | None, delimiter: str, fields: range, positions: list[int]
) -> Generator[Batch, None, None]:
    """`delimiter` is one byte. A row has a count of `fields`, and any that it lacks are empty."""
    rows = 0
    for text in whole_lines(path, encoding, _PIECE_CHARACTERS):
        # With room after the lines, so that a block can be read from anywhere within them.
        piece = b"".join([*map(str.encode, text), b"\n", bytes(2 * BLOCK_BYTES)])
        if b'"' in piece:
            raise InputError(f"there is a quote after data row {rows:,}; give --format csv")
        data = np.frombuffer(piece, np.uint8)
        most_rows = min(int(np.count_nonzero(data == _NEWLINE)), len(data) // fields[0])
        starts = np.empty((most_rows + 2, fields[-1] + 2), np.uint32)
        samples, found = _find_fields(data, ord(delimiter), fields[0], starts)
        rows += samples
        if found:
            raise InputError(
                f"data row {rows + 1:,} has {found} fields, and not {fields[0]} to {fields[-1]}; "
                "look for a file cut short"
            )
        cells, offsets = np.empty_like(data), np.empty((len(positions), samples + 1), np.int32)
        _gather(data, starts, np.array(positions), cells, offsets)
        buffers = ([None, pa.py_buffer(own), pa.py_buffer(cells)] for own in offsets)
        yield Batch(
            samples, [pa.Array.from_buffers(pa.string(), samples, each) for each in buffers]
        )


@kernel
def _find_fields(data: Array, delimiter: int, fewest: int, starts: Array) -> tuple[int, int]:
    """Returns the rows, and the count of fields in the row that stopped it, or 0.

    Field f of a row lies from its `starts[f]` to just before `starts[f + 1]`.
    """
    samples, fields, most = 0, 0, starts.shape[1] - 2
    starts[0, 0] = 0
    for block in range(0, len(data) - 2 * BLOCK_BYTES + 1, BLOCK_BYTES):
        ends = places_of(data, block, delimiter, _NEWLINE)
        while ends:
            stop, ends, fields = block + trailing_zeros(ends), ends & (ends - 1), fields + 1
            starts[np.uint64(samples), np.uint64(min(fields, most + 1))] = stop + 1
            if data[np.uint64(stop)] == _NEWLINE:
                at = np.int64(starts[samples, 0])
                while at < stop and (data[at] <= _SPACE or data[at] == delimiter):
                    at += 1
                if at < stop and not fewest <= fields <= most:
                    return samples, fields
                for lacking in range(fields, most):
                    starts[samples, lacking + 1] = starts[samples, lacking] + 1
                samples, fields = samples + (at < stop), 0
                starts[samples, 0] = stop + 1
    return samples, 0


@kernel
def _gather(data: Array, starts: Array, chosen: Array, cells: Array, offsets: Array) -> None:
    written = np.int64(0)
    for column in range(len(chosen)):
        field, own = np.uint64(chosen[column]), offsets[column]
        own[0] = written
        for sample in range(len(own) - 1):
            start = np.int64(starts[sample, field])
            length = np.int64(starts[sample, field + np.uint64(1)]) - 1 - start
            for done in range(0, length, BLOCK_BYTES):
                copy_block(data, start + done, cells, written + done)
            written += length
            own[sample + 1] = written
