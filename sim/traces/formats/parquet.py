"""Parquet, with its columns decoded side by side."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sim.options import ReadOptions
from sim.support.cores import cores, one_ahead
from sim.traces.formats.archive import map_contents
from sim.traces.formats.files import arrow_file, is_compressed
from sim.traces.formats.nested import batch_of, leaf_names, leaves
from sim.traces.formats.sheet import BATCH_CELLS, Batch, Sheet
from ssdcache.errors import InputError

# Where `ssdcache generate` leaves its tables' heights and dims.
METADATA_KEY = b"ssdcache"
# Arrow keeps about 14 MiB for each thread that decodes, and its own pool has one for every core.
_MOST_THREADS = 6


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    # Something that several readers can use at once.
    source = pa.py_buffer(map_contents(path)) if is_compressed(path) else arrow_file(path)
    opened = partial(
        pq.ParquetFile, source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    file = opened()
    paths = leaves(file.schema_arrow)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        wanted = [paths[position] for position in positions]
        columns = list(dict.fromkeys(path[0] for path in wanted))
        samples = max(int(BATCH_CELLS / max(_cells_per_sample(file, positions), 8)), 1)
        count = min(len(columns), cores(), _MOST_THREADS)
        with ExitStack() as stack:
            shares = []
            for at in range(count):
                own = opened(metadata=file.metadata) if at else file
                batches = own.iter_batches(samples, columns=columns[at::count], use_threads=False)
                shares.append(stack.enter_context(closing(one_ahead(batches))))
            for batch in _side_by_side(shares):
                yield batch_of(batch, wanted)

    sheet = Sheet(names=leaf_names(paths), read=read)
    if written := (file.schema_arrow.metadata or {}).get(METADATA_KEY):
        try:
            declared = json.loads(written)
            sheet.heights, sheet.dims = dict(declared["heights"]), dict(declared["dims"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"its ssdcache metadata is damaged ({error!r})") from error
        sheet.all_ids = True
        sheet.notes.append("synthetic")
    return sheet


def _side_by_side(shares: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """Batches of different columns, joined. Some types end a batch early, with a row group."""
    held = [next(share, None) for share in shares]
    while all(batch is not None for batch in held):
        batches: list[Any] = held
        samples = min(map(len, batches))
        columns = [column[:samples] for batch in batches for column in batch.columns]
        yield pa.record_batch(columns, [name for batch in batches for name in batch.schema.names])
        held = [
            batch[samples:] if len(batch) > samples else next(share, None)
            for batch, share in zip(batches, shares, strict=True)
        ]
    if any(held):
        raise InputError("its columns differ in length")


def _cells_per_sample(file: Any, positions: list[int]) -> float:
    """In the first row group. Parquet's own columns are the leaves, in the same order."""
    if not file.num_row_groups:
        return 0
    group = file.metadata.row_group(0)
    return float(sum(group.column(at).num_values for at in positions) / max(group.num_rows, 1))
