"""Least frequently used, in O(1). A count is of steps, and is forgotten on eviction.

Ties go to the least recently used. A pinned row is passed over and keeps its place.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.policies.protocol import Sizes, policy

_NODE = np.dtype([("before", np.uint32), ("after", np.uint32), ("group", np.uint32)])
_GROUP = np.dtype([("uses", np.int64), ("last", np.uint32), ("next_free", np.uint32)])


@policy
class Lfu(NamedTuple):
    """One circular list in eviction order, cut into groups of equal count.

    Row r is node r + 1. Node 0 closes the circle, alone in group 0, whose count is 0.
    """

    nodes: Array
    groups: Array
    marks: Array  # `passed` is the last pinned node that this step's scan went by

    def expect(self, row: int) -> None:
        prefetch(self.nodes, row + 1)

    def hit(self, row: int, ledger: Ledger) -> None:
        node = np.uint32(row + 1)
        group = self.groups[self.nodes[node].group]
        anchor = self.nodes[node].before if group.last == node else group.last
        uses = group.uses + 1
        self.unlink(node)
        self.link(node, anchor, uses)

    def evict(self, incoming: int, ledger: Ledger) -> Any:
        marks = self.marks[0]
        node = self.nodes[np.uint32(marks.passed)].after
        while ledger.pinned(np.uint32(node - 1)):
            marks.passed = node
            node = self.nodes[node].after
        self.unlink(node)
        prefetch(ledger.states, self.nodes[node].after)
        return node - 1

    def insert(self, row: int) -> None:
        self.link(np.uint32(row + 1), np.uint32(0), 1)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.marks[0].passed = 0

    def unlink(self, node: Any) -> None:
        entry = self.nodes[node]
        self.nodes[entry.before].after = entry.after
        self.nodes[entry.after].before = entry.before
        group = self.groups[entry.group]
        if group.last == node:
            group.last = entry.before
            if self.nodes[entry.before].group != entry.group:
                group.next_free = self.marks[0].free_group
                self.marks[0].free_group = entry.group

    def link(self, node: Any, anchor: Any, uses: int) -> None:
        """Make `node` the newest with that count. `anchor` is the last node with a lower one."""
        group = self.nodes[self.nodes[anchor].after].group
        if self.groups[group].uses == uses:
            anchor = self.groups[group].last
        else:
            group = self.new_group(uses)
        self.groups[group].last = node
        entry = self.nodes[node]
        entry.before, entry.after, entry.group = anchor, self.nodes[anchor].after, group
        self.nodes[entry.after].before = node
        self.nodes[anchor].after = node

    def new_group(self, uses: int) -> Any:
        marks = self.marks[0]
        group = marks.free_group
        if group:
            marks.free_group = self.groups[group].next_free
        else:
            marks.groups_made += 1
            group = marks.groups_made
        self.groups[group].uses = uses
        return np.uint32(group)


def create(sizes: Sizes) -> Lfu:
    return Lfu(
        nodes=np.zeros(sizes.rows + 1, _NODE),
        groups=np.zeros(sizes.most_resident + 1, _GROUP),
        marks=scalars("passed", "free_group", "groups_made"),
    )
