"""Parquet, a row group at a time."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from sim.options import ReadOptions
from sim.traces.formats.archive import open_seekable
from sim.traces.formats.files import is_compressed
from sim.traces.formats.nested import batch_of, leaf_names, leaves
from sim.traces.formats.sheet import BATCH_CELLS, Batch, Sheet
from ssdcache.errors import InputError

# Where `ssdcache generate` leaves its tables' heights and dims.
METADATA_KEY = b"ssdcache"


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    source = open_seekable(path) if is_compressed(path) else path
    file = pq.ParquetFile(
        source, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    paths = leaves(file.schema_arrow)

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        wanted = [paths[position] for position in positions]
        columns = list(dict.fromkeys(path[0] for path in wanted))
        samples = max(int(BATCH_CELLS / max(_cells_per_sample(file, positions), 8)), 1)
        for batch in file.iter_batches(samples, columns=columns):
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


def _cells_per_sample(file: Any, positions: list[int]) -> float:
    """In the first row group. Parquet's own columns are the leaves, in the same order."""
    if not file.num_row_groups:
        return 0
    group = file.metadata.row_group(0)
    return float(sum(group.column(at).num_values for at in positions) / max(group.num_rows, 1))
