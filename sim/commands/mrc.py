"""Miss curves, exact or from a sample of the rows."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sim.config.sizes import plain_row_bytes
from sim.config.sweep import ladder
from sim.config.warmup import first_scored, warmup_warnings
from sim.options import Mrc
from sim.results import document, frame_of
from sim.support.ratios import complement
from sim.support.units import counted, show_share
from sim.traces.miss_curve import MissCurve, miss_curves
from sim.traces.subset import subset
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.checks import whole_number
from ssdcache.jit.hashing import mix

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_SIZES = 16
_TRUSTED_SAMPLE = 50_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Curves:
    """What `mrc` returns. A point has `cache_rows`, `unique_misses`, `hit_rate`, `approximate`."""

    trace: Trace
    config: dict[str, Any]
    curve: list[dict[str, Any]]
    table_curves: dict[str, list[dict[str, Any]]]
    """For each table, as if it had a cache to itself."""
    totals: dict[str, Any]
    warnings: list[str]
    _whole: MissCurve = field(repr=False)

    def misses(self, cache_rows: int) -> int:
        """At any size, not only those in `curve`."""
        return self._whole.misses(whole_number("cache_rows", cache_rows, 0))

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.curve)

    def to_dict(self) -> dict[str, Any]:
        tables = [{"name": name, "curve": curve} for name, curve in self.table_curves.items()]
        parts = {"config": self.config, "totals": self.totals, "curve": self.curve}
        return document(self.trace, runs=[], **parts, table_curves=tables, warnings=self.warnings)


def find_curves(trace: Trace, options: Mrc) -> Curves:
    row_bytes = max(plain_row_bytes(trace, options))
    scored_from = first_scored(trace.steps, options.warmup)
    sizes = [
        whole_number("--cache", size.rows(row_bytes, trace.distinct_rows), 1)
        for size in options.cache or ()
    ]
    sample = None if options.sample is None else _sample(trace, options.sample)
    [whole] = miss_curves(trace, scored_from, by_table=False, sample=sample)
    tables = miss_curves(trace, scored_from, by_table=True, sample=sample)

    def points(curve: MissCurve, distinct_rows: int) -> list[dict[str, Any]]:
        smallest = min(max(curve.largest_step, distinct_rows // 10_000), distinct_rows // 16)
        return [
            curve.point(size) | {"cache_bytes": size * row_bytes, "estimate": sample is not None}
            for size in sizes or ladder(smallest, distinct_rows, _PRINTED_SIZES)
        ]

    warnings = [*trace.reading.warnings, *warmup_warnings(trace.steps, options.warmup)]
    sampled_rows = sample[0].distinct_rows if sample else None
    if sampled_rows is not None and sampled_rows < min(_TRUSTED_SAMPLE, trace.distinct_rows):
        warnings.append(
            f"Only {counted(sampled_rows, 'row')} were sampled; the hit rate is within 0.01 "
            f"from {_TRUSTED_SAMPLE:,} on. Raise --sample."
        )
    cold = whole.misses(2**62)
    if 2 * cold > whole.misses(max(trace.distinct_rows // 10, 1)):
        warnings.append(
            "Cold misses dominate: they cap the hit rate at "
            f"{show_share(complement(cold, whole.uses))}, "
            "so a longer trace would show a different curve."
        )
    return Curves(
        trace=trace,
        config={
            "policy": "lru",
            "prefetch": "none",
            "warmup": options.warmup,
            "sample": options.sample,
            "row_bytes": row_bytes,
        }
        | trace.reading.options,
        curve=points(whole, trace.distinct_rows),
        table_curves={
            t.name: points(c, t.distinct_rows) for t, c in zip(trace.tables, tables, strict=True)
        },
        totals={
            "steps": trace.steps - scored_from,
            "unique_indices": whole.uses,
            "cold_misses": cold,
            "exact_from_rows": None if sample else whole.largest_step,
            "sampled_rows": sampled_rows,
        },
        warnings=warnings,
        _whole=whole,
    )


def _sample(trace: Trace, rate: float) -> tuple[Trace, Array]:
    """Rows are kept by hash at `rate`; those hotter than average, in proportion more often.

    Every kept row then stands for about as many uses, so none can tilt the curve by its luck.
    """
    heat = np.maximum(trace.uses() * (trace.distinct_rows / len(trace.rows)), 1)
    weights = np.maximum(np.rint(1 / (rate * heat)), 1).astype(np.uint64)
    keep = mix(trace.keys.astype(np.uint64) + np.uint64(1)) % weights == 0
    return subset(trace, keep), weights[keep]
