"""W-TinyLFU (Einziger et al., 2017), with exact counts: a small LRU window before a segmented LRU.

The window's oldest row enters the main part only if it was used in more steps than the row that it
would evict. Pinned rows keep their places, so the window holds at least the misses in flight.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue

_WINDOW, _PROBATION, _PROTECTED = range(3)
_COUNT_BITS, _MOST_USES = 4, 15


@policy
class TinyLfu(NamedTuple):
    window: Queue
    probation: Queue
    protected: Queue
    where: Array
    counts: Array  # by row; above each are the halvings that it has had
    marks: Array
    window_share: int
    protected_share: int
    period: int

    def expect(self, row: int) -> None:
        prefetch(self.where, row)
        prefetch(self.window.places, row)

    def tally(self, rows: Array, counts: Array) -> None:
        marks = self.marks[0]
        for at, row in enumerate(rows):
            prefetch(self.counts, rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
            uses = self.uses(row)
            if uses < _MOST_USES:
                self.counts[row] = marks.halvings << _COUNT_BITS | uses + 1
                marks.additions += 1
                if marks.additions == self.period:
                    marks.additions //= 2
                    marks.halvings += 1

    def uses(self, row: Any) -> Any:
        owed = self.marks[0].halvings - (self.counts[row] >> _COUNT_BITS)
        return (self.counts[row] & _MOST_USES) >> min(owed, _COUNT_BITS)

    def hit(self, row: int, ledger: Ledger) -> None:
        if self.where[row] == _WINDOW:
            self.window.remove(row)
            self.window.push(row)
            return
        if self.where[row] == _PROBATION:
            self.probation.remove(row)
        else:
            self.protected.remove(row)
        self.where[row] = _PROTECTED
        self.protected.push(row)
        if self.protected.size() > self.protected_share:
            self.put_on_probation(self.protected.pop(self.where))

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        victim, candidate = self.probation.pop_unpinned(ledger), np.uint32(NO_ROW)
        if self.window.size() >= self.window_share or victim == NO_ROW:
            candidate = self.window.pop_unpinned(ledger)
        if candidate == NO_ROW:
            return self.protected.pop_unpinned(ledger) if victim == NO_ROW else victim
        if victim != NO_ROW:
            if self.uses(candidate) > self.uses(victim):
                self.put_on_probation(candidate)
                return victim
            self.probation.unpop()
        return candidate

    def insert(self, row: int) -> None:
        self.where[row] = _WINDOW
        self.window.push(row)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        while self.window.size() > self.window_share:
            row = self.window.pop_unpinned(ledger)
            if row == NO_ROW:
                break
            self.put_on_probation(row)
        self.window.rewind()
        self.probation.rewind()
        self.protected.rewind()

    def remembers(self, row: int) -> Any:
        """The counts add up to no more than the period, so few rows have one."""
        return self.uses(row) > 0

    def put_on_probation(self, row: Any) -> None:
        self.where[row] = _PROBATION
        self.probation.push(row)


def create(sizes: Sizes) -> TinyLfu:
    places, main = np.zeros(sizes.rows, np.uint32), sizes.capacity * 99 // 100
    window, probation, protected = (new_queue(sizes.most_resident, places=places) for _ in range(3))
    return TinyLfu(
        window=window,
        probation=probation,
        protected=protected,
        where=np.zeros(sizes.rows, np.uint8),
        counts=np.zeros(sizes.rows, np.int64),
        marks=scalars("additions", "halvings"),
        window_share=sizes.capacity - main,
        protected_share=main * 4 // 5,
        period=10 * sizes.capacity,
    )
