"""Array types, and checks on the arrays that callers hand in."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ssdcache.errors import InputError

Array = NDArray[Any]
LINE_BYTES = 64  # of the processor's caches


def as_integers(name: str, values: ArrayLike) -> Array:
    """A private, flat int64 copy of non-negative integers."""
    array = _as_array(name, values)
    if array.ndim != 1:
        raise InputError(f"{name} must have one dimension, not the shape {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers, not {array.dtype}")
    copy = array.astype(np.int64)
    if copy.size and copy.min() < 0:
        raise InputError(f"{name} must lie in [0, 2^63), but one is {array[copy.argmin()]}")
    return copy


def as_offsets(values: ArrayLike, lookups: int) -> Array:
    offsets = as_integers("offsets", values)
    if not offsets.size or offsets[0] != 0 or offsets[-1] != lookups:
        raise InputError(
            f"offsets must have bags + 1 entries, from 0 to the number of keys ({lookups})"
        )
    if (offsets[1:] < offsets[:-1]).any():
        raise InputError("offsets must not decrease")
    return offsets


def as_floats(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Contiguous float32 of the given shape, copied only if it has to be."""
    array = _as_array(name, values)
    if array.dtype.kind != "f":
        raise InputError(f"{name} must be floating point, not {array.dtype}")
    if array.shape != shape:
        raise InputError(f"{name} must have the shape {shape}, not {array.shape}")
    return np.ascontiguousarray(array, np.float32)


def _as_array(name: str, values: ArrayLike) -> Array:
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array: {error}") from error


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> Array:
    """Starting on a line of the processor's caches, so that no vector spans two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % LINE_BYTES :][:size].view(dtype).reshape(shape)
