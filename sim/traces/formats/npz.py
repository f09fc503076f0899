"""`.npz`: an array for each feature, as in MLPerf's multi-hot files, or the jagged layout."""

from pathlib import Path

import numpy as np

from sim.options import ReadOptions
from sim.traces.formats.archive import PickledError, open_seekable, parse_npy, zip_members
from sim.traces.formats.files import natural_key
from sim.traces.formats.jagged import STRIDES, is_jagged, jagged_sheet
from sim.traces.formats.memory import features_sheet
from sim.traces.formats.sheet import Sheet
from ssdcache.errors import InputError


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    with open_seekable(path) as file:
        members = zip_members(file)
    if not members or not all(name.endswith(".npy") for name in members):
        raise InputError("it is a zip file, but not of .npy arrays; save a spreadsheet as CSV")
    arrays, pickled = {}, {}
    for member, raw in members.items():
        name = member.removesuffix(".npy")
        try:
            arrays[name] = parse_npy(raw)
        except PickledError as error:
            pickled[name] = error
    folded = {name.lower().lstrip("_"): np.atleast_1d(array) for name, array in arrays.items()}
    if is_jagged(folded) and not pickled.keys() & set(STRIDES):
        return jagged_sheet(folded, options)
    if pickled and (not options.columns or pickled.keys() & set(options.columns)):
        name, reason = pickled.popitem()
        raise InputError(f"array {name!r}: {reason}, or choose the other arrays with --columns")
    names = sorted(arrays, key=natural_key) if all(map(str.isdigit, arrays)) else arrays
    sheet = features_sheet({name: np.atleast_1d(arrays[name]) for name in names})
    sheet.not_ids = {name: "single values" for name in names if not arrays[name].ndim}
    return sheet
