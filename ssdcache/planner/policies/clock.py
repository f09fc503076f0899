"""Clock: FIFO that gives a row which was hit a second round. A pinned row goes round as well."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue


@policy
class Clock(NamedTuple):
    queue: Queue
    visited: Array

    def hit(self, row: int, ledger: Ledger) -> None:
        self.visited[row] = True

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        row = self.queue.pop(ledger.states)
        while self.visited[row] or ledger.pinned(row):
            self.visited[row] = False
            self.queue.push(row)
            row = self.queue.pop(ledger.states)
        return row

    def insert(self, row: int) -> None:
        self.visited[row] = False
        self.queue.push(row)


def create(sizes: Sizes) -> Clock:
    visited = np.zeros(sizes.rows, np.uint8)
    return Clock(new_queue(sizes.most_resident, status=visited), visited)
