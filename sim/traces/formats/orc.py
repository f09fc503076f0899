"""ORC, a stripe at a time."""

from pathlib import Path

import pyarrow as pa
from pyarrow import orc

from sim.options import ReadOptions
from sim.support.mapping import map_file
from sim.traces.formats.archive import open_seekable
from sim.traces.formats.nested import arrow_sheet
from sim.traces.formats.sheet import Sheet


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    with open_seekable(path) as source:
        file = orc.ORCFile(pa.BufferReader(pa.py_buffer(map_file(source))))
    return arrow_sheet(
        file.schema, lambda fields: (file.read_stripe(at, fields) for at in range(file.nstripes))
    )
