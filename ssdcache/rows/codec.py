"""Between stored rows and the float32 arrays that users see."""

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.hashing import mix_pair
from ssdcache.rows.regions import DEFAULT_REGIONS, Regions
from ssdcache.rows.shape import RowShape


def initial_rows(
    shape: RowShape, seed: int, keys: Array, regions: Regions = DEFAULT_REGIONS
) -> Array:
    """Rows that were never stored: uniform weights from the key and seed alone, and no state.

    These values are part of the store's format.
    """
    weights = np.empty((len(keys), shape.dim), np.float32)
    ranges = np.array([(region.low, region.high) for region in regions], np.float64)
    own = np.searchsorted([region.first_key for region in regions], keys, "right") - 1
    _draw_weights(keys, seed, ranges[own], weights)
    return encode(shape, weights)


def encode(shape: RowShape, values: Array) -> Array:
    """Stored rows from weights, or from weights and then the optimizer's state."""
    rows = np.zeros((len(values), shape.width), shape.element)
    rows[:, : shape.dim] = to_elements(values[:, : shape.dim], shape)
    if values.shape[1] > shape.dim:
        state = np.ascontiguousarray(values[:, shape.dim :]).view(shape.element)
        rows[:, shape.dim : shape.dim + state.shape[1]] = state
    return rows


def decode(shape: RowShape, rows: Array, with_state: bool = False) -> Array:
    weights = to_floats(rows[:, : shape.dim])
    if not with_state:
        return weights
    state = np.ascontiguousarray(rows[:, shape.dim :]).view(np.float32)[:, : shape.state_columns]
    return np.hstack([weights, state])


def to_elements(values: Array, shape: RowShape) -> Array:
    """Rounded to the nearest, and in a tie to the even one."""
    if shape.dtype != "bf16":
        return values.astype(np.float16).view(np.uint16) if shape.dtype == "fp16" else values
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded = np.where(np.isnan(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
    return (rounded >> 16).astype(np.uint16).view(np.int16)


def to_floats(elements: Array) -> Array:
    if elements.dtype == np.int16:
        return (elements.astype(np.int32) << 16).view(np.float32)
    return (elements.view(np.float16) if elements.dtype == np.uint16 else elements).astype(
        np.float32
    )


@kernel
def _draw_weights(keys: Array, seed: int, ranges: Array, weights: Array) -> None:
    for at in range(len(keys)):
        stream = mix_pair(seed, keys[at])
        middle, reach = (ranges[at, 0] + ranges[at, 1]) / 2, (ranges[at, 1] - ranges[at, 0]) / 2
        for column in range(weights.shape[1]):
            fraction = np.int32(mix_pair(stream, column) >> np.uint64(40)) / 2**24
            weights[at, column] = middle + (2 * fraction - 1) * reach
