"""The jagged layout as `torch.save` wrote it: a tuple or dict, or indices and offsets apart."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import ReadOptions
from sim.traces.formats import Input
from sim.traces.formats.jagged import is_jagged, jagged_sheet
from sim.traces.formats.memory import features_sheet, matrix_sheet
from sim.traces.formats.sheet import Sheet
from sim.traces.formats.torch_file import load_torch_file
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_PARTS = ("indices", "offsets", "lengths")


def open_sheets(paths: list[Path], options: ReadOptions) -> list[Input]:
    """Files whose names differ only in saying `indices`, `offsets` or `lengths` go together."""
    groups: dict[Path, dict[str, Path]] = {}
    for path in paths:
        part = next((part for part in _PARTS if part in path.name.lower()), "")
        common = path.with_name(path.name.lower().replace(part, "*")) if part else path
        groups.setdefault(common, {})[part] = path
    return [
        Input("torch", " and ".join(map(str, group.values())), partial(_open, group, options))
        for group in groups.values()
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
    if is_jagged(arrays):
        return jagged_sheet(arrays, options)
    if arrays and not arrays.keys() & set(_PARTS):
        return features_sheet(arrays)
    raise InputError("it must hold indices with offsets or lengths, or a tensor for each feature")


def _arrays(content: Any) -> dict[str, Array]:
    """The tensors of a dict, and what a KeyedJaggedTensor has beside them."""
    arrays = {}
    for name, value in content.items() if isinstance(content, dict) else ():
        is_keys = (
            name == "keys" and isinstance(value, list) and all(isinstance(v, str) for v in value)
        )
        is_stride = name == "stride" and isinstance(value, int) and 0 < value < 2**63
        if isinstance(name, str) and (isinstance(value, np.ndarray) or is_keys or is_stride):
            arrays[name] = np.atleast_1d(value)
    return arrays
