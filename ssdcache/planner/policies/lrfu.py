"""LRFU (Lee et al., 2001): a row's score is the steps that used it, each of which fades by halves.

A score is kept as a logarithm, with later uses weighing more, so none ever needs to be lowered.
Those of rows that have left wait in a small table, by a hash of their keys.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import RowList
from ssdcache.planner.policies.protocol import Sizes
from ssdcache.planner.policies.scored import Scored, new_scored

_DOUBLING = 64  # of a score
# What the lower of two scores adds to the higher, by their difference.
_ADDED = np.rint(_DOUBLING * np.log2(1 + 2 ** -(np.arange(512) / _DOUBLING))).astype(np.uint8)
# A cache that seldom misses keeps its rows for long, and so must judge them over as long.
_MOST_USES_A_MISS = 4
_WAYS = 4
# An entry of the table is a tag, never 0, above the low bits of a score.
_SCORE_BITS, _TAGS = 18, 2**14 - 1
_SCORE_MASK = 2**_SCORE_BITS - 1
_HEADROOM = 16 * _DOUBLING  # no score is this far above that of one use now


@inline_methods
class FadingUses(NamedTuple):
    scores: Array  # by row
    departed: Array  # by bucket and way
    time: Array  # `now` is the score of one use; `uses` and `misses` are the last step's
    half_life: int  # in uses

    def expect(self, row: int) -> None:
        prefetch(self.scores, row)

    def tally(self, rows: Array, counts: Array) -> None:
        time = self.time[0]
        time.clock += min(time.uses, _MOST_USES_A_MISS * time.misses)
        time.now = time.clock * _DOUBLING // self.half_life
        time.uses, time.misses = len(rows), 0

    def hit(self, row: int) -> None:
        score, now = self.scores[row], self.time[0].now
        self.scores[row] = max(score, now) + _ADDED[min(abs(score - now), len(_ADDED) - 1)]

    def missed(self, rows: RowList, ledger: Ledger) -> None:
        self.time[0].misses += len(rows.listed())
        for at, row in enumerate(rows.listed()):
            bucket, tag = self.place_of_next(rows, at, ledger)
            self.scores[row] = self.time[0].now
            for way in range(_WAYS):
                if bucket[way] >> _SCORE_BITS == tag:
                    self.scores[row], bucket[way] = self.score_in(bucket[way]), 0
                    self.hit(row)
                    break

    def left(self, rows: RowList, ledger: Ledger) -> None:
        """Each takes an empty way, or else that of the lowest score."""
        for at, row in enumerate(rows.listed()):
            bucket, tag = self.place_of_next(rows, at, ledger)
            chosen = 0
            for way in range(1, _WAYS):
                lower = self.score_in(bucket[way]) < self.score_in(bucket[chosen])
                chosen = way if lower else chosen
            bucket[chosen] = tag << _SCORE_BITS | self.scores[row] & _SCORE_MASK

    def place_of_next(self, rows: RowList, at: int, ledger: Ledger) -> Any:
        """The bucket and tag of the row at `at`. It prefetches for those that follow."""
        prefetch(ledger.keys, rows.ahead(at + AHEAD))
        prefetch(self.scores, rows.ahead(at))
        prefetch(self.departed, _WAYS * self.place_of(ledger.keys[rows.ahead(at)])[0])
        number, tag = self.place_of(ledger.keys[rows.items[at]])
        return self.departed[number], tag

    def of(self, row: int) -> Any:
        return self.scores[row]

    def place_of(self, key: int) -> Any:
        hashed = np.int64(mix(np.uint64(key)) >> np.uint64(1))
        return hashed // _TAGS % len(self.departed), 1 + hashed % _TAGS

    def score_in(self, entry: int) -> Any:
        """The highest that has those low bits."""
        top = self.time[0].now + _HEADROOM
        return max(top - ((top - entry) & _SCORE_MASK), 0) if entry else -1


def create(sizes: Sizes, half_life: int = 4) -> Scored:
    # A cache that holds all rows never evicts one, so a huge cache on a small trace costs little.
    departed = np.zeros((sizes.most_resident, _WAYS), np.uint32)
    time = scalars("clock", "now", "uses", "misses")
    scores = np.zeros(sizes.rows, np.int64)
    return new_scored(sizes, FadingUses(scores, departed, time, half_life * sizes.capacity))
