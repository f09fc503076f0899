"""How far a sample's misses may be from the whole trace's."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from sim.config.cache import Cache
from sim.config.setup import Setup
from sim.traces.depths import stack_depths
from sim.traces.trace import Trace
from ssdcache.arrays import Array

_GROUPS = 16
# Student's t for 95%, with one degree of freedom fewer than there are groups.
_STANDARD_ERRORS = 2.13
_misses_by_depth: WeakKeyDictionary[Trace, dict[int, list[Array]]] = WeakKeyDictionary()


def sampling_error(setup: Setup) -> float:
    """As a share of the misses, at 95%: from how sixteen parts of the sample differ under LRU."""
    errors = [0.0]
    for with_l2 in {False, bool(setup.l2_rows)} if setup.caches else ():
        sizes = [cache.cache_rows + cache.l2_rows * with_l2 for cache in setup.caches]
        by_group = _misses(setup, sizes)
        rate, mean = setup.widest.trace.rate, max(by_group.mean(), 1)
        luck = _STANDARD_ERRORS * by_group.std(ddof=1) * math.sqrt((1 - rate) / _GROUPS)
        rounded = [
            size + _rounding(c, setup.spec.set_rows)
            for c, size in zip(setup.caches, sizes, strict=True)
        ]
        errors.append((luck + abs(_misses(setup, rounded).mean() - by_group.mean())) / mean)
    return float(max(errors))


def _rounding(cache: Cache, set_rows: int) -> float:
    """The rows that a cache gains as its miniature is rounded to whole sets."""
    sets = cache.cache_rows * cache.trace.rate / set_rows
    return (round(sets) - sets) * set_rows / cache.trace.rate if sets >= 1 else 0


def _misses(setup: Setup, sizes: Sequence[float]) -> Array:
    misses = np.zeros(_GROUPS)
    for cache, size in zip(setup.caches, sizes, strict=True):
        depth = size * cache.trace.rate / _GROUPS
        for group, curve in enumerate(_curves(cache.trace, setup.scored_from(cache.trace))):
            near = curve[min(int(depth), len(curve) - 1) :][:2]
            misses[group] += near[0] + depth % 1 * (near[-1] - near[0])
    return misses


def _curves(trace: Trace, scored_from: int) -> list[Array]:
    known = _misses_by_depth.setdefault(trace, {})
    if scored_from not in known:
        groups = np.random.default_rng(0).integers(0, _GROUPS, len(trace.keys), np.uint16)
        depths = stack_depths(trace.miniature, scored_from, (groups, _GROUPS))
        known[scored_from] = [d.sum() + d[0] - d.cumsum() for d in depths]
    return known[scored_from]
