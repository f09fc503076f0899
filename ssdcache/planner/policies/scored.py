"""Scored eviction in sets: a full set evicts its unpinned row with the lowest score.

Ties go to the least recently used. With a view, the rows that coming steps use outscore all others,
the sooner the more.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan, RowList, new_row_list
from ssdcache.planner.policies.heaps import WANTED, Heaps, new_heaps, wanted_score
from ssdcache.planner.policies.protocol import NO_ROW, Sizes, policy

_LOW_63_BITS = np.uint64(2**63 - 1)
_SOON_ON_TOP = 5  # the ways of a heap's first two levels


@policy
class Scored(NamedTuple):
    """A score may only rise while its row is resident, so an entry is put right once it is on top.

    `scores` has the verbs `expect(row)`, `tally(rows, counts)`, `hit(row)`, `of(row)`, and for a
    `RowList`, `missed(rows, ledger)` and `left(rows, ledger)`. A refused miss has `left` too.
    """

    scores: Any
    heaps: Heaps
    held: Array  # by set
    pinned: RowList  # resident rows that are out of the heaps, until they are found unpinned
    ages: Array  # by row: the clock at its last use. That it wraps only disturbs ties
    clock: Array
    set_rows: int  # the last set may have fewer
    selective: bool  # a miss enters only if it outscores the victim, and scores at all

    def expect(self, row: int) -> None:
        self.scores.expect(row)
        self.heaps.expect(row)
        prefetch(self.ages, row)

    def tally(self, rows: Array, counts: Array) -> None:
        self.scores.tally(rows, counts)

    def bypasses(self) -> Any:
        return self.selective

    def hit(self, row: int, ledger: Ledger) -> None:
        self.scores.hit(row)
        if self.heaps.way_of(row) >= 0:
            self.pinned.add(self.heaps.remove(self.set_of(row, ledger), self.heaps.way_of(row)))

    def place(self, plan: Plan, room: int, ledger: Ledger) -> None:
        self.take_back_unpinned(ledger)
        self.scores.missed(plan.candidates, ledger)
        refused = plan.writes  # the planner fills it only later
        refused.empty()
        for row in plan.candidates.listed():
            heap = self.set_of(row, ledger)
            full = self.held[heap] == min(self.set_rows, ledger.capacity - heap * self.set_rows)
            victim = self.lowest(heap, ledger) if full else np.uint32(NO_ROW)
            bar = self.scores.of(victim) if self.selective and victim != NO_ROW else 0
            if (full and victim == NO_ROW) or (self.selective and self.scores.of(row) <= bar):
                refused.add(row)
                continue
            if full:
                plan.dropped.add(self.heaps.pop(heap))
            else:
                self.held[heap] += 1
            self.pinned.add(row)
            plan.admitted.add(row)
        for rows in (plan.dropped, refused):
            self.scores.left(rows, ledger)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        for at, row in enumerate(rows):
            prefetch(self.ages, rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))])
            self.ages[row] = (self.clock[0].uses + at) & NO_ROW
        self.clock[0].uses += len(rows)

    def forget_view(self) -> None:
        heaps = self.heaps
        for heap in range(len(heaps.sizes)):
            for way in range(heaps.sizes[heap]):
                if heaps.entries[heap, way].score >= WANTED:
                    row = heaps.entries[heap, way].row
                    heaps.places[row] = 0
                    heaps.lower(heap, way, -1, 0, row)

    def take_back_unpinned(self, ledger: Ledger) -> None:
        waiting = self.pinned.listed()
        self.pinned.empty()
        for at, row in enumerate(waiting):
            later = waiting[np.uint64(min(at + 2 * AHEAD, len(waiting) - 1))]
            prefetch(ledger.states, later)
            prefetch(ledger.keys, later if len(self.held) > 1 else 0)
            self.expect(later)
            if ledger.pinned(row):
                self.pinned.add(row)
            else:
                self.heaps.push(self.set_of(row, ledger), self.scores.of(row), self.ages[row], row)

    def lowest(self, heap: int, ledger: Ledger) -> Any:
        """The set's victim, which is then on top, or `NO_ROW`."""
        while self.heaps.sizes[heap]:
            top = self.heaps.entries[heap, 0]
            row = top.row
            for way in range(1, min(_SOON_ON_TOP, self.heaps.sizes[heap])):
                soon = self.heaps.entries[heap, way].row
                prefetch(ledger.states, soon)
                prefetch(ledger.coming.uses, soon if len(ledger.coming.uses) else 0)
                self.expect(soon)
            score, age = self.scores.of(row), self.ages[row]
            if ledger.coming.wants(row):
                score = wanted_score(ledger.coming, row)
            if ledger.pinned(row):
                self.pinned.add(self.heaps.pop(heap))
            elif top.score == score and top.age == age:
                return row
            else:
                self.heaps.lift(heap, 0, score, age, row)
        return np.uint32(NO_ROW)

    def set_of(self, row: int, ledger: Ledger) -> Any:
        """As dynamicemb finds a key's bucket."""
        if len(self.held) == 1:
            return 0
        hashed = mix(np.uint64(ledger.keys[row])) & _LOW_63_BITS
        return np.int64(hashed % np.uint64(ledger.capacity)) // self.set_rows


def new_scored(
    sizes: Sizes, scores: Any, *, set_rows: int | None = None, selective: bool = False
) -> Scored:
    set_rows = min(set_rows or sizes.capacity, sizes.capacity)
    sets = -(-sizes.capacity // set_rows)
    return Scored(
        scores=scores,
        heaps=new_heaps(sets, min(set_rows, sizes.rows), sizes.rows * sizes.viewed),
        held=np.zeros(sets, np.int64),
        pinned=new_row_list(sizes.most_resident),
        ages=np.zeros(sizes.rows, np.uint32),
        clock=scalars("uses"),
        set_rows=set_rows,
        selective=selective,
    )
