"""Belady's rule: evict the unpinned row whose next step is furthest ahead.

It is the optimum among policies that admit every miss. With lookahead or an admission filter it is
only a reference, and can be beaten.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import RowList, new_row_list
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy

_ENTRY = np.dtype([("below", np.uint32), ("due", np.uint32)])


@policy
class Belady(NamedTuple):
    """Resident rows lie in one stack for each step, that of their next use.

    When its step comes a stack's rows are all hits, and are filed anew; the stack is abandoned.
    Its step stays in the heap, below every step that still matters.
    """

    next_steps: Array
    entries: Array
    tops: Array
    heap: Array  # a max-heap, from index 1, of the steps whose stacks are not empty
    passed: RowList
    marks: Array

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        while True:
            step = self.heap[1]
            row = self.tops[step]
            self.tops[step] = self.entries[row].below
            if self.tops[step] == NO_ROW:
                self.pop_step()
            if not ledger.pinned(row):
                return row
            self.passed.add(row)

    def insert(self, row: int) -> None:
        """The row is pushed in `settle`, where its place in the trace is known."""

    def settle(self, rows: Array, ledger: Ledger) -> None:
        for row in self.passed.listed():
            self.push_row(row, self.entries[row].due)
        self.passed.empty()
        start = self.marks[0].position
        for index in range(len(rows)):
            prefetch(self.entries, rows[min(index + AHEAD, len(rows) - 1)])
            if ledger.admitted(rows[index]):
                self.push_row(rows[index], self.next_steps[start + index])
        self.marks[0].position += len(rows)

    def push_row(self, row: int, step: int) -> None:
        if self.tops[step] == NO_ROW:
            self.push_step(step)
        self.entries[row].below = self.tops[step]
        self.entries[row].due = step
        self.tops[step] = row

    def push_step(self, step: int) -> None:
        self.marks[0].heap_size += 1
        at = self.marks[0].heap_size
        while at > 1 and self.heap[at // 2] < step:
            self.heap[at] = self.heap[at // 2]
            at //= 2
        self.heap[at] = step

    def pop_step(self) -> None:
        size = self.marks[0].heap_size
        self.marks[0].heap_size -= 1
        sinking, at = self.heap[size], 1
        while 2 * at < size:
            child = 2 * at + (self.heap[2 * at + 1] > self.heap[2 * at])
            if self.heap[child] <= sinking:
                break
            self.heap[at] = self.heap[child]
            at = child
        self.heap[at] = sinking


def create(sizes: Sizes) -> Belady:
    assert sizes.next_uses is not None
    return Belady(
        next_steps=sizes.next_uses.next_steps,
        entries=np.zeros(sizes.rows, _ENTRY),
        tops=np.full(sizes.next_uses.steps + 1, NO_ROW, np.uint32),
        heap=np.zeros(sizes.next_uses.steps + 2, np.uint32),
        passed=new_row_list(sizes.most_resident),
        marks=scalars("position", "heap_size"),
    )
