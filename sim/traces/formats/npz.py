"""`.npz`: an array for each feature, as in MLPerf's multi-hot files, or the jagged layout."""

from pathlib import Path

import numpy as np

from sim.options import ReadOptions
from sim.traces.formats.archive import open_seekable, parse_npy, zip_members
from sim.traces.formats.files import natural_key
from sim.traces.formats.jagged import is_jagged, jagged_sheet
from sim.traces.formats.memory import features_sheet
from sim.traces.formats.sheet import Sheet
from ssdcache.errors import InputError


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    with open_seekable(path) as file:
        members = zip_members(file)
    if not members or not all(name.endswith(".npy") for name in members):
        raise InputError("it is a zip file, but not of .npy arrays; save a spreadsheet as CSV")
    arrays = {
        name.removesuffix(".npy"): np.atleast_1d(parse_npy(raw)) for name, raw in members.items()
    }
    folded = {name.lower(): array for name, array in arrays.items()}
    if is_jagged(folded):
        return jagged_sheet(folded, options)
    if all(name.isdigit() for name in arrays):
        arrays = {name: arrays[name] for name in sorted(arrays, key=natural_key)}
    return features_sheet(arrays)
