"""FBGEMM's 32-way set-associative LRU, bit for bit.

A set's misses, by ascending key, take its ways in order of cost: the last step that used the way,
or the present step if it is pinned. Ties fall as FBGEMM's unstable sorting network leaves them.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import LANES, order_lanes, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan, RowList, new_row_list
from ssdcache.planner.policies.protocol import Sizes, policy

WAYS = 32
WAY_BITS = 5
_MASKS = (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1)
_NETWORK = np.array([(i, i ^ mask) for mask in _MASKS for i in range(WAYS) if i < i ^ mask])


@inline
def set_of(key: int, sets: int) -> np.uint64:
    return np.uint64(mix(np.uint64(key)) % np.uint64(sets))


@inline
def rank_ways(ranking: Array) -> None:
    """Sort each column by cost. An entry is its cost above its way, and the way breaks no tie."""
    for pair in range(len(_NETWORK)):
        order_lanes(ranking, _NETWORK[pair, 0], _NETWORK[pair, 1], WAYS - 1)


@policy
class Fbgemm(NamedTuple):
    """A set gets its block of ways on first use, so a huge cache on a small trace costs little."""

    blocks: Array  # by set; from 1, and 0 before its first use
    tags: Array  # by block and way
    stamps: Array  # by block and way; 0 if empty, and negated for a speculative row
    ways: Array  # by row: its block and way, as a flat index
    waiting: Array  # by rank and block: this step's misses with the lowest keys, ascending
    waiting_keys: Array
    waiting_count: Array
    touched: RowList  # the blocks that have misses
    ranking: Array  # several sets at once, one to a column
    marks: Array

    def expect(self, row: int) -> None:
        prefetch(self.ways, row)

    def hit(self, row: int, ledger: Ledger) -> None:
        self.stamps[self.ways[row] >> WAY_BITS, self.ways[row] & (WAYS - 1)] = ledger.last_step(row)

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        self.touched.empty()
        for at, row in enumerate(plan.candidates.listed()):
            prefetch(ledger.keys, plan.candidates.ahead(at))
            prefetch(self.ways, row)
            self.line_up(row, ledger)
        touched = self.touched.listed()
        for start in range(0, len(touched), LANES):
            blocks = touched[start : start + LANES]
            for block in touched[start + LANES : start + 2 * LANES]:
                for way in range(0, WAYS, 8):
                    prefetch(self.stamps, block * WAYS + way)
                    prefetch(self.tags, block * WAYS + way)
            self.write_costs(blocks, ledger)
            rank_ways(self.ranking)
            for column in range(len(blocks)):
                self.fill(blocks[column], column, plan, ledger)

    def block_of(self, key: int) -> Any:
        set_number = set_of(key, len(self.blocks))
        if not self.blocks[set_number]:
            self.marks[0].blocks_used += 1
            self.blocks[set_number] = self.marks[0].blocks_used
        return self.blocks[set_number]

    def join_queue(self, block: int) -> Any:
        """The last rank among the block's waiting misses, which is now free."""
        at = np.int64(self.waiting_count[block])
        self.touched.add_if(block, at == 0)
        self.waiting_count[block] = min(at + 1, WAYS)
        return at

    def line_up(self, row: int, ledger: Ledger) -> None:
        key = ledger.keys[row]
        block = self.block_of(key)
        rows, keys, at = self.waiting, self.waiting_keys, self.join_queue(block)
        # A row pushed past the last rank lands in a spare one, and stays out of L1.
        while at and keys[at - 1, block] > key:
            rows[at, block], keys[at, block] = rows[at - 1, block], keys[at - 1, block]
            at -= 1
        rows[at, block], keys[at, block] = row, key

    def write_costs(self, blocks: Array, ledger: Ledger) -> None:
        now, ended = ledger.tally[0].planned, ledger.tally[0].ended
        for column in range(len(blocks)):
            stamps = self.stamps[blocks[column]]
            for way in range(WAYS):
                cost = now if stamps[way] > ended else abs(stamps[way])
                self.ranking[way, column] = cost << WAY_BITS | way

    def fill(self, block: int, column: int, plan: Plan, ledger: Ledger) -> None:
        cost_now = ledger.tally[0].planned
        for rank in range(self.waiting_count[block]):
            entry = self.ranking[rank, np.uint64(column)]
            cost, way = entry >> WAY_BITS, entry & (WAYS - 1)
            if cost == cost_now:
                break
            row = self.waiting[rank, block]
            plan.dropped.add_if(self.tags[block, way], cost != 0)
            plan.admitted.add(row)
            self.tags[block, way] = row
            self.stamps[block, way] = -cost_now if ledger.tally[0].speculating else cost_now
            self.ways[row] = block * WAYS + way
        self.waiting_count[block] = 0


def create(sizes: Sizes) -> Fbgemm:
    sets = sizes.capacity // WAYS
    blocks = min(sets, sizes.rows) + 1
    return Fbgemm(
        blocks=np.zeros(sets, np.uint32),
        tags=np.zeros((blocks, WAYS), np.uint32),
        stamps=np.zeros((blocks, WAYS), np.int64),
        ways=np.zeros(sizes.rows, np.uint32 if blocks * WAYS < 2**32 else np.int64),
        waiting=np.zeros((WAYS + 1, blocks), np.uint32),
        waiting_keys=np.zeros((WAYS + 1, blocks), np.int64),
        waiting_count=np.zeros(blocks, np.uint8),
        touched=new_row_list(blocks),
        ranking=np.zeros((WAYS, LANES), np.int64),
        marks=scalars("blocks_used"),
    )
