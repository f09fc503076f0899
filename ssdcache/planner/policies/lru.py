"""Least recently used.

A step's rows become the newest in the step's order, hit or miss alike. Recency then does not
depend on the cache's size, which is what makes the one-pass miss curve exact.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue


@policy
class Lru(NamedTuple):
    queue: Queue

    def expect(self, row: int) -> None:
        prefetch(self.queue.places, row)

    def expect_hit(self, row: int) -> None:
        prefetch(self.queue.ring, self.queue.places[row])

    def hit(self, row: int, ledger: Ledger) -> None:
        self.queue.remove(row)

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        return self.queue.pop_unpinned(ledger)

    def insert(self, row: int) -> None:
        """The row joins the queue in `settle`, among the hits."""

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.queue.rewind()
        for at, row in enumerate(rows):
            self.expect(rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
            if ledger.admitted(row):
                self.queue.push(row)


def create(sizes: Sizes) -> Lru:
    return Lru(new_queue(sizes.most_resident, places=np.zeros(sizes.rows, np.uint32)))
