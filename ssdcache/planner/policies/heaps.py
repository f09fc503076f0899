"""A heap of rows for each set, with the lowest score on top and, among equals, the oldest."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.jit.methods import inline_methods
from ssdcache.planner.view import View

# A row that a coming step uses scores this or more, and no other does.
WANTED = 2**61
_ENTRY = np.dtype([("score", np.int64), ("age", np.uint32), ("row", np.uint32)])
_CHILDREN = 4


@inline
def wanted_score(view: View, row: Any) -> Any:
    """The row that is needed last is the first to go."""
    return 2 * WANTED - view.next_use(row)


@inline_methods
class Heaps(NamedTuple):
    entries: Array  # by set and way
    sizes: Array
    places: Array  # by row, from 1: the way of an entry that is `WANTED`; empty without a view

    def push(self, heap: int, score: int, age: int, row: int) -> None:
        self.sizes[heap] += 1
        self.lower(heap, self.sizes[heap] - 1, score, age, row)

    def pop(self, heap: int) -> Any:
        row = self.entries[heap, 0].row
        if self.entries[heap, 0].score >= WANTED:
            self.places[row] = 0
        self.sizes[heap] -= 1
        if self.sizes[heap]:
            last = self.entries[heap, self.sizes[heap]]
            self.replace_top(heap, last.score, last.age, last.row)
        return row

    def is_wanted(self, row: int) -> Any:
        return len(self.places) > 0 and self.places[row] != 0

    def unwant(self, heap: int, row: int) -> None:
        """Move a row that `is_wanted` to the top."""
        way, self.places[row] = np.int64(self.places[row]) - 1, 0
        self.lower(heap, way, -1, 0, row)

    def lower(self, heap: int, way: Any, score: int, age: int, row: int) -> None:
        while way:
            parent = self.entries[heap, (way - 1) // _CHILDREN]
            if not _before(score, age, parent.score, parent.age):
                break
            self.put(heap, way, parent.score, parent.age, parent.row)
            way = (way - 1) // _CHILDREN
        self.put(heap, way, score, age, row)

    def replace_top(self, heap: int, score: int, age: int, row: int) -> None:
        way, size = 0, self.sizes[heap]
        while way * _CHILDREN + 1 < size:
            least = first = way * _CHILDREN + 1
            for child in range(first + 1, min(first + _CHILDREN, size)):
                one, other = self.entries[heap, child], self.entries[heap, least]
                least = child if _before(one.score, one.age, other.score, other.age) else least
            entry = self.entries[heap, least]
            if not _before(entry.score, entry.age, score, age):
                break
            self.put(heap, way, entry.score, entry.age, entry.row)
            way = least
        self.put(heap, way, score, age, row)

    def put(self, heap: int, way: int, score: int, age: int, row: int) -> None:
        entry = self.entries[heap, way]
        entry.score, entry.age, entry.row = score, age, row
        if score >= WANTED:
            self.places[row] = way + 1


@inline
def _before(score: int, age: int, other_score: int, other_age: int) -> Any:
    return (score < other_score) | ((score == other_score) & (age < other_age))


def new_heaps(sets: int, ways: int, viewed_rows: int) -> Heaps:
    return Heaps(
        np.zeros((sets, ways), _ENTRY), np.zeros(sets, np.int64), np.zeros(viewed_rows, np.uint32)
    )
