"""Runs of keys, and what holds for all the rows of each: how they begin, and their scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.checks import finite_number
from ssdcache.errors import InputError

DEFAULT_RANGE = (-0.01, 0.01)


class Region(NamedTuple):
    """It ends where the next begins. Where keys are laid out by table, it is one table."""

    first_key: int
    low: float  # of a new row's weights
    high: float
    table: str = ""
    dim: int = 0  # the table's
    mean: float = 0.0
    std: float = 0.0  # if it is not 0, they are normal between the two ends, and not uniform
    seed: int = 0  # it is combined with the store's
    initial_scale: float = 1.0  # of what was drawn
    # All rows are this many times what is stored, so that weight decay need touch none of them.
    scale: float = 1.0
    steps: int = 0  # of the PyTorch optimizer whose state the rows hold

    @property
    def place(self) -> tuple[int, str, int]:
        return self.first_key, self.table, self.dim

    def __str__(self) -> str:
        """What a user can ask of it."""
        bounds = "normal rows" if self.std else f"init_range=({self.low!r}, {self.high!r})"
        if not self.table:
            return bounds
        return f"{self.table!r} of dim {self.dim} from key {self.first_key} with {bounds}"


Regions = Sequence[Region]
DEFAULT_REGIONS = (Region(0, *DEFAULT_RANGE),)


def normal(mean: float, std: float) -> Region:
    """Its ends lie beyond anything that can be drawn."""
    return Region(0, mean - 9 * std, mean + 9 * std, mean=mean, std=std)


def regions_of(regions: Regions, keys: Array) -> Array:
    return np.searchsorted([region.first_key for region in regions], keys, "right") - 1


def scales_of(regions: Regions, keys: Array) -> Array | None:
    """None if all are 1."""
    if all(region.scale == 1 for region in regions):
        return None
    scales: Array = np.array([each.scale for each in regions], np.float32)[
        regions_of(regions, keys)
    ]
    return scales


def checked_range(name: str, bounds: Any) -> tuple[float, float]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"{name} must be a pair (low, high), not {bounds!r}")
    low, high = (finite_number(f"each end of {name}", bound) for bound in bounds)
    if low > high or max(-low, high) > float(np.finfo(np.float16).max):
        raise InputError(f"{name} must go from low to high within ±65,504, not be {bounds!r}")
    return low, high
