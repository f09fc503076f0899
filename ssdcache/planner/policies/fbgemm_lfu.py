"""The LFU of FBGEMM's UVM cache, bit for bit. It runs without lookahead, on whole traces only.

A row's count is of lookups, and outlives its stay. A set's misses, the most used first, challenge
its ways, the least used first, and a tie admits the newcomer. The step's own hits can lose too.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.intrinsics import LANES
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan
from ssdcache.planner.policies import fbgemm
from ssdcache.planner.policies.fbgemm import WAY_BITS, WAYS, Fbgemm, rank_ways
from ssdcache.planner.policies.protocol import Sizes, policy


@policy
class FbgemmLfu(NamedTuple):
    sets: Fbgemm  # whose stamps only say whether a way is in use
    lookups: Array  # by row

    def tally(self, rows: Array, counts: Array) -> None:
        for at in range(len(rows)):
            self.lookups[rows[at]] += counts[at]

    def evicts_pinned(self) -> Any:
        return True

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        sets = self.sets
        sets.touched.empty()
        for row in plan.candidates.listed():
            self.line_up(row, ledger)
        touched = sets.touched.listed()
        for start in range(0, len(touched), LANES):
            blocks = touched[start : start + LANES]
            for column in range(len(blocks)):
                for way in range(WAYS):
                    in_use = sets.stamps[blocks[column], way]
                    cost = 1 + self.lookups[sets.tags[blocks[column], way]] if in_use else 0
                    sets.ranking[way, column] = cost << WAY_BITS | way
            rank_ways(sets.ranking)
            for column in range(len(blocks)):
                self.fill(blocks[column], column, plan)

    def line_up(self, row: int, ledger: Ledger) -> None:
        block, waiting = self.sets.block_of(ledger.keys[row]), self.sets.waiting
        at = self.sets.join_queue(block)
        while at and self.precedes(row, waiting[at - 1, block], ledger):
            waiting[at, block] = waiting[at - 1, block]
            at -= 1
        waiting[at, block] = row

    def precedes(self, row: int, other: int, ledger: Ledger) -> Any:
        if self.lookups[row] != self.lookups[other]:
            return self.lookups[row] > self.lookups[other]
        return ledger.keys[row] < ledger.keys[other]

    def fill(self, block: int, column: int, plan: Plan) -> None:
        sets = self.sets
        for rank in range(sets.waiting_count[block]):
            row, entry = sets.waiting[rank, block], sets.ranking[rank, column]
            cost, way = entry >> WAY_BITS, entry & (WAYS - 1)
            if cost > 1 + self.lookups[row]:
                break
            plan.dropped.add_if(sets.tags[block, way], cost != 0)
            plan.admitted.add(row)
            sets.tags[block, way], sets.stamps[block, way] = row, 1
        sets.waiting_count[block] = 0


def create(sizes: Sizes) -> FbgemmLfu:
    return FbgemmLfu(fbgemm.create(sizes), np.zeros(sizes.rows, np.int64))
