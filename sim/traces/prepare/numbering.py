"""Numbers one table's distinct IDs as they first appear. It needs no other table."""

from typing import Any, NamedTuple

import numpy as np

from sim.traces.prepare.deduplication import Distinct
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import FAR_AHEAD, prefetch, trailing_zeros

MAX_ROWS = 2**32 - 2
# `number` is one more than the ID's, so that zeros are empty.
_WIDE = np.dtype([("id", np.int64), ("number", np.uint32)])
_NARROW = np.dtype([("id", np.uint32), ("number", np.uint32)])


class Numbered(NamedTuple):
    """A table's `Distinct`, with numbers in place of its IDs."""

    numbers: Array
    counts: Array
    bounds: Array
    step_lookups: Array
    step_rows: Array
    lowest: int
    highest: int
    new_ids: Array  # those that no earlier step had, in the order of their numbers
    new_bounds: Array

    def part(self, start: int, stop: int) -> "Numbered":
        """Of those steps."""
        bounds, new_bounds = self.bounds[start : stop + 1], self.new_bounds[start : stop + 1]
        return self._replace(
            numbers=self.numbers[bounds[0] : bounds[-1]],
            counts=self.counts[bounds[0] : bounds[-1]],
            bounds=bounds - bounds[0],
            step_lookups=self.step_lookups[start:stop],
            step_rows=self.step_rows[start:stop],
            new_ids=self.new_ids[new_bounds[0] : new_bounds[-1]],
            new_bounds=new_bounds - new_bounds[0],
        )


class Numbering:
    def __init__(self) -> None:
        self._distinct = 0
        self._entries = np.zeros(64, _NARROW)

    def number(self, steps: Distinct) -> Numbered:
        ids, before = steps.ids, self._distinct
        if self._entries.dtype == _NARROW and (steps.lowest < 0 or steps.highest >= 2**32):
            self._entries = self._entries.astype(_WIDE)
        numbers, new_at = np.empty(len(ids), np.uint32), np.empty(len(ids), np.uint32)
        done = 0
        while True:
            check_rows(self._distinct + 1)
            most = min(len(self._entries) // 2, MAX_ROWS)
            done, self._distinct = _number(
                self._entries, ids, done, self._distinct, most, numbers, before, new_at
            )
            if done == len(ids):
                break
            growth = 4 if len(self._entries) < 2**22 else 2
            larger = np.zeros(len(self._entries) * growth, self._entries.dtype)
            _rehash(self._entries, larger)
            self._entries = larger
        new_at = new_at[: self._distinct - before]
        new_bounds = new_at.searchsorted(steps.bounds.astype(np.uint32))
        return Numbered(numbers, *steps[1:], ids.take(new_at), new_bounds)


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"a trace may have at most {MAX_ROWS:,} distinct rows")


@kernel
def _number(
    entries: Array,
    ids: Array,
    start: int,
    distinct: int,
    most: int,
    numbers: Array,
    before: int,
    new_at: Array,
) -> tuple[int, int]:
    """Go on from `start`, to the end or until `most` IDs are known. Returns where, and how many."""
    mask, last = np.uint64(len(entries) - 1), len(ids) - 1
    for at in range(start, len(ids)):
        if distinct == most:
            return at, distinct
        later = _first_bucket(ids[np.uint64(min(at + FAR_AHEAD, last))], entries)
        prefetch(entries, later)
        prefetch(entries, later + np.uint64(2))  # a probe often runs on into the next cache line
        wanted = ids[np.uint64(at)]
        bucket = _first_bucket(wanted, entries)
        while (entries[bucket].id != wanted) & (entries[bucket].number != 0):
            bucket = (bucket + np.uint64(1)) & mask
        # Whether an ID is new is unpredictable, so this does not branch.
        entry = entries[bucket]
        is_new = entry.number == 0
        new_at[np.uint64(distinct - before)] = at
        distinct += is_new
        entry.id, entry.number = wanted, distinct if is_new else entry.number
        numbers[np.uint64(at)] = entry.number - 1
    return len(ids), distinct


@kernel
def _rehash(entries: Array, larger: Array) -> None:
    """Leaves `entries` in no useful state."""
    # Whether an entry is empty is unpredictable, so the full ones are packed without a branch.
    full = np.uint64(0)
    for entry in entries:
        found, number = entry.id, entry.number
        entries[full].id, entries[full].number = found, number
        full += np.uint64(number != 0)
    mask = np.uint64(len(larger) - 1)
    for entry in entries[:full]:
        bucket = _first_bucket(entry.id, larger)
        while larger[bucket].number:
            bucket = (bucket + np.uint64(1)) & mask
        larger[bucket].id, larger[bucket].number = entry.id, entry.number


@inline
def _first_bucket(wanted: int, entries: Array) -> Any:
    """By the hash's top bits, so that a larger table is filled from front to back."""
    return mix(np.uint64(wanted)) >> np.uint64(64 - trailing_zeros(len(entries)))
