"""ARC (Megiddo and Modha, FAST 2003): rows seen once (T1) and rows seen again (T2) share the cache.

Hits on the ghosts of each (B1, B2) move the boundary. A pinned row is passed over and keeps its
place; if the list that should give a row has only pinned ones, the other gives it.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import prefetch
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue

_NOWHERE, _T1, _T2, _B1, _B2, _FROM_B1, _FROM_B2 = range(7)


@policy
class Arc(NamedTuple):
    t1: Queue
    t2: Queue
    b1: Queue
    b2: Queue
    where: Array
    t1_target: Array  # the paper's p
    capacity: int

    def expect(self, row: int) -> None:
        prefetch(self.where, row)
        prefetch(self.t1.places, row)

    def hit(self, row: int, ledger: Ledger) -> None:
        if self.where[row] == _T1:
            self.t1.remove(row)
        else:
            self.t2.remove(row)
        self.where[row] = _T2
        self.t2.push(row)

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        t1_is_everything = self.t1.size() == self.capacity
        self.adapt(incoming)
        if self.where[incoming] == _NOWHERE and self.t1.size() + self.b1.size() >= self.capacity:
            if self.b1.size():
                self.where[self.b1.pop(self.where)] = _NOWHERE
        elif self.b1.size() + self.b2.size() >= self.capacity:
            oldest = self.b2.pop(self.where) if self.b2.size() else self.b1.pop(self.where)
            self.where[oldest] = _NOWHERE
        excess = self.t1.size() - self.t1_target[0]
        from_t1 = excess > 0 or (excess == 0 and self.where[incoming] == _FROM_B2)
        while True:
            victim = self.t1.pop_unpinned(ledger) if from_t1 else self.t2.pop_unpinned(ledger)
            if victim != NO_ROW:
                break
            from_t1 = not from_t1
        if t1_is_everything and self.where[incoming] == _NOWHERE:
            self.where[victim] = _NOWHERE
        elif from_t1:
            self.where[victim] = _B1
            self.b1.push(victim)
        else:
            self.where[victim] = _B2
            self.b2.push(victim)
        return victim

    def insert(self, row: int) -> None:
        self.adapt(row)
        if self.where[row] == _NOWHERE:
            self.where[row] = _T1
            self.t1.push(row)
        else:
            self.where[row] = _T2
            self.t2.push(row)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.t1.rewind()
        self.t2.rewind()

    def remembers(self, row: int) -> Any:
        return self.where[row] != _NOWHERE

    def adapt(self, incoming: int) -> None:
        """Learn from a ghost hit, once."""
        b1, b2 = self.b1.size(), self.b2.size()
        if self.where[incoming] == _B1:
            self.t1_target[0] = min(self.t1_target[0] + max(b2 / b1, 1.0), self.capacity)
            self.b1.remove(incoming)
            self.where[incoming] = _FROM_B1
        elif self.where[incoming] == _B2:
            self.t1_target[0] = max(self.t1_target[0] - max(b1 / b2, 1.0), 0.0)
            self.b2.remove(incoming)
            self.where[incoming] = _FROM_B2


def create(sizes: Sizes) -> Arc:
    places, where = np.zeros(sizes.rows, np.uint32), np.zeros(sizes.rows, np.uint8)
    t1, t2, b1, b2 = (new_queue(sizes.most_resident, places=places, status=where) for _ in range(4))
    return Arc(t1, t2, b1, b2, where, np.zeros(1), sizes.capacity)
