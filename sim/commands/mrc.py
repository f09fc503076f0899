"""Miss curves: exact, from a sample of the rows, or forecast for a whole job."""

from sim.config.estimable import job_steps_of, smallest_sampled
from sim.config.sizes import plain_row_bytes
from sim.config.sweep import ladder
from sim.config.warmup import first_scored
from sim.forecast.curve import ANY_SIZE, Curve, JobCurve, job_curve
from sim.forecast.epochs import find_epochs
from sim.forecast.footprint import ENDS
from sim.forecast.trace_forecast import TraceForecast, used_rows
from sim.model.sampling_error import curve_error
from sim.options import DEFAULT_STEP_MS, Mrc
from sim.results.curves import CurveForecast, CurvePoint, Curves, CurveTotals
from sim.results.summary import repetition
from sim.support.cores import cores, in_parallel
from sim.support.ratios import complement
from sim.traces.miss_curve import miss_curves
from sim.traces.trace import Trace
from sim.wording.advice import of_the_reading
from sim.wording.curves import curve_warnings
from sim.wording.scope import reasons_for, reasons_in_words, warmup_warnings
from ssdcache.checks import whole_number

_PRINTED_SIZES = 16


def find_curves(recording: Trace, options: Mrc) -> Curves:
    step_ms = recording.step_time_ms if options.step_time is None else options.step_time
    job_steps = job_steps_of(options, step_ms)
    trace, steps = recording.first_steps(job_steps or recording.steps), job_steps or recording.steps
    epochs = find_epochs(trace) if steps > trace.steps else None
    growth = TraceForecast(trace, job_steps, epochs) if job_steps else None
    own_bytes = plain_row_bytes(trace, options)
    row_bytes = max(own_bytes)
    scored_from = first_scored(steps, options.warmup)
    sizes = [
        whole_number("--cache", size.rows(row_bytes, trace.distinct_rows), 1)
        for size in options.cache or ()
    ]
    counted_from = min(scored_from, trace.steps)
    [recorded], tables = in_parallel(
        lambda by_table: miss_curves(trace, counted_from, by_table=by_table), (False, True), cores()
    )
    whole, used = job_curve(growth, recorded, scored_from), used_rows(trace, growth)
    estimate = bool(trace.sample) or steps > trace.steps

    def point(curve: Curve, cache_rows: int, width: int) -> CurvePoint:
        misses = curve.misses(cache_rows)
        return {
            "cache_rows": cache_rows,
            "unique_misses": misses,
            "hit_rate": complement(misses, curve.uses),
            "approximate": cache_rows < max(curve.largest_step, smallest_sampled(trace.rate)),
            "cache_bytes": cache_rows * width,
            "estimate": estimate,
        }

    def points(curve: Curve, distinct_rows: int, width: int) -> list[CurvePoint]:
        smallest = min(max(curve.largest_step, distinct_rows // 10_000), distinct_rows // 16)
        shown = sizes or ladder(smallest, distinct_rows, _PRINTED_SIZES)
        return [point(curve, size, width) for size in shown]

    curve, cold = points(whole, sum(used), row_bytes), whole.misses(ANY_SIZE)
    mostly_cold = not job_steps and 2 * cold > whole.misses(max(trace.distinct_rows // 10, 1))
    # A cache turns over once twice its rows have been seen.
    too_large = not job_steps and 2 * max(sizes, default=0) > trace.distinct_rows
    totals: CurveTotals = {
        "steps": steps - scored_from,
        "unique_indices": whole.uses,
        "cold_misses": cold,
        "exact_from_rows": None if estimate else whole.largest_step,
        "sampled_rows": len(trace.keys) if trace.sample else None,
        "too_short": too_large or mostly_cold,
    }
    forecast = _forecast(recording, growth, whole, curve, counted_from) if growth else None
    warnings = list(of_the_reading(trace, options.given()))
    warnings += warmup_warnings(steps, options.warmup) if "warmup" in options.given() else ()
    warnings += curve_warnings(totals, mostly_cold, options, step_ms)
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
            table.name: points(
                job_curve(growth, tables[at], scored_from, at), used[at], own_bytes[at]
            )
            for at, table in enumerate(trace.tables)
        },
        totals=totals,
        forecast=forecast,
        warnings=warnings,
        _whole=whole,
    )


def _forecast(
    recording: Trace, growth: TraceForecast, whole: Curve, points: list[CurvePoint], start: int
) -> CurveForecast:
    """Also gives each point its range. The backtest is that of the worst of them."""
    rows = int(growth.distinct_rows().sum())
    figures: CurveForecast = {
        "recorded_steps": recording.steps,
        "job_steps": growth.job_steps,
        "distinct_rows": rows,
        "backtest_error": 0.0,
        "reasons": [],
        "epochs": repetition(growth.epochs, recording),
    }
    if isinstance(whole, JobCurve):
        sizes = [point["cache_rows"] for point in points]
        errors = [curve_error(recording, start, size) if recording.sample else 0 for size in sizes]
        ranges = dict(zip(sizes, map(whole.range, sizes, errors), strict=True))
        for size, point in zip(sizes, points, strict=True):
            # It may miss as little as any smaller cache, and as much as any larger one.
            point["unique_misses_low"] = min(ranges[n][0] for n in sizes if n <= size)
            point["unique_misses_high"] = max(ranges[n][1] for n in sizes if n >= size)
            point["backtest_error"] = whole.uncertainty(size).backtest_error
        worst = max(points, key=lambda point: point["backtest_error"])
        figures["backtest_error"] = worst["backtest_error"]
        figures["reasons"] = list(reasons_for(whole.uncertainty(worst["cache_rows"])))
        low, high = (int(growth.distinct_rows(end, whole.widening(end)).sum()) for end in ENDS)
        figures["distinct_rows_low"], figures["distinct_rows_high"] = (
            min(low, rows),
            max(high, rows),
        )
    return figures
