"""A frequency profile as scores: each row's lookups, repeats included."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import RESIDENT, Ledger
from ssdcache.planner.plan import RowList
from ssdcache.planner.policies.protocol import ENDLESS_STEPS, Sizes


@inline_methods
class Lookups(NamedTuple):
    counts: Array  # by row
    steps: Array  # `left` are still to be counted
    forgets: bool  # the count of a row that leaves
    fixed: bool  # by a profile, after which nothing is counted

    def expect(self, row: int) -> None:
        prefetch(self.counts, row)

    def tally(self, rows: Array, counts: Array) -> None:
        if self.steps[0].left:
            self.steps[0].left -= 1
            for at, row in enumerate(rows):
                self.expect(rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
                self.counts[row] += counts[at]

    def hit(self, row: int) -> None:
        pass

    def missed(self, rows: RowList, ledger: Ledger) -> None:
        pass

    def left(self, rows: RowList, ledger: Ledger) -> None:
        if self.forgets:
            for row in rows.listed():
                self.counts[row] = 0

    def of(self, row: int) -> Any:
        return self.counts[row]


def new_lookups(
    sizes: Sizes, *, steps: int | str = ENDLESS_STEPS, forgets: bool = False, fixed: bool = False
) -> Lookups:
    """It counts so many `steps`. A word stands for a profile that `take_profile` brings."""
    left = scalars("left")
    left["left"] = ENDLESS_STEPS if isinstance(steps, str) else steps
    return Lookups(np.zeros(sizes.rows, np.int64), left, forgets, fixed)


def take_profile(scores: Lookups, lookups: Array, states: Array) -> None:
    """Once the hottest rows have been loaded, and before any step."""
    scores.counts[:] = lookups * (states & RESIDENT != 0) if scores.forgets else lookups
    if scores.fixed:
        scores.steps["left"] = 0
