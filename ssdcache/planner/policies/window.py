"""LRU that sees a window of coming steps, as BagPipe does (arXiv 2202.12429).

It evicts the least recently used unpinned row that the window does not use or, failing that, the
one needed furthest ahead.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies import belady
from ssdcache.planner.policies.belady import Belady
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue


@policy
class WindowedLru(NamedTuple):
    """A row found to be in the window stays in it until it is used, so it leaves the queue."""

    queue: Queue
    wanted: Belady
    is_wanted: Array
    reach: int
    final_step: int

    def hit(self, row: int, ledger: Ledger) -> None:
        if not self.is_wanted[row]:
            self.queue.remove(row)

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        horizon = min(ledger.tally[0].planned - 1 + self.reach, self.final_step)
        while True:
            row = self.queue.pop_unpinned(ledger)
            if row == NO_ROW:
                return self.wanted.evict(incoming, ledger)
            due = self.wanted.entries[row].due
            if due > horizon:
                return row
            self.is_wanted[row] = True
            self.wanted.push_row(row, due)

    def insert(self, row: int) -> None:
        """The row joins the queue in `settle`, among the hits."""

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.queue.rewind()
        marks = self.wanted.marks[0]
        for row in rows:
            if ledger.admitted(row):
                self.is_wanted[row] = False
                self.wanted.entries[row].due = self.wanted.next_steps[marks.position]
                self.queue.push(row)
            marks.position += 1


def create(sizes: Sizes) -> WindowedLru:
    assert sizes.next_uses is not None
    return WindowedLru(
        queue=new_queue(sizes.most_resident, places=np.zeros(sizes.rows, np.uint32)),
        wanted=belady.create(sizes),
        is_wanted=np.zeros(sizes.rows, np.bool_),
        # The step being prefetched is the window's first.
        reach=sizes.next_uses.window - 1,
        final_step=sizes.next_uses.steps - 1,
    )
