"""A `.npy` array of (samples, tables), or one table if it has one dimension."""

from pathlib import Path

from sim.options import ReadOptions
from sim.traces.formats.archive import map_contents, parse_npy
from sim.traces.formats.memory import matrix_sheet
from sim.traces.formats.sheet import Sheet


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    return matrix_sheet(parse_npy(map_contents(path)))
