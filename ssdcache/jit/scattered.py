"""Reads and writes all over a large array, asked for ahead. Numpy would wait for each."""

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import FAR_AHEAD, prefetch


def take(values: Array, places: Array) -> Array:
    out = np.empty(len(places), values.dtype)
    _take(values, places, out)
    return out


@kernel
def set_bits(values: Array, places: Array, bits: int) -> None:
    for at in range(len(places)):
        prefetch(values, places[min(at + FAR_AHEAD, len(places) - 1)])
        values[places[at]] |= bits


@kernel
def _take(values: Array, places: Array, out: Array) -> None:
    for at in range(len(places)):
        prefetch(values, places[min(at + FAR_AHEAD, len(places) - 1)])
        out[at] = values[places[at]]
