"""What a forecast or a sample adds to the outline of a run."""

from collections.abc import Iterator

from sim.model.scope import range_of, with_range
from sim.report.outline import Fact
from sim.report.trace_outline import backtest_fact, job_rows_fact
from sim.results import Run
from sim.support.units import show_bytes, show_ms, show_number, show_share


def is_forecast(run: Run) -> bool:
    return "settled" in run.details.get("forecast", {})


def estimate_facts(run: Run) -> Iterator[Fact]:
    if is_forecast(run):
        yield from _forecast(run)
    if sample := run.details.get("sample"):
        error = show_share(sample["error"])
        yield (
            "Sample",
            f"{sample['sampled_rows']:,} rows; misses are within {error}, 19 times in 20",
        )


def range_facts(run: Run) -> Iterator[Fact]:
    names = {"Rows read": "rows_read", "Rows written": "rows_written"} if run.config.drives else {}
    names |= {"Waiting": "stall_ms", "Life, by writes alone": "ssd_life_days"}
    for label, name in names.items():
        if run.totals[name] is not None and range_of(run.details, name):
            yield label, with_range(run.totals, run.details, name)


def _forecast(run: Run) -> Iterator[Fact]:
    forecast, config = run.details.forecast, run.config
    names = {"unique_misses": "misses"}
    names |= {"rows_read": "reads", "rows_written": "writes"} if config.drives else {}
    for label, when in (("As recorded", "start"), ("At the end", "settled")):
        rates = (f"{show_number(forecast[when][f'{n}_per_step'])} {w}" for n, w in names.items())
        yield label, f"{', '.join(rates)} a step"
    if (step := forecast["fills_at_step"]) is None:
        yield "L1 fills", "not before the job ends"
    else:
        after = f", after {show_ms(step * config.step_time_ms)}" * bool(config.step_time_ms)
        yield "L1 fills", f"at step {step:,}{after}"
    yield job_rows_fact(forecast)
    if forecast["store_bytes"]:
        best, low, high = (
            show_bytes(forecast[f"store_bytes{end}"], decimal=True) for end in ("", "_low", "_high")
        )
        yield "Store", f"{best}{f' ({low} to {high})' * (low != high)}, with room for compaction"
    yield backtest_fact(forecast)
