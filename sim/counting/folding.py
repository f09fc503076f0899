"""Keeps each kind of record once. Millions of tiny steps are of a few dozen kinds."""

from typing import NamedTuple

import numpy as np

from sim.counting.task import Task
from sim.steps import LEVELS, Folded
from sim.support.scratch import Spool, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.hashing import mix
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.stats.metrics import COUNTER_NAMES, COUNTERS

_FOLDED_FROM_STEPS, _MOST_FOLDED_ROWS = 2**12, 6
_L1, _L2 = (COUNTER_NAMES.index(name) for name in LEVELS)
_WORDS = COUNTERS.itemsize // 8
_REMEMBERED = 2**12
_FACTORS = mix(np.arange(1, _WORDS + 1, dtype=np.uint64)).view(np.int64)


@inline_methods
class RecordDeduplicator(NamedTuple):
    """A kind that has dropped out of `known` is kept again, which only costs room."""

    folded: Folded  # empty if nothing is folded
    words: Array  # the records of the steps in flight
    known: Array  # by hash: a record's words, and then its kind from 1
    fresh: Array  # the kinds since the last `drain`
    marks: Array

    def fold(self, step: int) -> None:
        """Takes an ended step's record, and clears its place."""
        words, marks = self.words[step & (len(self.words) - 1)], self.marks[0]
        self.folded.levels[step, 0], self.folded.levels[step, 1] = words[_L1], words[_L2]
        words[_L1] = words[_L2] = hashed = differs = 0
        for at in range(_WORDS):
            hashed += words[at] * _FACTORS[at]
        known = self.known[(hashed >> 40) & (_REMEMBERED - 1)]
        for at in range(_WORDS):
            differs |= words[at] ^ known[at]
        if differs or not known[_WORDS]:
            for at in range(_WORDS):
                known[at] = self.fresh[marks.fresh, at] = words[at]
            marks.fresh += 1
            marks.kinds += 1
            known[_WORDS] = marks.kinds
        self.folded.order[step] = known[_WORDS] - 1
        for at in range(_WORDS):
            words[at] = 0


def worth_folding(trace: Trace, task: Task) -> bool:
    """Many tiny steps, whose records nothing adds to once they have ended."""
    tiny = trace.steps >= max(_FOLDED_FROM_STEPS, len(trace.rows) // _MOST_FOLDED_ROWS)
    return tiny and task.alone and not (task.prefetch.kind.predicts or task.memtable_rows)


def new_deduplicator(steps: int, in_flight: Array, most_fresh: int) -> RecordDeduplicator:
    """With no steps, it is never used."""
    return RecordDeduplicator(
        Folded(scratch_zeros(steps, np.uint32), scratch_zeros(2 * steps, np.uint32).reshape(-1, 2)),
        in_flight.view(np.int64).reshape(-1, _WORDS),
        np.zeros((_REMEMBERED * bool(steps), _WORDS + 1), np.int64),
        np.empty((min(most_fresh, steps), _WORDS), np.int64),
        scalars("fresh", "kinds"),
    )


def drain(deduplicator: RecordDeduplicator, kinds: Spool) -> None:
    kinds.append(deduplicator.fresh[: deduplicator.marks["fresh"][0]].view(COUNTERS)[:, 0])
    deduplicator.marks["fresh"] = 0


def finished(deduplicator: RecordDeduplicator, kinds: Spool) -> Array:
    """With its peak in every kind, a level's total is right."""
    records = kinds.finish()
    for name, level in zip(LEVELS, deduplicator.folded.levels.max(axis=0, initial=0), strict=True):
        records[name] = level
    return records
