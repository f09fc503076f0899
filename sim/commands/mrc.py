"""Miss curves: exact, from a sample of the rows, or forecast for a whole job."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sim.config.estimable import job_steps_of, smallest_sampled
from sim.config.sizes import plain_row_bytes
from sim.config.sweep import ladder
from sim.config.warmup import first_scored
from sim.forecast.curve import Curve, JobCurve, job_curve
from sim.forecast.trace_forecast import TraceForecast, used_rows
from sim.options import DEFAULT_STEP_MS, Mrc
from sim.results.documents import document, frame_of
from sim.support.ratios import complement
from sim.support.units import counted, show_share
from sim.traces.miss_curve import miss_curves
from sim.traces.trace import Trace
from sim.wording.scope import ASSUMED_PACE, reasons_for, reasons_in_words, warmup_warnings
from ssdcache.checks import whole_number

if TYPE_CHECKING:
    import pandas as pd

_PRINTED_SIZES = 16
_TRUSTED_SAMPLE = 50_000
_ANY_SIZE = 2**62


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
    forecast: dict[str, Any] | None = None
    """Where the job's length was given. Each point of `curve` then has a range too."""
    _whole: Curve = field(repr=False)

    def misses(self, cache_rows: int) -> int:
        """At any size, not only those in `curve`."""
        return self._whole.misses(whole_number("cache_rows", cache_rows, 0))

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.curve)

    def to_dict(self) -> dict[str, Any]:
        tables = [{"name": name, "curve": curve} for name, curve in self.table_curves.items()]
        parts: dict[str, Any] = {"config": self.config, "totals": self.totals, "curve": self.curve}
        parts |= {"forecast": self.forecast} if self.forecast else {}
        return document(self.trace, **parts, table_curves=tables, warnings=self.warnings)


def find_curves(recording: Trace, options: Mrc) -> Curves:
    step_ms = recording.step_time_ms if options.step_time is None else options.step_time
    job_steps = job_steps_of(options, step_ms)
    trace, steps = recording.first_steps(job_steps or recording.steps), job_steps or recording.steps
    outlook = TraceForecast(trace, job_steps) if job_steps else None
    row_bytes = max(plain_row_bytes(trace, options))
    scored_from = first_scored(steps, options.warmup)
    sizes = [
        whole_number("--cache", size.rows(row_bytes, trace.distinct_rows), 1)
        for size in options.cache or ()
    ]
    counted_from = min(scored_from, trace.steps)
    [recorded] = miss_curves(trace, counted_from, by_table=False)
    tables = miss_curves(trace, counted_from, by_table=True)
    whole, used = job_curve(outlook, recorded, scored_from), used_rows(trace, outlook)
    sampled_rows = len(trace.keys) if trace.sample else None
    estimate = bool(trace.sample) or steps > trace.steps

    def points(curve: Curve, distinct_rows: int) -> list[dict[str, Any]]:
        smallest = min(max(curve.largest_step, distinct_rows // 10_000), distinct_rows // 16)
        return [
            _point(curve, size, trace.rate)
            | {"cache_bytes": size * row_bytes, "estimate": estimate}
            for size in sizes or ladder(smallest, distinct_rows, _PRINTED_SIZES)
        ]

    curve, cold = points(whole, sum(used)), whole.misses(_ANY_SIZE)
    totals = {
        "steps": steps - scored_from,
        "unique_indices": whole.uses,
        "cold_misses": cold,
        "exact_from_rows": None if estimate else whole.largest_step,
        "sampled_rows": sampled_rows,
        # A cache turns over once twice its rows have been seen.
        "too_short": not job_steps and 2 * max(sizes, default=0) > trace.distinct_rows,
    }
    warnings = [*trace.reading.warnings, *warmup_warnings(steps, options.warmup)]
    if sampled_rows and sampled_rows < _TRUSTED_SAMPLE:
        warnings.append(
            f"Only {counted(sampled_rows, 'row')} were sampled; the hit rate is within "
            f"0.01 from {_TRUSTED_SAMPLE:,} on. Raise --sample."
        )
    if not job_steps and 2 * cold > whole.misses(max(trace.distinct_rows // 10, 1)):
        totals["too_short"] = True
        warnings.append(
            "Cold misses dominate: they cap the hit rate at "
            f"{show_share(complement(cold, whole.uses))}, "
            "so a longer trace would show a different curve."
        )
    if options.job_length and step_ms is None:
        warnings.append(ASSUMED_PACE)
    if options.step_time is not None and not options.job_length:
        warnings.append("--step-time changes no miss curve, unless --job-length is given.")
    forecast = _forecast(recording, outlook, whole, curve) if outlook else None
    warnings += reasons_in_words(forecast["reasons"] if forecast else [])
    return Curves(
        trace=recording,
        config={
            "policy": "lru",
            "prefetch": "none",
            "warmup": options.warmup,
            "sample": options.sample,
            "row_bytes": row_bytes,
            "job_steps": job_steps,
            "step_time_ms": step_ms or DEFAULT_STEP_MS if options.job_length else None,
        }
        | trace.reading.options,
        curve=curve,
        table_curves={
            table.name: points(job_curve(outlook, tables[at], scored_from, at), used[at])
            for at, table in enumerate(trace.tables)
        },
        totals=totals,
        forecast=forecast,
        warnings=warnings,
        _whole=whole,
    )


def _point(curve: Curve, cache_rows: int, rate: float) -> dict[str, Any]:
    misses = curve.misses(cache_rows)
    return {
        "cache_rows": cache_rows,
        "unique_misses": misses,
        "hit_rate": complement(misses, curve.uses),
        "approximate": cache_rows < max(curve.largest_step, smallest_sampled(rate)),
    }


def _forecast(
    recording: Trace, outlook: TraceForecast, whole: Curve, points: list[dict[str, Any]]
) -> dict[str, Any]:
    """Also gives each point its range. The backtest is that of the worst of them."""
    rows = int(outlook.distinct_rows().sum())
    figures: dict[str, Any] = {"recorded_steps": recording.steps, "job_steps": outlook.job_steps}
    figures |= {"distinct_rows": rows, "backtest_error": 0.0, "reasons": []}
    if isinstance(whole, JobCurve):
        for point in points:
            size = point["cache_rows"]
            misses = [point["unique_misses"], whole.misses(size, -1), whole.misses(size, 1)]
            point |= {"unique_misses_low": min(misses), "unique_misses_high": max(misses)}
            point["backtest_error"] = whole.uncertainty(size).backtest_error
        worst = max(points, key=lambda point: point["backtest_error"])
        figures["backtest_error"] = worst["backtest_error"]
        figures["reasons"] = list(reasons_for(whole.uncertainty(worst["cache_rows"])))
        cold = whole.misses(_ANY_SIZE)
        figures["distinct_rows_low"] = min(rows + whole.misses(_ANY_SIZE, -1) - cold, rows)
        most = rows + max(whole.misses(_ANY_SIZE, 1) - cold, 0)
        figures["distinct_rows_high"] = min(most, recording.declared_rows or most)
    return figures
