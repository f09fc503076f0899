"""Which tables might take less memory wholly resident than they take of the cache."""

import numpy as np

from sim.config.setup import Setup
from sim.config.sizes import stored_rows
from sim.traces.trace import Trace
from ssdcache.rows.shape import TAG_BYTES


def resident_rule(trace: Trace, setup: Setup, held_rows: int) -> str | None:
    """A rule for the smallest tables, as many as looks best. Only a simulation can confirm it.

    A table's part of the cache is taken to be its part of the rows that the most steps use.
    """
    hottest = np.argsort(-trace.uses(), kind="stable")[: held_rows * setup.ranks]
    in_cache = np.bincount(trace.row_tables[hottest], minlength=len(trace.tables))
    own_bytes, cached_bytes = np.zeros((2, len(trace.tables)))
    for cache in setup.caches:
        for part in cache.parts:
            # The columns of a table add up, and its blocks of rows do not.
            if part.span.first_row == 0:
                own_bytes[part.span.table] += part.row_bytes
                cached_bytes[part.span.table] += cache.row_bytes + TAG_BYTES
    sizes = np.array(list(map(stored_rows, trace.tables))) * own_bytes
    thresholds, groups = np.unique(sizes, return_inverse=True)
    saved = np.cumsum(np.bincount(groups, in_cache * cached_bytes - sizes))
    return f"hbm:0-{int(thresholds[saved.argmax()]) + 1}B:inf" if saved.max() > 0 else None
