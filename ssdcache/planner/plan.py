"""What the planner decides for one step, as lists of rows."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import AHEAD
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars


@inline_methods
class RowList(NamedTuple):
    """A list of rows in an array that is known to have room for them."""

    items: Array
    length: Array

    def add(self, row: int) -> None:
        self.items[np.uint64(self.length[0].value)] = row
        self.length[0].value += 1

    def add_if(self, row: int, wanted: Any) -> None:
        """Branch-free, for conditions that the processor cannot predict."""
        self.items[np.uint64(self.length[0].value)] = row
        self.length[0].value += wanted

    def ahead(self, at: int) -> Any:
        """A row that a loop now at `at` will soon come to."""
        return self.items[np.uint64(min(at + AHEAD, self.length[0].value - 1))]

    def empty(self) -> None:
        self.length[0].value = 0

    def listed(self) -> Array:
        return self.items[: self.length[0]["value"]]


@inline_methods
class Plan(NamedTuple):
    """Valid until the planner's next call, which reuses the arrays."""

    hits: RowList
    misses: RowList  # as positions in the step
    candidates: RowList  # the misses that may enter L1
    admitted: RowList
    dropped: RowList  # rows that give up their buffers: L1's victims, or released pad rows
    writes: RowList  # the dirty ones among those
    reads: RowList


def new_row_list(room: int) -> RowList:
    # One spare item, which `add_if` may scribble on.
    return RowList(np.empty(room + 1, np.uint32), scalars("value"))


def new_plan(step_rows: int) -> Plan:
    return Plan(*(new_row_list(step_rows) for _ in Plan._fields))
