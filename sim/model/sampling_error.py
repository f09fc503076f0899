"""How far a sample's misses may be from the whole trace's."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.traces.depths import stack_depths
from sim.traces.trace import Trace
from ssdcache.arrays import Array

_GROUPS = 16
# Student's t for 95%, with one degree of freedom fewer than there are groups.
_STANDARD_ERRORS = 2.13
_misses_by_depth: WeakKeyDictionary[Trace, dict[int, list[Array]]] = WeakKeyDictionary()


def sampling_error(parts: TraceParts, layout: Layout) -> float:
    """As a share of the misses, at 95%: from how sixteen parts of the sample differ under LRU."""
    caches, rate, set_rows = layout.caches, parts.trace.rate, layout.stack.scheme.spec.set_rows
    curves = [_curves(parts.of(cache.spans, layout.steps), layout.scored_from) for cache in caches]
    errors = [0.0]
    for with_l2 in {False, bool(layout.l2_rows)}:
        sizes = [cache.cache_rows + (cache.l2_rows if with_l2 else 0) for cache in caches]
        rounded = [
            size + _rounding(cache.cache_rows, set_rows, rate)
            for cache, size in zip(caches, sizes, strict=True)
        ]
        errors.append(_error(curves, sizes, rounded, rate))
    return max(errors)


def curve_error(trace: Trace, scored_from: int, cache_rows: int) -> float:
    """The same, for one point of a miss curve."""
    return _error([_curves(trace, scored_from)], [cache_rows], [cache_rows], trace.rate)


def _error(
    curves: Sequence[list[Array]], sizes: Sequence[float], rounded: Sequence[float], rate: float
) -> float:
    by_group = _misses(curves, sizes, rate)
    noise = _STANDARD_ERRORS * by_group.std(ddof=1) * math.sqrt((1 - rate) / _GROUPS)
    bias = abs(_misses(curves, rounded, rate).mean() - by_group.mean())
    return float((noise + bias) / max(by_group.mean(), 1))


def _rounding(cache_rows: int, set_rows: int, rate: float) -> float:
    """The rows that a cache gains as its miniature is rounded to whole sets."""
    sets = cache_rows * rate / set_rows
    return (round(sets) - sets) * set_rows / rate if sets >= 1 else 0


def _misses(curves: Sequence[list[Array]], sizes: Sequence[float], rate: float) -> Array:
    misses = np.zeros(_GROUPS)
    for of_cache, size in zip(curves, sizes, strict=True):
        depth = size * rate / _GROUPS
        for group, curve in enumerate(of_cache):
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
