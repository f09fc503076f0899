"""Copies a training batch out of whatever holds it, without importing PyTorch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import InputError


class Recorded(NamedTuple):
    """Feature i has `ids[bounds[i]:bounds[i + 1]]`."""

    features: list[str]
    ids: Array
    bounds: Array
    samples: int


def copy_batch(batch: Any, offsets: Any, features: list[str]) -> Recorded:
    if offsets is not None:
        if not features:
            raise InputError("to record indices and offsets, give the recorder its `features`")
        return _jagged(features, batch, np.diff(_integers("offsets", offsets).reshape(-1)))
    if hasattr(batch, "keys") and hasattr(batch, "lengths"):
        names = [str(key) for key in _got(batch.keys)]
        strides = _got(getattr(batch, "stride_per_key", None))
        return _jagged(
            names, _got(batch.values), _integers("lengths", _got(batch.lengths)), strides
        )
    if isinstance(batch, Mapping):
        columns = {str(name): _integers(str(name), values) for name, values in batch.items()}
    else:
        matrix = _integers("a batch", batch)
        tables = [matrix] if matrix.ndim == 1 else list(matrix.swapaxes(0, 1))
        if features and len(features) != len(tables):
            raise InputError(
                f"the batch has {len(tables)} tables, and the recorder {len(features)}"
            )
        columns = dict(zip(features or map(str, range(len(tables))), tables, strict=True))
    if not columns:
        raise InputError("a batch needs at least one feature")
    ids = np.concatenate(list(columns.values()), axis=None, dtype=np.int64, casting="unsafe")
    bounds = np.cumsum([0, *(column.size for column in columns.values())])
    return Recorded(list(columns), ids, bounds, min(map(len, columns.values())))


def _jagged(features: list[str], values: Any, lengths: Array, strides: Any = None) -> Recorded:
    ids, lengths = _integers("values", values).astype(np.int64).reshape(-1), lengths.reshape(-1)
    strides = strides or [len(lengths) // max(len(features), 1)] * len(features)
    if not features or sum(strides) != len(lengths):
        raise InputError(f"{len(lengths)} bags do not divide among {len(features)} features")
    sizes = [int(own.sum()) for own in np.split(lengths, np.cumsum(strides)[:-1])]
    if sum(sizes) != len(ids) or lengths.min(initial=0) < 0:
        raise InputError(
            f"the bags' lengths add up to {sum(sizes)}, but there are {len(ids)} values"
        )
    return Recorded(features, ids, np.cumsum([0, *sizes]), max(strides))


def _got(member: Any) -> Any:
    return member() if callable(member) else member


def _integers(name: str, values: Any) -> Array:
    try:
        array = np.atleast_1d(np.asarray(values.cpu() if hasattr(values, "cpu") else values))
    except ValueError as error:
        raise InputError(
            f"{name} must be an array; give ragged bags flat, or with offsets"
        ) from error
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers, not {array.dtype}")
    return array
