"""A heap of rows for each set, with the lowest score on top and, among equals, the oldest."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.jit.intrinsics import prefetch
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
        return self.remove(heap, 0)

    def remove(self, heap: int, way: Any) -> Any:
        gone = self.entries[heap, way]
        row, score, age = gone.row, gone.score, gone.age
        if score >= WANTED:
            self.places[row] = 0
        self.sizes[heap] -= 1
        last = self.entries[heap, self.sizes[heap]]
        if way < self.sizes[heap]:
            if _before(last.score, last.age, score, age):
                self.lower(heap, way, last.score, last.age, last.row)
            else:
                self.lift(heap, way, last.score, last.age, last.row)
        return row

    def way_of(self, row: int) -> Any:
        """-1 unless its entry is `WANTED`."""
        return np.int64(self.places[row]) - 1 if len(self.places) else -1

    def expect(self, row: int) -> None:
        if len(self.places):
            prefetch(self.places, row)

    def lower(self, heap: int, way: Any, score: int, age: int, row: int) -> None:
        """Give the way an entry that is no higher than the one that it had."""
        while way:
            parent = self.entries[heap, (way - 1) // _CHILDREN]
            if not _before(score, age, parent.score, parent.age):
                break
            self.put(heap, way, parent.score, parent.age, parent.row)
            way = (way - 1) // _CHILDREN
        self.put(heap, way, score, age, row)

    def lift(self, heap: int, way: Any, score: int, age: int, row: int) -> None:
        """Likewise one that is no lower."""
        entries, size = self.entries[heap], self.sizes[heap]
        while way * _CHILDREN + 1 < size:
            first = way * _CHILDREN + 1
            least, least_score, least_age = way, score, np.int64(age)
            for child in range(first, min(first + _CHILDREN, size)):
                prefetch(entries, min(child * _CHILDREN + 2, size - 1))
                entry = entries[np.uint64(child)]
                lower = _before(entry.score, entry.age, least_score, least_age)
                least = child if lower else least
                least_score = entry.score if lower else least_score
                least_age = np.int64(entry.age) if lower else least_age
            if least == way:
                break
            self.put(heap, way, least_score, least_age, entries[np.uint64(least)].row)
            way = least
        self.put(heap, way, score, age, row)

    def put(self, heap: int, way: int, score: int, age: Any, row: int) -> None:
        entry = self.entries[heap, way]
        entry.score, entry.age, entry.row = score, age, row
        if score >= WANTED:
            self.places[row] = way + 1


@inline
def _before(score: int, age: int, other_score: int, other_age: Any) -> Any:
    return (score < other_score) | ((score == other_score) & (age < other_age))


def new_heaps(sets: int, ways: int, viewed_rows: int) -> Heaps:
    return Heaps(
        np.zeros((sets, ways), _ENTRY), np.zeros(sets, np.int64), np.zeros(viewed_rows, np.uint32)
    )
