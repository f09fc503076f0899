"""From the keys of a live step to the small row numbers that the planner works on.

Numbers are lent. When one is needed, a hand sweeps on to the next whose row the cache has
forgotten, so memory follows the capacity and not the range of the keys.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import home_bucket, power_of_two
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import IN_L2, IN_PAD, RESIDENT, Ledger
from ssdcache.planner.planner import Planner


class Lookups(NamedTuple):
    """A deduplicated step."""

    rows: Array  # distinct, by first appearance
    counts: Array  # the lookups of each
    inverse: Array  # for each lookup, its position in `rows`


class _Index(NamedTuple):
    buckets: Array  # linear probing; a row + 1, or 0
    positions: Array  # by row: its position in the last step that used it
    sweep: Array


class Directory:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._index = _Index(
            np.zeros(1, np.uint32), np.zeros(0, np.uint32), scalars("hand", "lent")
        )

    def resolve(self, keys: Array) -> Lookups:
        """Deduplicate a step. It must be planned before the next call."""
        self._reserve(len(keys))
        rows, counts, inverse = (np.empty(len(keys), np.uint32) for _ in range(3))
        state = self._planner.state
        distinct = _resolve(self._index, state.policy, state.ledger, keys, rows, counts, inverse)
        return Lookups(rows[:distinct].copy(), counts[:distinct].copy(), inverse)

    def find(self, keys: Array) -> Array:
        """The rows of those keys, or -1 where the directory has none."""
        rows = np.empty(len(keys), np.int64)
        _find(self._index.buckets, self._planner.keys, keys, rows)
        return rows

    def _reserve(self, lookups: int) -> None:
        planner = self._planner
        remembered = planner.capacity * (2 if planner.spec.ghosts else 1) + planner.l2.capacity
        needed = remembered + planner.tally("pad_rows") + lookups
        # The slack bounds the sweep: at least one number in nine is free.
        if len(self._index.positions) >= needed + needed // 8:
            return
        rows = needed + needed // 3 + 1
        planner.grow(rows)
        buckets = np.zeros(power_of_two(2 * rows), np.uint32)
        self._index = _Index(buckets, np.zeros(rows, np.uint32), self._index.sweep)
        _rehash(buckets, planner.keys[: self._index.sweep["lent"][0]])


@kernel
def _resolve(
    index: _Index,
    policy: Any,
    ledger: Ledger,
    keys: Array,
    rows: Array,
    counts: Array,
    inverse: Array,
) -> int:
    buckets = index.buckets
    distinct = 0
    for lookup in range(len(keys)):
        prefetch(buckets, home_bucket(keys[min(lookup + AHEAD, len(keys) - 1)], len(buckets)))
        key = keys[lookup]
        row = buckets[_probe(buckets, ledger.keys, key)] - 1
        if row < 0:
            row = _reclaim(index, policy, ledger, rows[:distinct])
            ledger.keys[row] = key
            buckets[_probe(buckets, ledger.keys, key)] = row + 1
        if not _in_step(index, row, rows[:distinct]):
            index.positions[row] = distinct
            rows[distinct] = row
            counts[distinct] = 0
            distinct += 1
        counts[index.positions[row]] += 1
        inverse[lookup] = index.positions[row]
    return distinct


@kernel
def _find(buckets: Array, row_keys: Array, keys: Array, rows: Array) -> None:
    for at in range(len(keys)):
        rows[at] = buckets[_probe(buckets, row_keys, keys[at])] - 1


@kernel
def _rehash(buckets: Array, row_keys: Array) -> None:
    for row in range(len(row_keys)):
        buckets[_probe(buckets, row_keys, row_keys[row])] = row + 1


@inline
def _probe(buckets: Array, row_keys: Array, key: int) -> Any:
    """The bucket that holds `key`, or the empty one where it belongs."""
    bucket = home_bucket(key, len(buckets))
    while buckets[bucket] and row_keys[buckets[bucket] - 1] != key:
        bucket = (bucket + 1) & (len(buckets) - 1)
    return bucket


@inline
def _in_step(index: _Index, row: int, step_rows: Array) -> Any:
    return index.positions[row] < len(step_rows) and step_rows[index.positions[row]] == row


@inline
def _reclaim(index: _Index, policy: Any, ledger: Ledger, step_rows: Array) -> Any:
    sweep = index.sweep[0]
    if sweep.lent < len(index.positions):
        sweep.lent += 1
        return sweep.lent - 1
    while True:
        row = sweep.hand
        sweep.hand = row + 1 if row + 1 < sweep.lent else 0
        held = ledger.states[row] & (RESIDENT | IN_PAD | IN_L2)
        if not (held or policy.remembers(row) or _in_step(index, row, step_rows)):
            _erase(index.buckets, ledger.keys, ledger.keys[row])
            return row


@inline
def _erase(buckets: Array, row_keys: Array, key: int) -> None:
    """Delete without a tombstone, by moving back the entries that probed past the gap."""
    mask = len(buckets) - 1
    gap = _probe(buckets, row_keys, key)
    bucket = (gap + 1) & mask
    while buckets[bucket]:
        home = home_bucket(row_keys[buckets[bucket] - 1], len(buckets))
        if (bucket - home) & mask >= (bucket - gap) & mask:
            buckets[gap] = buckets[bucket]
            gap = bucket
        bucket = (bucket + 1) & mask
    buckets[gap] = 0
