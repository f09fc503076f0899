"""Numbers one table's distinct IDs as they first appear. It needs no other table."""

from typing import NamedTuple

import numpy as np

from sim.traces.prepare.deduplication import Distinct, first_bucket, short_hash
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import FAR_AHEAD, prefetch

MAX_ROWS = 2**32 - 2
# `number` is one more than the ID's, so that zeros are empty.
_WIDE = np.dtype([("id", np.int64), ("number", np.uint32)])
_NARROW = np.dtype([("id", np.uint32), ("number", np.uint32)])


class Numbered(NamedTuple):
    """A table's `Distinct`, with numbers in place of its IDs."""

    numbers: Array
    counts: Array
    bounds: Array
    lookup_bounds: Array
    row_bounds: Array
    lowest: int
    highest: int
    new_ids: Array  # those that no earlier step had, in the order of their numbers
    new_bounds: Array

    def part(self, start: int, stop: int) -> "Numbered":
        """Of those steps."""
        entries = slice(self.bounds[start], self.bounds[stop])
        return self._replace(
            numbers=self.numbers[entries],
            counts=self.counts[entries],
            new_ids=self.new_ids[self.new_bounds[start] : self.new_bounds[stop]],
            **{
                name: bounds[start : stop + 1] - bounds[start]
                for name, bounds in self._asdict().items()
                if name.endswith("bounds")
            },
        )


class Numbering:
    def __init__(self) -> None:
        self._distinct = 0
        self._entries = np.zeros(64, _NARROW)

    def number(self, steps: Distinct) -> Numbered:
        """Leaves `steps.ids` in no useful state."""
        ids, before = steps.ids, self._distinct
        if self._entries.dtype == _NARROW and (steps.lowest < 0 or steps.highest >= 2**32):
            self._entries = self._entries.astype(_WIDE)
        numbers, new_before = np.empty(len(ids), np.uint32), np.empty(len(ids) + 1, np.uint32)
        done = new_before[0] = 0
        while True:
            check_rows(self._distinct + 1)
            most = min(len(self._entries) // 2, MAX_ROWS)
            done, self._distinct = _number(
                self._entries, ids, done, self._distinct, most, numbers, before, new_before
            )
            if done == len(ids):
                break
            growth = 4 if len(self._entries) < 2**20 else 2
            larger = np.zeros(len(self._entries) * growth, self._entries.dtype)
            _rehash(self._entries, larger)
            self._entries = larger
        new_ids, new_bounds = ids[: self._distinct - before].copy(), new_before.take(steps.bounds)
        return Numbered(numbers, *steps[1:], new_ids, new_bounds)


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
    new_before: Array,
) -> tuple[int, int]:
    """Go on from `start`, to the end or until `most` IDs are known. Returns where, and how many.

    The new IDs move to the front of `ids`, and `new_before` counts them up to each place.
    """
    mask, last = np.uint64(len(entries) - 1), len(ids) - 1
    for at in range(np.uint64(start), np.uint64(len(ids))):
        numbers[at] = short_hash(ids[at])
    for at in range(start, len(ids)):
        if distinct == most:
            return at, distinct
        later = first_bucket(numbers[np.uint64(min(at + FAR_AHEAD, last))], entries)
        prefetch(entries, later)
        prefetch(entries, later + np.uint64(2))  # a probe often runs on into the next cache line
        wanted = ids[np.uint64(at)]
        bucket = first_bucket(numbers[np.uint64(at)], entries)
        while (entries[bucket].id != wanted) & (entries[bucket].number != 0):
            bucket = (bucket + np.uint64(1)) & mask
        # Whether an ID is new is unpredictable, so this does not branch.
        entry = entries[bucket]
        is_new = entry.number == 0
        ids[np.uint64(distinct - before)] = wanted
        distinct += is_new
        new_before[np.uint64(at + 1)] = distinct - before
        number = np.uint32(distinct if is_new else entry.number)
        entry.id, entry.number, numbers[np.uint64(at)] = wanted, number, number - 1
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
        bucket = first_bucket(short_hash(entry.id), larger)
        while larger[bucket].number:
            bucket = (bucket + np.uint64(1)) & mask
        larger[bucket].id, larger[bucket].number = entry.id, entry.number
