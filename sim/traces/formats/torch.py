"""The jagged layout as `torch.save` wrote it: a tuple or dict, or indices and offsets apart."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import ReadOptions
from sim.traces.formats.jagged import STRIDES, is_jagged, jagged_sheet
from sim.traces.formats.memory import features_sheet, matrix_sheet
from sim.traces.formats.sheet import Input, Sheet
from sim.traces.formats.torch_file import load_torch_file
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_PARTS = ("indices", "offsets", "lengths")
_MOST_STRIDES = 2**22


def open_sheets(paths: list[Path], options: ReadOptions) -> list[Input]:
    """Files whose names differ only in saying `indices`, `offsets` or `lengths` go together."""
    groups: dict[Path, dict[str, Path]] = {}
    for path in paths:
        part = next((part for part in _PARTS if part in path.name.lower()), "")
        common = path.with_name(path.name.lower().replace(part, "*")) if part else path
        groups.setdefault(common, {})[part] = path
    return [
        Input("torch", " and ".join(map(str, group.values())), partial(_open, group, options), path)
        for path, group in groups.items()
    ]


def _open(files: dict[str, Path], options: ReadOptions) -> Sheet:
    loaded = {part: load_torch_file(path) for part, path in files.items()}
    content: Any = loaded if len(loaded) > 1 else next(iter(loaded.values()))
    if isinstance(content, np.ndarray):
        if "" in loaded and content.ndim == 2:
            return matrix_sheet(content)
        raise InputError(
            "it holds one tensor; name both files, with `indices` and `offsets` in their names"
        )
    if isinstance(content, tuple | list):
        # FBGEMM's benchmarks put per-sample weights third, where dlrm_datasets has lengths.
        has_lengths = len(content) > 2 and np.ndim(content[2]) == 2
        content = dict(zip(_PARTS[: 2 + has_lengths], content, strict=False))
    arrays = _arrays(content)
    # A KeyedJaggedTensor's own attributes begin with an underscore.
    if is_jagged(fields := {name.lstrip("_"): array for name, array in arrays.items()}):
        return jagged_sheet(fields, options)
    if arrays and not arrays.keys() & set(_PARTS):
        return features_sheet(arrays)
    raise InputError("it must hold indices with offsets or lengths, or a tensor for each feature")


def _arrays(content: Any) -> dict[str, Array]:
    """The tensors of a dict, and what a KeyedJaggedTensor has beside them."""
    arrays = {}
    for name, value in content.items() if isinstance(content, dict) else ():
        if isinstance(name, str) and (
            isinstance(value, np.ndarray) or _describes_batch(name.lstrip("_"), value)
        ):
            try:
                arrays[name] = np.atleast_1d(value)
            except ValueError as error:
                raise InputError(f"the lists in {name} differ in length") from error
    return arrays


def _describes_batch(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return name == "stride" and isinstance(value, int) and 0 < value < 2**63
    if name == "keys":
        return all(isinstance(key, str) for key in value)
    rows = [row if isinstance(row, list | tuple) else [row] for row in value if name in STRIDES]
    # Rows may all be one shared list, so their sizes are bounded before they are walked.
    return 0 < sum(map(len, rows)) <= _MOST_STRIDES and all(
        isinstance(size, int) for row in rows for size in row
    )
