"""Between stored rows and the float32 arrays that users see."""

import math
from typing import Any

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix_pair
from ssdcache.rows.regions import DEFAULT_REGIONS, Region, Regions, regions_of, scales_of
from ssdcache.rows.shape import RowShape

# A weight is drawn uniformly around `middle`. With a `std`, that is the value of erf at it.
_LAW = np.dtype(
    [
        ("seed", np.int64),
        *((name, np.float64) for name in ("middle", "reach", "mean", "std", "scale")),
    ]
)
# From Giles, "Approximating the erfinv function" (2012), highest power first. Good to 7 digits.
_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def initial_rows(
    shape: RowShape, seed: int, keys: Array, regions: Regions = DEFAULT_REGIONS
) -> Array:
    """Rows that were never stored: weights from the key and seed alone, and no state.

    These values are part of the store's format.
    """
    weights = np.empty((len(keys), shape.dim), np.float32)
    laws = np.array([_law(region, seed) for region in regions], _LAW)
    _draw_weights(keys, laws[regions_of(regions, keys)], weights)
    return encode(shape, weights)


def encode_scaled(shape: RowShape, regions: Regions, keys: Array, values: Array) -> Array:
    if (scales := scales_of(regions, keys)) is not None:
        values = np.hstack([values[:, : shape.dim] / scales[:, None], values[:, shape.dim :]])
    return encode(shape, values)


def decode_scaled(
    shape: RowShape, regions: Regions, keys: Array, rows: Array, with_state: bool = False
) -> Array:
    values = decode(shape, rows, with_state)
    if (scales := scales_of(regions, keys)) is not None:
        values[:, : shape.dim] *= scales[:, None]
    return values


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


def _law(region: Region, seed: int) -> tuple[float, ...]:
    low, high, mean, std = region.low, region.high, region.mean, region.std
    if std:
        low, high = (math.erf((end - mean) / std / math.sqrt(2)) for end in (low, high))
    return seed ^ region.seed, (low + high) / 2, (high - low) / 2, mean, std, region.initial_scale


@kernel
def _draw_weights(keys: Array, laws: Array, weights: Array) -> None:
    for at in range(len(keys)):
        law = laws[at]
        stream = mix_pair(law.seed, keys[at])
        for column in range(weights.shape[1]):
            fraction = np.int32(mix_pair(stream, column) >> np.uint64(40)) / 2**24
            value = law.middle + (2 * fraction - 1) * law.reach
            if law.std:
                inside = min(max(value, 2.0**-24 - 1), 1 - 2.0**-24)
                value = law.mean + law.std * np.sqrt(2.0) * _inverse_erf(inside)
            weights[at, column] = value * law.scale


@inline
def _inverse_erf(value: float) -> Any:
    spread = -np.log((1 - value) * (1 + value))
    point, total = spread - 2.5 if spread < 5 else np.sqrt(spread) - 3, 0.0
    for power in range(len(_CENTRE)):
        total = total * point + (_CENTRE[power] if spread < 5 else _TAILS[power])
    return total * value
