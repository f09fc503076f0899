"""The queue that most policies are made of: a ring of rows, from oldest to newest.

A linked list would cost three cache misses to move a row. Here a removed row leaves a hole, so a
move costs one, and the search for a victim reads memory in order.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.hashing import power_of_two
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import NO_ROW


@inline_methods
class Queue(NamedTuple):
    """The queue is the `kept` rows, followed by the ring from `tail` to `head`.

    A scan pops rows and may `keep` some, which holds their place out of its way until `rewind`.
    """

    ring: Array
    kept: Array
    places: Array  # each row's index in the ring; empty if rows are never removed
    status: Array  # the policy's own byte for each row, if it has one; only prefetched here
    ends: Array

    def size(self) -> Any:
        return self.ends[0].size

    def scanned(self) -> Any:
        """Whether there is nothing left to pop."""
        return self.ends[0].size == self.ends[0].kept

    def push(self, row: int) -> None:
        ends = self.ends[0]
        if ends.head - ends.tail + ends.kept == len(self.ring):
            self.close_holes()
        self.put(row, ends.head)
        ends.head += 1
        ends.size += 1

    def pop(self, by_row: Array) -> Any:
        """The oldest row. For those soon to come, it prefetches their `status` and `by_row`."""
        ends = self.ends[0]
        ends.size -= 1
        while True:
            row, later = self.at(ends.tail), self.at(ends.tail + 2 * AHEAD)
            ends.tail += 1
            # A hole stands for row 0 here: prefetching an unmapped address is slow.
            later = np.uint32(0) if later == NO_ROW else later
            prefetch(by_row, later)
            if len(self.status):
                prefetch(self.status, later)
            if row != NO_ROW:
                return row

    def pop_unpinned(self, ledger: Ledger) -> Any:
        """The oldest unpinned row, or `NO_ROW`. Pinned rows keep their places."""
        while not self.scanned():
            if len(ledger.coming.uses) and self.at(self.ends[0].tail + 2 * AHEAD) != NO_ROW:
                prefetch(ledger.coming.uses, self.at(self.ends[0].tail + 2 * AHEAD))
            row = self.pop(ledger.states)
            if not ledger.pinned(row):
                return row
            self.keep(row)
        return np.uint32(NO_ROW)

    def unpop(self) -> None:
        """Put back the row that was just popped."""
        self.ends[0].tail -= 1
        self.ends[0].size += 1

    def keep(self, row: int) -> None:
        ends = self.ends[0]
        self.kept[np.uint64(ends.kept)] = row
        ends.kept += 1
        ends.size += 1

    def rewind(self) -> None:
        ends = self.ends[0]
        ends.tail -= ends.kept
        for index in range(ends.kept):
            self.put(self.kept[index], ends.tail + index)
        ends.kept = 0

    def remove(self, row: int) -> None:
        """Needs `places`, and a queue that has been rewound."""
        self.ring[self.places[row]] = NO_ROW
        self.ends[0].size -= 1

    def at(self, count: int) -> Any:
        return self.ring[np.uint64(count & (len(self.ring) - 1))]

    def put(self, row: int, count: int) -> None:
        place = np.uint64(count & (len(self.ring) - 1))
        self.ring[place] = row
        if len(self.places):
            self.places[row] = place

    def close_holes(self) -> None:
        ends = self.ends[0]
        head = ends.tail
        for count in range(ends.tail, ends.head):
            if self.at(count) != NO_ROW:
                self.put(self.at(count), head)
                head += 1
        ends.head = head


def new_queue(most_rows: int, *, places: Array | None = None, status: Array | None = None) -> Queue:
    """Queues that never hold the same row at once can share their `places`."""
    # With holes, half as much room again makes closing them cost O(1) a push.
    room = most_rows + 1 if places is None else most_rows + most_rows // 2 + 1
    return Queue(
        ring=np.zeros(power_of_two(room), np.uint32),
        kept=np.zeros(most_rows, np.uint32),
        places=np.zeros(0, np.uint32) if places is None else places,
        status=np.zeros(0, np.uint8) if status is None else status,
        ends=scalars("head", "tail", "kept", "size"),
    )
