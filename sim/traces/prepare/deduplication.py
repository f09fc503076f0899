"""Finds each step's distinct IDs. It needs no other step, and no other table."""

from typing import Any, NamedTuple

import numpy as np

from sim.traces.prepare.block import Steps
from sim.traces.sampling import kept_ids
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import power_of_two
from ssdcache.jit.intrinsics import AHEAD, prefetch, trailing_zeros

MAX_STEP_LOOKUPS = 2**31
_HALF = np.uint64(32)


class Distinct(NamedTuple):
    """One table's IDs: step i has `ids[bounds[i]:bounds[i + 1]]`, by first appearance."""

    ids: Array
    counts: Array
    bounds: Array
    # The rest are of all its IDs, even where those above are a sample.
    lookup_bounds: Array
    row_bounds: Array
    lowest: int
    highest: int


def deduplicate(table: str, features: list[Steps], rate: float | None) -> Distinct:
    ids, bounds = _joined(features)
    if len(ids) > MAX_STEP_LOOKUPS:
        raise InputError(f"a step may have at most {MAX_STEP_LOOKUPS:,} lookups of one table")
    counts, ends = np.empty(len(ids), np.uint32), np.zeros(len(bounds), np.int64)
    lowest, highest = 0, int(ids.view(np.uint64).max(initial=0))
    if highest < len(ids):
        _by_tally(ids, bounds, np.zeros(highest + 1, np.uint32), counts, ends)
    else:
        # The emptier it is, the fewer probes are mispredicted, until it outgrows the caches.
        most = int((bounds[1:] - bounds[:-1]).max(initial=1))
        places = np.zeros(power_of_two(max(min(8 * most, 2**20), 2 * most)), np.uint32)
        _by_hash(ids, bounds, places, counts, ends)
    ids, counts, row_bounds = ids[: ends[-1]], counts[: ends[-1]], ends
    if not 0 < highest < 2**63:
        lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=-1))
    if rate:
        kept = kept_ids(table, ids, rate)
        ids, counts, ends = ids[kept], counts[kept], kept.searchsorted(ends)
    elif 2 * len(ids) < bounds[-1]:
        # This frees the long arrays for the next table, while the processor still caches them.
        ids, counts = ids.copy(), counts.copy()
    return Distinct(ids, counts, ends, bounds, row_bounds, lowest, highest)


def _joined(features: list[Steps]) -> tuple[Array, Array]:
    """A copy. Features that share a table come one after the other within each step."""
    ids = np.concatenate([part for feature in features for part in feature.parts])
    if len(features) == 1:
        return ids, features[0].bounds
    numbers = np.arange(len(features[0].bounds) - 1)
    steps = np.concatenate([np.repeat(numbers, np.diff(bounds)) for _, bounds in features])
    return ids[np.argsort(steps, kind="stable")], np.sum([each.bounds for each in features], axis=0)


@inline
def short_hash(wanted: int) -> Any:
    """Kernels find these in a loop of their own, which no mispredicted probe interrupts."""
    word = np.uint64(wanted) * np.uint64(0xFF51AFD7ED558CCD)
    word = (word ^ word >> _HALF) * np.uint64(0xC4CEB9FE1A85EC53)
    return np.uint32(word >> _HALF)


@inline
def first_bucket(hashed: Any, table: Array) -> Any:
    """By the hash's top bits, so that a larger table is filled from front to back."""
    return np.uint64(hashed) << _HALF >> np.uint64(64 - trailing_zeros(len(table)))


# Both kernels move the distinct IDs to the front of `ids`. Whether an ID is repeated is
# unpredictable, so neither branches on that.


@kernel
def _by_tally(ids: Array, bounds: Array, tally: Array, counts: Array, ends: Array) -> None:
    """For IDs so small that each has a place in `tally`, which is all zeros between steps."""
    written = np.uint64(0)
    for step in range(len(bounds) - 1):
        first, start, stop = written, np.uint64(bounds[step]), np.uint64(bounds[step + 1])
        for at in range(start, stop):
            wanted = np.uint64(ids[at])
            earlier = tally[wanted]
            counts[at], tally[wanted] = earlier, earlier + 1
        for at in range(start, stop):
            is_first = counts[at] == 0
            ids[written] = ids[at]
            written += np.uint64(is_first)
        for at in range(first, written):
            wanted = np.uint64(ids[at])
            counts[at], tally[wanted] = tally[wanted], 0
        ends[step + 1] = written


@kernel
def _by_hash(ids: Array, bounds: Array, places: Array, counts: Array, ends: Array) -> None:
    """`places` has one more than where each ID was written. Earlier steps' count as empty."""
    one, written = np.uint64(1), np.uint64(0)
    mask = np.uint64(len(places) - 1)
    for at in range(len(ids)):
        counts[at] = short_hash(ids[at])
    for step in range(len(bounds) - 1):
        first, stop = written, np.uint64(bounds[step + 1])
        for at in range(np.uint64(bounds[step]), stop):
            prefetch(places, first_bucket(counts[min(at + np.uint64(AHEAD), stop - one)], places))
            wanted, bucket = ids[at], first_bucket(counts[at], places)
            ids[written], counts[written] = wanted, 0
            while True:
                place = places[bucket] - one if places[bucket] > first else written
                if ids[place] == wanted:
                    break
                bucket = (bucket + one) & mask
            counts[place] += 1
            places[bucket] = place + one
            written += np.uint64(place == written)
        ends[step + 1] = written
