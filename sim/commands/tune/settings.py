"""A setup in the terms of FBGEMM and TorchRec, under their names and with their rounding."""

from typing import Any

import numpy as np

from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.traces.miss_curve import miss_curves
from sim.traces.trace import Trace

# TorchRec's bins span a table's whole height, and must be fine where the trace's rows lie.
_FEWEST_BINS, _BINS_FOR_THE_TRACE, _MOST_BINS = 1000, 200, 100_000


def settings(sweep: Sweep, setup: Setup) -> dict[str, Any]:
    """`caches` has each one's. Beside it stand those of the largest."""
    caches: list[dict[str, Any]] = [{}] * len(setup.caches)
    for numbers in sweep.layout(setup).units:
        unit = [setup.caches[number] for number in numbers]
        for number, cache in zip(numbers, unit, strict=True):
            own = setup.stack.settings(cache, unit, setup)
            caches[number] = {"rank": cache.rank, "tables": cache.table_names(), **own}
    sizes = [(cache.cache_rows * cache.row_bytes, cache.height) for cache in setup.caches]
    largest = caches[sizes.index(max(sizes))] if caches else {"fbgemm": {}, "torchrec": {}}
    return {
        "fbgemm_class": setup.stack.fbgemm_class,
        "fbgemm": largest["fbgemm"],
        "torchrec": largest["torchrec"],
        "caches": caches,
        "note": "--export-torchrec FILE.py writes all this as a module."
        if setup.stack.kernel
        else "TorchRec splits a rank's tables among caches: for its job, use --stack torchrec-ssd.",
        "fbgemm_lacks": setup.fbgemm_gaps(),
    }


def offload_stats(trace: Trace) -> dict[str, dict[str, Any]]:
    """For each table, the arguments of TorchRec's `EmbeddingOffloadStats`.

    First touches go into the last bin, where they miss at every size short of the whole table.
    """
    tables = {}
    for table, curve in zip(trace.tables, miss_curves(trace, 0, by_table=True), strict=True):
        height, reuses = max(table.height, 1), curve.depths[1:]
        wanted = max(_BINS_FOR_THE_TRACE * height // max(table.distinct_rows, 1), _FEWEST_BINS)
        bins = min(height, wanted, _MOST_BINS)
        depths = np.minimum(np.arange(len(reuses)) / trace.rate, height - 1).astype(np.int64)
        counts = np.rint(np.bincount(depths * bins // height, reuses, bins) / trace.rate).astype(
            np.int64
        )
        counts[-1] += round(curve.depths[0] / trace.rate)
        # A sample's luck with hot rows is made good where they lie.
        counts[0] = max(counts[0] + curve.uses - counts.sum(), 0)
        miss_rates = 1 - np.cumsum(counts) / counts.sum() if counts.any() else np.ones(1)
        tables[table.name] = {
            "cacheability": float(miss_rates.mean()),
            "expected_lookups": round(curve.uses / trace.steps),
            "mrc_hist_counts": counts.tolist(),
            "height": height,
        }
    return tables
