"""A setup in the terms of FBGEMM and TorchRec, under their names and with their rounding."""

import math
from typing import Any

import numpy as np

from sim.commands.mrc.curve import miss_curves
from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.model import memory
from sim.traces.trace import Trace
from ssdcache.rows.shape import ELEMENT_BYTES

_WAYS = 32
_HISTOGRAM_BINS = 1000


def settings(sweep: Sweep, setup: Setup) -> dict[str, Any]:
    """Each is rounded up, so that after its owner has rounded it down the cache is still enough."""
    sets = -(-setup.cache.cache_rows // _WAYS)
    l2_gib, pipelined = memory.fbgemm_l2_gib(setup), setup.cache.prefetch.depth > 0
    load_factor = None
    local_rows = [
        sum(table.height for table in trace.tables) for trace in sweep.cached_traces(setup)
    ]
    if sweep.trace.declared_rows is not None and any(local_rows):
        # One factor serves all ranks, so the one with fewest rows sets it; the cap trims others.
        exact = (sets * _WAYS + 0.5) / min(filter(None, local_rows))
        scale = 10 ** (5 - math.floor(math.log10(exact)))
        load_factor = min(math.ceil(exact * scale) / scale, 1.0)
    weights_bytes = sets * _WAYS * setup.shape.dim * ELEMENT_BYTES[setup.shape.dtype]
    return {
        "fbgemm": {"cache_sets": sets, "l2_cache_size": l2_gib, "prefetch_pipeline": pipelined},
        "torchrec": {
            "load_factor": load_factor,
            "max_l1_cache_size": -(-weights_bytes // 2**20),
            "l2_cache_size": l2_gib,
            "prefetch_pipeline": pipelined,
        },
        "fbgemm_lacks": setup.cache.fbgemm_gaps(),
    }


def offload_stats(trace: Trace) -> dict[str, dict[str, Any]]:
    """For each table, the arguments of TorchRec's `EmbeddingOffloadStats`.

    Its histogram has no place for cold misses, so they are left out.
    """
    tables = {}
    for table, curve in zip(trace.tables, miss_curves(trace, 0, by_table=True), strict=True):
        height, reuses = max(table.height, 1), curve.depths.counts[1:]
        bins = min(height, _HISTOGRAM_BINS)
        counts = np.bincount(np.arange(len(reuses)) * bins // height, reuses, bins).astype(np.int64)
        miss_rates = 1 - np.cumsum(counts) / counts.sum() if counts.any() else np.ones(1)
        tables[table.name] = {
            "cacheability": float(miss_rates.mean()),
            "expected_lookups": round(curve.uses / trace.steps),
            "mrc_hist_counts": counts.tolist(),
            "height": height,
        }
    return tables
