"""Which tables might take less memory wholly resident than they take of the cache."""

import numpy as np

from sim.config.placement import Rule, smaller_in_hbm
from sim.layout.layout import Layout
from sim.traces.trace import Trace
from ssdcache.rows.shape import TAG_BYTES


def resident_rule(trace: Trace, layout: Layout) -> Rule | None:
    """A rule for the smallest tables, as many as looks best. Only a simulation can confirm it.

    A table's part of the cache is taken to be its part of the rows that the most steps use.
    """
    held = min(round(layout.cache_rows * layout.hardware.ranks * trace.rate), len(trace.keys) - 1)
    hottest = np.argpartition(-trace.uses(), held)[:held]
    in_cache = np.bincount(trace.row_tables[hottest], minlength=len(trace.tables)) / trace.rate
    sizes, cached_bytes = np.zeros((2, len(trace.tables)))
    for cache in layout.caches:
        for part in cache.parts:
            table = part.span.table
            sizes[table] += part.rows * layout.stack.resident_row_bytes(part.shape)
            # The columns of a table add up, and its blocks of rows do not.
            cached_bytes[table] += (cache.row_bytes + TAG_BYTES) * (part.span.first_row == 0)
    thresholds, groups = np.unique(sizes, return_inverse=True)
    saved = np.cumsum(np.bincount(groups, in_cache * cached_bytes - sizes))
    return smaller_in_hbm(int(thresholds[saved.argmax()]) + 1) if saved.max() > 0 else None
