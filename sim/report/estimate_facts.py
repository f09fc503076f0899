"""What a forecast or a sample adds to the outline of a run."""

from collections.abc import Iterator

from sim.report.outline import Fact
from sim.report.trace_outline import backtest_fact, job_rows_fact
from sim.results.runs import Run
from sim.results.summary import Extrapolation, Figures, Forecast
from sim.support.units import show_bytes, show_ms, show_number, show_share
from sim.wording.scope import with_range


def estimate_facts(run: Run) -> Iterator[Fact]:
    if run.forecast and run.extrapolation:
        yield from _forecast(run.forecast, run.extrapolation, run.config)
    if sample := run.sample:
        error = show_share(sample.error)
        yield "Sample", f"{sample.sampled_rows:,} rows; misses are within {error}, 19 times in 20"


def range_facts(run: Run) -> Iterator[Fact]:
    names = {"Rows read": "rows_read", "Rows written": "rows_written"} if run.config.drives else {}
    for label, name in (names | {"Waiting": "stall_ms"}).items():
        if any(run.range_of(name) or ()):
            yield label, f"{with_range(run, name, run.totals.steps)} a step"
    if run.totals.ssd_life_days is not None and run.range_of("ssd_life_days"):
        yield "Life, by writes alone", with_range(run, "ssd_life_days")


def _forecast(forecast: Forecast, beyond: Extrapolation, config: Figures) -> Iterator[Fact]:
    for label, rates in (("As recorded", beyond.start), ("At the end", beyond.settled)):
        words = f"{show_number(rates.unique_misses_per_step)} misses"
        if config.drives:
            words += f", {show_number(rates.rows_read_per_step)} reads"
            words += f", {show_number(rates.rows_written_per_step)} writes"
        yield label, f"{words} a step"
    if (step := beyond.fills_at_step) is None:
        yield "L1 fills", "not before the job ends"
    else:
        after = f", after {show_ms(step * config.step_time_ms)}" if config.step_time_ms else ""
        yield "L1 fills", f"at step {step:,}{after}"
    yield job_rows_fact(forecast.distinct_rows)
    if forecast.store_bytes and forecast.store_bytes.best:
        best, low, high = (show_bytes(size, decimal=True) for size in forecast.store_bytes)
        size = best if low == high else f"{best} ({low} to {high})"
        yield "Store", f"{size}, with room for compaction"
    yield backtest_fact(forecast.backtest_error, beyond.epochs)
