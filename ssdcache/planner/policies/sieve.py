"""SIEVE (Zhang et al., NSDI 2024): a hand walks from old rows to new ones, and rows never move.

It evicts the first row not hit since it last came by, and passes a pinned row as if it had been.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue


@policy
class Sieve(NamedTuple):
    queue: Queue  # the rows behind the hand are its kept ones
    visited: Array

    def hit(self, row: int, ledger: Ledger) -> None:
        self.visited[row] = True

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        while True:
            row = self.queue.pop(ledger.states)
            spared = self.visited[row] != 0 or ledger.pinned(row)
            if spared:
                self.visited[row] = False
                self.queue.keep(row)
            if self.queue.scanned():
                self.queue.rewind()
            if not spared:
                return row

    def insert(self, row: int) -> None:
        self.visited[row] = False
        self.queue.push(row)


def create(sizes: Sizes) -> Sieve:
    visited = np.zeros(sizes.rows, np.uint8)
    return Sieve(new_queue(sizes.most_resident, status=visited), visited)
