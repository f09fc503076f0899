"""Which tables might take less memory wholly resident than they take of the cache."""

import numpy as np

from sim.config.setup import Setup
from sim.config.sizes import table_rows
from sim.traces.trace import Trace
from ssdcache.rows.shape import TAG_BYTES


def resident_rule(trace: Trace, setup: Setup, held_rows: int) -> str | None:
    """A rule for the smallest tables, as many as looks best. Only a simulation can confirm it.

    A table's part of the cache is taken to be its part of the rows that the most steps use.
    """
    hottest = np.argsort(-trace.uses(), kind="stable")[: held_rows * setup.cache.ranks]
    in_cache = np.bincount(trace.row_tables[hottest], minlength=len(trace.tables))
    sizes = np.array(table_rows(trace), float) * setup.table_row_bytes
    savings = (in_cache * (setup.shape.row_bytes + TAG_BYTES) - sizes) * (
        np.array([tier.cached for tier in setup.cache.tiers])
    )
    thresholds, groups = np.unique(sizes, return_inverse=True)
    saved = np.cumsum(np.bincount(groups, savings))
    return f"hbm:0-{int(thresholds[saved.argmax()]) + 1}B:inf" if saved.max() > 0 else None
