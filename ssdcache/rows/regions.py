"""Runs of keys, and the range in which the rows of each begin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ssdcache.checks import finite_number
from ssdcache.errors import InputError

DEFAULT_RANGE = (-0.01, 0.01)


class Region(NamedTuple):
    """It ends where the next begins. Where keys are laid out by table, it is one table."""

    first_key: int
    low: float
    high: float
    table: str = ""
    dim: int = 0  # the table's

    def __str__(self) -> str:
        bounds = f"init_range=({self.low!r}, {self.high!r})"
        if not self.table:
            return bounds
        return f"{self.table!r} of dim {self.dim} from key {self.first_key} with {bounds}"


Regions = Sequence[Region]
DEFAULT_REGIONS = (Region(0, *DEFAULT_RANGE),)


def checked_range(name: str, bounds: Any) -> tuple[float, float]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise InputError(f"{name} must be a pair (low, high), not {bounds!r}")
    low, high = (finite_number(f"each end of {name}", bound) for bound in bounds)
    if low > high or max(-low, high) > float(np.finfo(np.float16).max):
        raise InputError(f"{name} must go from low to high within ±65,504, not be {bounds!r}")
    return low, high
