"""FBGEMM's 32-way set-associative LRU, bit for bit.

A set's misses, by ascending key, take its ways in order of cost: the last step that used the way,
or the present step if it is pinned. Ties fall as FBGEMM's unstable sorting network leaves them.
With a view, the ways whose rows coming steps use are taken last, the soonest needed last of all.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array, aligned_zeros
from ssdcache.jit.decorators import inline
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import AHEAD, GROUP, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.jit.sorting import LANES, WAY_BITS, WAYS, insert_in_order, rank_ways
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan, RowList, new_row_list
from ssdcache.planner.policies.heaps import wanted_score
from ssdcache.planner.policies.protocol import Sizes, policy

# Sets that are sorted in a row, so that the processor can work on several at once.
BATCH = 8


@inline
def set_of(key: int, sets: int) -> np.uint64:
    return np.uint64(mix(np.uint64(key)) % np.uint64(sets))


@inline_methods
class Unviewed(NamedTuple):
    nothing: int = 0

    def reorder(self, ranking: Array, tags: Array, ledger: Ledger) -> None:
        pass


@inline_methods
class Sparing(NamedTuple):
    urgency: Array  # by rank

    def reorder(self, ranking: Array, tags: Array, ledger: Ledger) -> None:
        """A stable sort of the ways that are not pinned."""
        for rank in range(WAYS):
            entry, at, urgency = ranking[rank], rank, 0
            cost, row = entry >> (WAY_BITS + 1), tags[entry & (WAYS - 1)]
            if cost == ledger.tally[0].planned:
                break
            if cost and ledger.coming.wants(row):
                urgency = wanted_score(ledger.coming, row)
            while at and self.urgency[at - 1] > urgency:
                ranking[at], self.urgency[at] = ranking[at - 1], self.urgency[at - 1]
                at -= 1
            ranking[at], self.urgency[at] = entry, urgency


@policy
class Fbgemm(NamedTuple):
    """A set gets its block of ways on first use, so a huge cache on a small trace costs little."""

    blocks: Array  # by set; from 1, and 0 before its first use
    tags: Array  # by block and way
    stamps: Array  # by block and way; 0 if empty, and negated for a speculative row
    ways: Array  # by row: its block and way, as a flat index
    waiting: Array  # this step's misses with the lowest keys, by rank // 8, block and rank % 8
    waiting_keys: Array
    waiting_count: Array
    touched: RowList  # the blocks that have misses
    found: Array  # the blocks of a group of misses
    ranking: Array  # for a batch of sets
    marks: Array
    sparing: Any  # `Sparing`, or `Unviewed`, which leaves its code out

    def expect(self, row: int) -> None:
        prefetch(self.ways, row)

    def expect_hit(self, row: int) -> None:
        prefetch(self.stamps, self.ways[row])

    def hit(self, row: int, ledger: Ledger) -> None:
        place = self.ways[row]
        self.stamps[place >> WAY_BITS, place & (WAYS - 1)] = ledger.tally[0].planned

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        candidates = plan.candidates.listed()
        self.touched.empty()
        # A group's blocks are all asked for before the first is needed.
        for start in range(0, len(candidates), GROUP):
            group = candidates[start : start + GROUP]
            for at, row in enumerate(group):
                prefetch(ledger.keys, plan.candidates.ahead(start + at + AHEAD))
                self.found[at] = block = self.block_of(ledger.keys[row])
                prefetch(self.waiting, block * LANES)
                prefetch(self.waiting_keys, block * LANES)
            for at, row in enumerate(group):
                self.enqueue(self.found[at], row, ledger.keys[row])
        touched, tally = self.touched.listed(), ledger.tally[0]
        for start in range(0, len(touched), BATCH):
            for at in range(start, min(start + BATCH, len(touched))):
                self.expect_set(touched[min(at + BATCH, len(touched) - 1)])
                for lane in range(LANES):
                    prefetch(self.ways, self.waiting[0, touched[at], lane])
                rank_ways(
                    self.stamps[touched[at]], tally.ended, tally.planned, self.ranking[at - start]
                )
            for at in range(start, min(start + BATCH, len(touched))):
                self.sparing.reorder(self.ranking[at - start], self.tags[touched[at]], ledger)
                self.fill(touched[at], self.ranking[at - start], plan, ledger)

    def block_of(self, key: int) -> Any:
        set_number = set_of(key, len(self.blocks))
        if not self.blocks[set_number]:
            self.marks[0].blocks_used += 1
            self.blocks[set_number] = self.marks[0].blocks_used
        return self.blocks[set_number]

    def count_waiting(self, block: int) -> Any:
        """Counts one more miss for the block, and returns how many were waiting before it."""
        held = np.int64(self.waiting_count[block])
        self.touched.add_if(block, held == 0)
        self.waiting_count[block] = min(held + 1, WAYS)
        return held

    def enqueue(self, block: int, row: int, key: int) -> None:
        """A row that is pushed past the last rank stays out of L1."""
        held = self.count_waiting(block)
        for part in range(min(held, WAYS - 1) // LANES + 1):
            keys, rows = self.waiting_keys[part, block], self.waiting[part, block]
            key, row = insert_in_order(keys, rows, held - part * LANES, key, row)

    def expect_set(self, block: int) -> None:
        prefetch(self.waiting, block * LANES)
        for way in (0, WAYS // 2):
            prefetch(self.stamps, block * WAYS + way)
            prefetch(self.tags, block * WAYS + way)

    def fill(self, block: int, ranking: Array, plan: Plan, ledger: Ledger) -> None:
        cost_now = ledger.tally[0].planned
        for rank in range(np.uint64(self.waiting_count[block])):
            cost, way = ranking[rank] >> (WAY_BITS + 1), np.uint64(ranking[rank] & (WAYS - 1))
            if cost == cost_now:
                break
            row = self.waiting[rank // np.uint64(LANES), block, rank % np.uint64(LANES)]
            plan.dropped.add_if(self.tags[block, way], cost != 0)
            plan.admitted.add(row)
            self.tags[block, way] = row
            self.stamps[block, way] = -cost_now if ledger.tally[0].speculating else cost_now
            self.ways[row] = np.int64(block) * WAYS + np.int64(way)
        self.waiting_count[block] = 0


def create(sizes: Sizes) -> Fbgemm:
    sets = sizes.capacity // WAYS
    blocks = min(sets, sizes.rows) + 1
    cost = np.int32 if sizes.steps < 2 ** (30 - WAY_BITS) else np.int64
    return Fbgemm(
        blocks=np.zeros(sets, np.uint32),
        tags=aligned_zeros((blocks, WAYS), np.uint32),
        stamps=aligned_zeros((blocks, WAYS), cost),
        ways=np.zeros(sizes.rows, np.uint32 if blocks * WAYS < 2**32 else np.int64),
        waiting=aligned_zeros((WAYS // LANES, blocks, LANES), np.uint32),
        waiting_keys=aligned_zeros((WAYS // LANES, blocks, LANES), np.int64),
        waiting_count=np.zeros(blocks, np.uint8),
        touched=new_row_list(blocks),
        found=np.zeros(GROUP, np.uint32),
        ranking=aligned_zeros((BATCH, WAYS), cost),
        marks=scalars("blocks_used"),
        sparing=Sparing(np.zeros(WAYS, np.int64)) if sizes.viewed else Unviewed(),
    )
