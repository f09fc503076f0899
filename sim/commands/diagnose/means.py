"""The figures of a mean step: over a cache's windows, and over a job's caches."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sim.results.diagnosis import FIGURES, LoggedCache, is_time
from sim.results.summary import Figures
from sim.support.ratios import complement, ratio
from ssdcache.arrays import Array


def means(windows: Array) -> Figures:
    """For a step, each over the windows that logged it."""
    figures: dict[str, Any] = {}
    for name in FIGURES:
        known = ~np.isnan(windows[name])
        weights = windows["steps"].astype(float)
        weights *= np.nan_to_num(windows["unique_misses"]) if name == "l2_hit_rate" else 1
        figures[name] = ratio(
            float(windows[name][known] @ weights[known]), float(weights[known].sum())
        )
    return _with_hit_rate(figures)


def by_rank(caches: Iterable[LoggedCache]) -> list[list[LoggedCache]]:
    """A cache whose rank is not known is taken to be alone on it."""
    ranks: defaultdict[object, list[LoggedCache]] = defaultdict(list)
    for cache in caches:
        ranks[cache if cache.rank is None else (cache.rank, cache.stack)].append(cache)
    return list(ranks.values())


def combined(
    caches: Iterable[LoggedCache],
    figures_of: Callable[[LoggedCache], Figures] = lambda cache: cache.recent,
) -> Figures:
    """As in a simulation, counts are summed, and times are those of the slowest rank."""
    ranks = [list(map(figures_of, own)) for own in by_rank(caches)]
    figures: dict[str, Any] = {}
    for name in FIGURES:
        known = ([each[name] for each in own if each[name] is not None] for own in ranks)
        sums = [max(own) if name == "period_ms" else sum(own) for own in known if own]
        figures[name] = (max(sums) if is_time(name) else sum(sums)) if sums else None
    with_l2 = [each for own in ranks for each in own if each.l2_hit_rate is not None]
    hits = sum(each.l2_hit_rate * each.unique_misses for each in with_l2)
    figures["l2_hit_rate"] = ratio(hits, sum(each.unique_misses for each in with_l2))
    return _with_hit_rate(figures)


def _with_hit_rate(figures: dict[str, Any]) -> Figures:
    hit_rate = complement(figures["unique_misses"] or 0, figures["unique_indices"] or 0)
    return Figures(figures | {"hit_rate": hit_rate})
