"""From the keys of a live step to the small row numbers that the planner works on.

Numbers are lent. When one is needed, a hand sweeps on to the next whose row the cache has
forgotten, so memory follows the capacity and not the range of the keys. For a policy that does not
declare its ghosts, a key keeps its number for good.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import home_bucket, power_of_two
from ssdcache.jit.intrinsics import FAR_AHEAD, prefetch
from ssdcache.jit.scalars import scalars
from ssdcache.planner.ledger import IN_L2, IN_PAD, RESIDENT, Ledger
from ssdcache.planner.planner import Planner

_LAST_POSITION = 2**32 - 1


class StepLookups(NamedTuple):
    """A step's lookups."""

    rows: Array  # distinct, by first appearance
    counts: Array  # the lookups of each
    inverse: Array  # for each lookup, its position in `rows`
    keys: Array | None = None  # of `rows`, where they are at hand


class _Index(NamedTuple):
    buckets: Array  # linear probing; a row + 1, or 0
    # By row: its position in the last step that used it, plus that step's base. Each step's base
    # is above all earlier entries, so one comparison tells whether a row is in the step.
    positions: Array
    sweep: Array


class Directory:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.clear()

    def clear(self) -> None:
        """Along with its planner."""
        self._index = _Index(
            np.zeros(1, np.uint32), np.zeros(0, np.uint32), scalars("hand", "lent")
        )
        self._base = 1

    def resolve(self, keys: Array) -> StepLookups:
        """Deduplicate a step. It must be planned before the next call."""
        self._reserve(len(keys))
        if self._base + len(keys) > _LAST_POSITION:
            self._index.positions[:], self._base = 0, 1
        rows, inverse = (np.empty(len(keys), np.uint32) for _ in range(2))
        counts, firsts = np.zeros(len(keys), np.uint32), np.empty_like(keys)
        state, out = self._planner.state, StepLookups(rows, counts, inverse, firsts)
        distinct = _resolve(self._index, state.policy, state.ledger, keys, self._base, out)
        self._base += distinct
        return StepLookups(rows[:distinct], counts[:distinct], inverse, firsts[:distinct])

    def rows_of(self, keys: Array) -> Array:
        return self.resolve(keys).rows

    def find(self, keys: Array) -> Array:
        """The rows of those keys, or -1 where the directory has none."""
        rows = np.empty(len(keys), np.int64)
        _find(self._index.buckets, self._planner.keys, keys, rows)
        return rows

    def _reserve(self, lookups: int) -> None:
        planner = self._planner
        needed = planner.capacity * (1 + (planner.ghosts or 0)) + planner.l2.capacity
        needed += planner.tally("pad_rows") + int(planner.view.ends["rows"][0]) + lookups
        if planner.ghosts is None:
            needed = max(needed, int(self._index.sweep["lent"][0]) + lookups)
        # The slack bounds the sweep: at least one number in nine is free.
        if len(self._index.positions) >= needed + needed // 8:
            return
        rows = needed + needed // 3 + 1
        planner.grow(rows)
        buckets = np.zeros(power_of_two(2 * rows), np.uint32)
        self._index = _Index(buckets, np.zeros(rows, np.uint32), self._index.sweep)
        _rehash(buckets, planner.keys[: self._index.sweep["lent"][0]])


def positions_among(distinct: Array, keys: Array) -> Array:
    """Where each of `keys` is in `distinct`, or -1."""
    buckets = np.zeros(power_of_two(4 * len(distinct) + 1), np.uint32)
    positions = np.empty(len(keys), np.int64)
    _rehash(buckets, distinct)
    _find(buckets, distinct, keys, positions)
    return positions


@kernel
def _resolve(index: _Index, policy: Any, ledger: Ledger, keys: Array, base: int, out: Any) -> int:
    buckets, mask, last = index.buckets, len(index.buckets) - 1, len(keys) - 1
    # A bucket names the row whose key must be compared, so the two are asked for in stages.
    homes = out.inverse  # each is used before its lookup's turn overwrites it
    for lookup in range(len(keys)):
        homes[lookup] = home_bucket(keys[lookup], len(buckets))
    distinct = 0
    for lookup in range(len(keys)):
        prefetch(buckets, homes[np.uint64(min(lookup + 2 * FAR_AHEAD, last))])
        soon = homes[np.uint64(min(lookup + FAR_AHEAD, last))]
        for likely in (buckets[soon], buckets[np.uint64((soon + 1) & mask)]):
            prefetch(ledger.keys, likely - 1)
            prefetch(index.positions, likely - 1)
        key = keys[lookup]
        row = buckets[_probe(buckets, ledger.keys, key)] - 1
        if row < 0:
            row = _reclaim(index, policy, ledger, base)
            ledger.keys[row] = key
            buckets[_probe(buckets, ledger.keys, key)] = row + 1
        # Without a branch: whether a key repeats cannot be predicted.
        seen = index.positions[np.uint64(row)] - base
        position = min(np.uint64(seen), np.uint64(distinct))
        out.rows[np.uint64(distinct)], out.keys[np.uint64(distinct)] = row, key
        distinct += seen < 0
        index.positions[np.uint64(row)] = base + np.int64(position)
        out.inverse[lookup] = position
    for lookup in range(len(keys)):
        out.counts[out.inverse[lookup]] += 1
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
def _reclaim(index: _Index, policy: Any, ledger: Ledger, base: int) -> Any:
    sweep = index.sweep[0]
    if sweep.lent < len(index.positions):
        sweep.lent += 1
        return sweep.lent - 1
    while True:
        row = sweep.hand
        sweep.hand = row + 1 if row + 1 < sweep.lent else 0
        held = ledger.states[row] & (RESIDENT | IN_PAD | IN_L2) or ledger.coming.wants(row)
        if not (held or policy.remembers(row) or index.positions[row] >= base):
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
