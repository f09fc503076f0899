"""Shares a rank's L1 and L2 among its caches."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sim.config.cache import WAYS, Cache
from sim.forecast.curve import Curve
from sim.support.units import Size

_SIZES_TRIED = 48
# Rows fall unevenly on sets, so a cache behaves as a blend of smaller and larger ones.
_UNEVENNESS = (0.75, 1.0, 1.25)
_SLICES = 8

# Caches that one setting sizes: a single one or, where tables are split, its like on every rank.
Unit = Sequence[Cache]


class _Grant(NamedTuple):
    unit: int
    sets: int  # that it then has


class L1Shares:
    """Hands out sets in one fixed order, so a larger budget takes nothing from any cache.

    First come the steps in flight, then what avoids the most misses for each byte by LRU's curve,
    and last, when the trace cannot tell, what keeps to the proportions of the tables.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        rows_in_flight: Callable[[Cache], int],
        curve_of: Callable[[Cache], Curve],
        most_rows: Callable[[Cache], int],
    ) -> None:
        self._most_rows = [max(map(most_rows, unit)) for unit in units]
        self._units = units
        self._rows_in_flight = rows_in_flight
        self._curve_of = curve_of

    def rows(self, size: Size) -> list[int]:
        """For each unit. `size` is in rows or in bytes, and each unit gets a set at least."""
        costs = [
            max(c.row_bytes for c in unit) if size.unit == "bytes" else 1 for unit in self._units
        ]
        if len(costs) == 1:
            return [min(int(size.amount) // costs[0], max(self._most_rows[0], WAYS))]
        sets = [1] * len(costs)
        left = int(size.amount) // WAYS - sum(costs)
        for unit, granted in self._grants:
            wanted = min(granted, self._most_rows[unit] // WAYS)
            more = max(min(wanted - sets[unit], left // costs[unit]), 0)
            sets[unit] += more
            left -= more * costs[unit]
            if sets[unit] < wanted:
                break
        return [WAYS * count for count in sets]

    @cached_property
    def _grants(self) -> list[_Grant]:
        floors = [max(map(self._rows_in_flight, unit)) * 5 // 4 // WAYS + 1 for unit in self._units]
        grants = [
            _Grant(unit, floor * part // _SLICES)
            for part in range(1, _SLICES + 1)
            for unit, floor in enumerate(floors)
        ]
        gains = [gain for unit, floor in enumerate(floors) for gain in self._gains(unit, floor)]
        grants += [grant for _, grant in sorted(gains, key=lambda gain: -gain[0])]
        heights = [max(cache.rows for cache in unit) for unit in self._units]
        for sets in np.geomspace(1, 2**50, 600):
            grants += [
                _Grant(unit, int(sets * h / max(*heights, 1))) for unit, h in enumerate(heights)
            ]
        return grants

    def _gains(self, unit: int, floor: int) -> Iterator[tuple[float, _Grant]]:
        """The curve's convex hull, as misses avoided for each byte, which only ever fall."""
        caches = self._units[unit]
        curves = [self._curve_of(cache) for cache in caches]
        enough = max(2 * max(cache.used_rows for cache in caches) // WAYS + 1, floor)
        hull: list[tuple[int, float]] = []
        for sets in sorted({round(size) for size in np.geomspace(floor, enough, _SIZES_TRIED)}):
            misses = sum(
                c.misses(int(sets * WAYS * share)) for c in curves for share in _UNEVENNESS
            )
            while len(hull) > 1 and _fall(hull[-2], hull[-1]) <= _fall(hull[-1], (sets, misses)):
                hull.pop()
            hull.append((sets, misses))
        for before, after in pairwise(hull):
            if _fall(before, after) > 0:
                yield _fall(before, after) / caches[0].row_bytes, _Grant(unit, after[0])


def _fall(before: tuple[int, float], after: tuple[int, float]) -> float:
    return (before[1] - after[1]) / (after[0] - before[0])


def in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers that add up to `total`, with the largest remainders rounded up."""
    weights = weights if any(weights) else [1] * len(weights)
    shares = [divmod(total * weight, sum(weights)) for weight in weights]
    spare = total - sum(whole for whole, _ in shares)
    rounded_up = set(sorted(range(len(shares)), key=lambda at: -shares[at][1])[:spare])
    return [whole + (at in rounded_up) for at, (whole, _) in enumerate(shares)]
