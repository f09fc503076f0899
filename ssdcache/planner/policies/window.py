"""Gives a view of coming steps to a policy that knows nothing of one.

A victim that a coming step uses is spared, and the policy is asked for another. At that step the
row returns to the policy as a miss would, but without a read. Once the policy has no victim left,
the spared row that is needed last goes.
"""

from typing import Any, NamedTuple

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import prefetch
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan
from ssdcache.planner.policies.heaps import WANTED, Heaps, new_heaps, wanted_score
from ssdcache.planner.policies.protocol import Defaults, Sizes, policy


@policy
class Windowed(NamedTuple):
    inner: Any
    spared: Heaps  # never pinned; an entry that scores just `WANTED` is from a view that is gone

    def expect(self, row: int) -> None:
        self.inner.expect(row)
        self.spared.expect(row)

    def expect_hit(self, row: int) -> None:
        self.inner.expect_hit(row)
        prefetch(self.spared.entries, max(self.spared.way_of(row), 0))

    def tally(self, rows: Array, counts: Array) -> None:
        self.inner.tally(rows, counts)

    def hit(self, row: int, ledger: Ledger) -> None:
        if self.spared.way_of(row) >= 0:
            self.inner.insert(self.spared.remove(0, self.spared.way_of(row)))
        else:
            self.inner.hit(row, ledger)

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        free = ledger.capacity - ledger.tally[0].resident_rows
        for at, row in enumerate(plan.candidates.listed()[:room]):
            self.expect(plan.candidates.ahead(at))
            if at >= free:
                plan.dropped.add(self.victim(row, room - at, ledger))
            self.inner.insert(row)
            plan.admitted.add(row)

    def victim(self, incoming: int, unpinned: int, ledger: Ledger) -> Any:
        spared = self.spared
        while True:
            stale = spared.sizes[0] > 0 and spared.entries[0, 0].score == WANTED
            if stale or spared.sizes[0] == unpinned:
                row = spared.pop(0)
                if not stale:
                    return row
            else:
                row = self.inner.evict(incoming, ledger)
            if not ledger.coming.wants(row):
                return row
            spared.push(0, wanted_score(ledger.coming, row), 0, row)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        self.inner.settle(rows, ledger)

    def remembers(self, row: int) -> Any:
        return self.inner.remembers(row)

    def trusted(self) -> Any:
        return self.inner.trusted()

    def forget_view(self) -> None:
        for way in range(self.spared.sizes[0]):
            self.spared.entries[0, way].score = WANTED


def with_view(inner: Any, sizes: Sizes) -> Any:
    """A policy that has a `place` of its own reads the view itself."""
    if type(inner).place is not Defaults.place:
        return inner
    return Windowed(inner, new_heaps(1, sizes.most_resident, sizes.rows))
