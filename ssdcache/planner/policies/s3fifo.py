"""S3-FIFO (Yang et al., SOSP 2023): only rows that are hit in a small queue enter the main one.

A pinned row is promoted or requeued by its hits like any other. Where it would be evicted it keeps
its place, and a queue that holds only such rows leaves the eviction to the other.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue

# A resident row's status is its hits. Counting past three would change no decision.
_PROMOTE_AT = 2
_MOST_HITS = 3
_GHOST, _RETURNING = 4, 5


@policy
class S3Fifo(NamedTuple):
    small: Queue
    main: Queue
    ghosts: Queue
    status: Array
    flags: Array
    small_share: int
    main_share: int
    ghost_share: int

    def expect(self, row: int) -> None:
        prefetch(self.status, row)

    def hit(self, row: int, ledger: Ledger) -> None:
        self.status[row] = min(self.status[row] + 1, _MOST_HITS)

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        self.flags[0].has_evicted = True
        self.recall(incoming)
        victim = np.uint32(NO_ROW)
        while victim == NO_ROW:
            main_is_over = self.main.size() > self.main_share and not self.main.scanned()
            if main_is_over or self.small.scanned():
                victim = self.evict_from_main(ledger)
            else:
                victim = self.evict_from_small(ledger)
        return victim

    def insert(self, row: int) -> None:
        filling = not self.flags[0].has_evicted and self.small.size() >= self.small_share
        self.recall(row)
        if self.status[row] == _RETURNING or filling:
            self.main.push(row)
        else:
            self.small.push(row)
        self.status[row] = 0

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.small.rewind()
        self.main.rewind()

    def remembers(self, row: int) -> Any:
        return self.status[row] == _GHOST

    def recall(self, row: int) -> None:
        if self.status[row] == _GHOST:
            self.ghosts.remove(row)
            self.status[row] = _RETURNING

    def evict_from_main(self, ledger: Ledger) -> Any:
        while not self.main.scanned():
            row = self.main.pop(ledger.states)
            if self.status[row]:
                self.status[row] -= 1
                self.main.push(row)
            elif ledger.pinned(row):
                self.main.keep(row)
            else:
                return row
        return np.uint32(NO_ROW)

    def evict_from_small(self, ledger: Ledger) -> Any:
        while not self.small.scanned():
            row = self.small.pop(ledger.states)
            if self.status[row] >= _PROMOTE_AT:
                self.status[row] = 0
                self.main.push(row)
            elif ledger.pinned(row):
                self.small.keep(row)
            else:
                self.status[row] = _GHOST
                self.ghosts.push(row)
                if self.ghosts.size() > self.ghost_share:
                    self.status[self.ghosts.pop(self.status)] = 0
                return row
        return np.uint32(NO_ROW)


def create(sizes: Sizes) -> S3Fifo:
    status = np.zeros(sizes.rows, np.uint8)
    return S3Fifo(
        small=new_queue(sizes.most_resident, status=status),
        main=new_queue(sizes.most_resident, status=status),
        ghosts=new_queue(
            sizes.most_resident, places=np.zeros(sizes.rows, np.uint32), status=status
        ),
        status=status,
        flags=scalars("has_evicted"),
        small_share=sizes.capacity // 10,
        main_share=sizes.capacity - sizes.capacity // 10,
        ghost_share=sizes.capacity * 9 // 10,
    )
