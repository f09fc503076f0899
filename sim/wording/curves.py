"""What a miss curve shows, and how it could mislead."""

from collections.abc import Iterator

from sim.options import Mrc
from sim.results.curves import Curves, CurveTotals
from sim.support.ratios import complement
from sim.support.units import counted, show_share, show_size
from sim.wording.scope import ASSUMED_PACE, forecast_hint, job_in_words

_TRUSTED_SAMPLE = 50_000


def curves_scope(curves: Curves) -> str:
    if curves.totals["too_short"]:
        return f"The trace is too short for the larger sizes. {forecast_hint()} "
    if forecast := curves.forecast:
        steps, step_ms = forecast["job_steps"], curves.config["step_time_ms"] or 0
        return f"{job_in_words(curves.trace.steps, steps, step_ms, forecast['epochs'])}. "
    return ""


def curves_verdict(curves: Curves, of_a_job: bool) -> str:
    """It names the smallest size that has nine in ten of the largest one's hits."""
    most = curves.curve[-1]["hit_rate"] or 0
    point = next(point for point in curves.curve if (point["hit_rate"] or 0) >= 0.9 * most)
    size = show_size(point["cache_bytes"], point["cache_rows"])
    return (
        f"{curves_scope(curves)}An LRU cache of {size} hits "
        f"{show_share(point['hit_rate'])} of rows. "
        "Even a cache without limit misses each row once, and so hits "
        f"{_best_hit_rate(curves.totals)} of this {'job' if of_a_job else 'trace'}'s rows."
    )


def curve_warnings(
    totals: CurveTotals, mostly_cold: bool, options: Mrc, step_ms: float | None
) -> Iterator[str]:
    if (sampled_rows := totals["sampled_rows"]) and sampled_rows < _TRUSTED_SAMPLE:
        yield (
            f"Only {counted(sampled_rows, 'row')} were sampled; the hit rate is within "
            f"0.01 from {_TRUSTED_SAMPLE:,} on. Raise --sample."
        )
    if mostly_cold:
        yield (
            f"Cold misses dominate: they cap the hit rate at {_best_hit_rate(totals)}. "
            "Size from a longer trace, or from a forecast."
        )
    if options.job_length and step_ms is None:
        yield ASSUMED_PACE
    if options.step_time is not None and not options.job_length:
        yield "--step-time changes no miss curve, unless --job-length is given."


def _best_hit_rate(totals: CurveTotals) -> str:
    return show_share(complement(totals["cold_misses"], totals["unique_indices"]))
