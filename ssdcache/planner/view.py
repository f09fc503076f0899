"""A view of coming steps: for each row, its next use among them. It only ever guides eviction."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.hashing import power_of_two
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars

_USES = np.dtype([("next", np.int64), ("last", np.int64)])


@inline_methods
class View(NamedTuple):
    """The rows of the steps that were announced take consecutive positions, without end.

    Those from `head` to `tail` are still to come.
    """

    uses: Array  # by row, as positions; empty if nothing is ever announced
    gaps: Array  # a ring by position: how far it is to the same row's next one, or 0
    ends: Array

    def wants(self, row: Any) -> Any:
        return len(self.uses) > 0 and self.uses[row].next >= self.ends[0].head

    def next_use(self, row: Any) -> Any:
        """Of a row that it `wants`. No two rows have the same."""
        return self.uses[row].next

    def announce(self, rows: Array) -> None:
        """A step comes into view, after all those that are in it."""
        ends, mask = self.ends[0], len(self.gaps) - 1
        for at, row in enumerate(rows):
            prefetch(self.uses, rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
            own, position = self.uses[row], ends.tail + at
            self.gaps[position & mask] = 0
            if own.next >= ends.head:
                self.gaps[own.last & mask] = position - own.last
            else:
                own.next = position
                ends.rows += 1
            own.last = position
        ends.tail += len(rows)

    def advance(self, rows: Array) -> None:
        """The first step in view, whose rows these are, is about to be planned."""
        ends, mask = self.ends[0], len(self.gaps) - 1
        for at, row in enumerate(rows):
            prefetch(self.uses, rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
            gap = self.gaps[(ends.head + at) & mask]
            self.uses[row].next += gap
            ends.rows -= gap == 0
        ends.head += len(rows)


def new_view(rows: int) -> View:
    ends = scalars("head", "tail", "rows")
    ends["head"] = ends["tail"] = 1
    return View(np.zeros(rows, _USES), np.zeros(1, np.uint32), ends)


def with_room(view: View, positions: int) -> View:
    """For so many more than it has."""
    needed = int(view.ends["tail"][0] - view.ends["head"][0]) + positions
    if needed <= len(view.gaps):
        return view
    # Both sizes are powers of two, so repeating the ring keeps every entry in place.
    return view._replace(gaps=np.tile(view.gaps, power_of_two(needed) // len(view.gaps)))
