"""The hashing pass: gives each distinct ID of a table a row, and deduplicates its steps."""

from typing import Any, NamedTuple

import numpy as np

from sim.traces.prepare.block import Steps
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix
from ssdcache.jit.intrinsics import FAR_AHEAD, prefetch, trailing_zeros
from ssdcache.jit.scalars import scalars

MAX_ROWS = 2**32 - 2
MAX_STEP_LOOKUPS = 2**31
# `row` is one more than the row, so that zeros are empty; `seen_at` is its last place in a chunk.
_ENTRY = np.dtype([("id", np.int64), ("row", np.uint32), ("seen_at", np.uint32)], align=True)


class NumberedSteps(NamedTuple):
    """Step i has `rows[bounds[i]:bounds[i + 1]]`."""

    rows: Array
    counts: Array
    bounds: Array
    new_ids: Array  # of the rows that it was the first to see, in their order


class Numbering:
    """One table's IDs. Rows are drawn from a count that all tables share, so they ascend."""

    def __init__(self) -> None:
        self.lookups = 0
        self.distinct = 0
        self._entries = np.zeros(64, _ENTRY)

    def deduplicate(self, steps: Steps, next_row: int) -> NumberedSteps:
        ids, bounds = steps
        if len(ids) > MAX_STEP_LOOKUPS:
            raise InputError(f"a step may have at most {MAX_STEP_LOOKUPS:,} lookups of one table")
        out = NumberedSteps(
            np.empty(len(ids), np.uint32),
            np.empty(len(ids), np.uint32),
            np.zeros_like(bounds),
            np.empty(len(ids), np.int64),
        )
        cursor = scalars("lookup", "step", "written", "first_row", "next_row")[0]
        cursor["first_row"] = cursor["next_row"] = next_row
        while True:
            first_row = int(cursor["next_row"])
            if first_row == MAX_ROWS:
                raise InputError(f"a trace may have at most {MAX_ROWS:,} distinct rows")
            last_row = min(first_row + len(self._entries) // 2 - self.distinct, MAX_ROWS)
            _deduplicate(self._entries, ids, bounds, last_row, cursor, out)
            self.distinct += int(cursor["next_row"]) - first_row
            if cursor["lookup"] == len(ids):
                self.lookups += len(ids)
                return out._replace(new_ids=out.new_ids[: cursor["next_row"] - next_row])
            larger = np.zeros(len(self._entries) * (4 if len(self._entries) < 2**20 else 2), _ENTRY)
            _rehash(self._entries, larger)
            self._entries = larger


@kernel
def _deduplicate(
    entries: Array, ids: Array, bounds: Array, last_row: int, cursor: Array, out: NumberedSteps
) -> None:
    """Go on from `cursor`, until the end or until a new ID would need `last_row`."""
    mask = np.uint64(len(entries) - 1)
    rows, counts = out.rows, out.counts
    written, next_row = np.uint64(cursor["written"]), cursor["next_row"]
    first_row = cursor["first_row"]
    for step in range(cursor["step"], len(bounds) - 1):
        step_start = np.uint64(out.bounds[step])
        for lookup in range(max(cursor["lookup"], bounds[step]), bounds[step + 1]):
            later = ids[np.uint64(min(lookup + FAR_AHEAD, len(ids) - 1))]
            for probed in (0, 2):  # a probe often runs on into the next cache line
                prefetch(entries, _first_bucket(later, entries) + np.uint64(probed))
            wanted = ids[np.uint64(lookup)]
            bucket = _first_bucket(wanted, entries)
            while (entries[bucket].id != wanted) & (entries[bucket].row != 0):
                bucket = (bucket + np.uint64(1)) & mask
            entry = entries[bucket]
            is_new = entry.row == 0
            if is_new & (next_row == last_row):
                cursor["lookup"], cursor["step"] = lookup, step
                cursor["written"], cursor["next_row"] = written, next_row
                return
            # From here on without branches: whether an ID is new, or repeated, is unpredictable.
            row = np.uint32(next_row if is_new else entry.row - 1)
            out.new_ids[np.uint64(next_row - first_row)] = wanted
            next_row += is_new
            rows[written], counts[written] = row, 0
            # `seen_at` may be left from any earlier step. It holds only if the row is there.
            seen_at = min(max(np.uint64(entry.seen_at), step_start), written)
            place = seen_at if rows[seen_at] == row else written
            counts[place] += 1
            written += np.uint64(place == written)
            entry.id, entry.row, entry.seen_at = wanted, row + 1, place
        out.bounds[step + 1] = written
    cursor["lookup"], cursor["next_row"] = len(ids), next_row


@kernel
def _rehash(entries: Array, larger: Array) -> None:
    """Leaves `entries` in no useful state."""
    # Whether an entry is empty is unpredictable, so the full ones are packed without a branch.
    full = np.uint64(0)
    for entry in entries:
        found, row, seen_at = entry.id, entry.row, entry.seen_at
        entries[full].id, entries[full].row, entries[full].seen_at = found, row, seen_at
        full += np.uint64(row != 0)
    mask = np.uint64(len(larger) - 1)
    for entry in entries[:full]:
        bucket = _first_bucket(entry.id, larger)
        while larger[bucket].row:
            bucket = (bucket + np.uint64(1)) & mask
        moved = larger[bucket]
        moved.id, moved.row, moved.seen_at = entry.id, entry.row, entry.seen_at


@inline
def _first_bucket(wanted: int, entries: Array) -> Any:
    """By the hash's top bits, so that a larger table is filled from front to back."""
    return mix(np.uint64(wanted)) >> np.uint64(64 - trailing_zeros(len(entries)))
