"""A `.npy` array of (samples, tables), or one table if it has one dimension."""

from pathlib import Path

from sim.options import ReadOptions
from sim.support.mapping import map_file
from sim.traces.formats.archive import open_seekable, parse_npy
from sim.traces.formats.memory import matrix_sheet
from sim.traces.formats.sheet import Sheet


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    with open_seekable(path) as file:
        return matrix_sheet(parse_npy(map_file(file)))
