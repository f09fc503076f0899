"""A setup in the terms of the software that builds it, under its names and with its rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sim.config.stacks.stack import CacheSettings
from sim.layout.layout import Layout
from sim.traces.miss_curve import miss_curves
from sim.traces.trace import Trace

# TorchRec's bins span a table's whole height, and must be fine where the trace's rows lie.
_FEWEST_BINS, _BINS_FOR_THE_TRACE, _MOST_BINS = 1000, 200, 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Those for a software hold only if it lacks nothing."""

    caches: list[CacheSettings]
    resident: list[str]  # the tables that lie wholly in HBM, and must be kept out of the caches
    fbgemm_class: str
    fbgemm_lacks: list[str]
    library_lacks: list[str] | None  # None for a stack of TorchRec's
    note: str


def settings_of(layout: Layout) -> Settings:
    stack, caches = layout.stack, dict[int, CacheSettings]()
    for numbers in layout.units:
        unit = [layout.caches[number] for number in numbers]
        caches |= {number: stack.settings(layout.caches[number], unit) for number in numbers}
    return Settings(
        caches=[caches[number] for number in sorted(caches)],
        resident=list(dict.fromkeys(n for each in layout.resident for n in each.table_names())),
        fbgemm_class=stack.fbgemm_class,
        fbgemm_lacks=stack.fbgemm_gaps(layout.caches),
        library_lacks=None if stack.kernel else stack.own_gaps(layout.caches),
        note="--export-torchrec FILE.py writes all this as a module."
        if stack.kernel
        else "TorchRec splits a rank's tables among caches: for its job, use --stack torchrec-ssd.",
    )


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
