"""Arrow's own files and streams, as Hugging Face's datasets are saved, and Feather."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import feather

from sim.options import ReadOptions
from sim.traces.formats.archive import map_contents
from sim.traces.formats.memory import table_sheet
from sim.traces.formats.nested import arrow_sheet
from sim.traces.formats.sheet import Sheet


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    whole = pa.py_buffer(map_contents(path))
    magic = whole[:4].to_pybytes()
    if magic == b"FEA1":  # the first Feather, which has no batches and no compression
        return table_sheet(feather.read_table(pa.BufferReader(whole)))
    is_stream = magic != b"ARRO"
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    schema = open_reader(whole).schema

    def batches_of(fields: list[str]) -> Iterator[Any]:
        wanted = pa.ipc.IpcReadOptions(included_fields=list(map(schema.get_field_index, fields)))
        reader = open_reader(whole, options=wanted)
        return (
            iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        )

    return arrow_sheet(schema, batches_of)
