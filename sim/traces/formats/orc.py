"""ORC, a stripe at a time."""

from pathlib import Path

import pyarrow as pa
from pyarrow import orc

from sim.options import ReadOptions
from sim.traces.formats.archive import map_contents
from sim.traces.formats.nested import arrow_sheet
from sim.traces.formats.sheet import Sheet


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    file = orc.ORCFile(pa.BufferReader(pa.py_buffer(map_contents(path))))
    return arrow_sheet(
        file.schema, lambda fields: (file.read_stripe(at, fields) for at in range(file.nstripes))
    )
