"""BagPipe's cache (arXiv 2202.12429): a row stays just as long as a step in flight uses it."""

from typing import NamedTuple

from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan
from ssdcache.planner.policies.protocol import Sizes, policy


@policy
class Ttl(NamedTuple):
    """The end of a step releases its rows, so nothing is ever evicted for space."""

    capacity: int

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        for row in plan.candidates.listed()[: self.capacity - ledger.tally[0].resident_rows]:
            plan.admitted.add(row)


def create(sizes: Sizes) -> Ttl:
    return Ttl(sizes.capacity)
