"""The LFU of FBGEMM's UVM cache, bit for bit. It runs without lookahead, on whole traces only.

A row's count is of lookups, and outlives its stay. A set's misses, the most used first, challenge
its ways, the least used first, and a tie admits the newcomer. The step's own hits can lose too.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.sorting import WAY_BITS, WAYS, rank_ways
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan
from ssdcache.planner.policies import fbgemm
from ssdcache.planner.policies.fbgemm import Fbgemm
from ssdcache.planner.policies.protocol import Sizes, policy

_NO_LIMIT = 2**62


@policy
class FbgemmLfu(NamedTuple):
    sets: Fbgemm  # whose stamps only say whether a way is in use
    lookups: Array  # by row
    waiting: Array  # by rank and block; a row pushed past the last rank lands in a spare one
    ranking: Array

    def tally(self, rows: Array, counts: Array) -> None:
        for at in range(len(rows)):
            self.lookups[rows[at]] += counts[at]

    def evicts_pinned(self) -> Any:
        return True

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        sets, ranking = self.sets, self.ranking
        sets.touched.empty()
        for row in plan.candidates.listed():
            self.enqueue(row, ledger)
        for block in sets.touched.listed():
            for way in range(WAYS):
                ranking[way] = (
                    1 + self.lookups[sets.tags[block, way]] if sets.stamps[block, way] else 0
                )
            rank_ways(ranking, _NO_LIMIT, 0, ranking)
            self.fill(block, plan)

    def enqueue(self, row: int, ledger: Ledger) -> None:
        block, waiting = self.sets.block_of(ledger.keys[row]), self.waiting
        at = self.sets.count_waiting(block)
        while at and self.precedes(row, waiting[at - 1, block], ledger):
            waiting[at, block] = waiting[at - 1, block]
            at -= 1
        waiting[at, block] = row

    def precedes(self, row: int, other: int, ledger: Ledger) -> Any:
        if self.lookups[row] != self.lookups[other]:
            return self.lookups[row] > self.lookups[other]
        return ledger.keys[row] < ledger.keys[other]

    def fill(self, block: int, plan: Plan) -> None:
        sets = self.sets
        for rank in range(sets.waiting_count[block]):
            row, entry = self.waiting[rank, block], self.ranking[rank]
            cost, way = entry >> (WAY_BITS + 1), entry & (WAYS - 1)
            if cost > 1 + self.lookups[row]:
                break
            plan.dropped.add_if(sets.tags[block, way], cost != 0)
            plan.admitted.add(row)
            sets.tags[block, way], sets.stamps[block, way] = row, 1
        sets.waiting_count[block] = 0


def create(sizes: Sizes) -> FbgemmLfu:
    sets = fbgemm.create(sizes)
    waiting = np.zeros((WAYS + 1, len(sets.tags)), np.uint32)
    return FbgemmLfu(sets, np.zeros(sizes.rows, np.int64), waiting, np.zeros(WAYS, np.int64))
