"""First in, first out. A pinned row is passed over and keeps its place."""

from typing import Any, NamedTuple

from ssdcache.arrays import Array
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import Sizes, policy
from ssdcache.planner.policies.queue import Queue, new_queue


@policy
class Fifo(NamedTuple):
    queue: Queue

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        return self.queue.pop_unpinned(ledger)

    def insert(self, row: int) -> None:
        self.queue.push(row)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.queue.rewind()


def create(sizes: Sizes) -> Fifo:
    return Fifo(new_queue(sizes.most_resident))
