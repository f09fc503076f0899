"""What an answer is about, and how sure it is. Every verdict opens with this."""

from collections.abc import Iterator, Sequence

from sim.config.setup import Workload
from sim.config.stacks.stack import Stack
from sim.config.warmup import first_scored
from sim.forecast.uncertainty import Uncertainty
from sim.model.steady import MIN_STEADY_STEPS
from sim.results.summary import Repetition, Summary
from sim.support.units import counted, show_ms, show_share
from sim.totals import show

ASSUMED_PACE = "--job-length goes by the step time, which is only assumed; give --step-time."
_NOTABLE = 0.1  # the logarithm of a factor


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def scope(summary: Summary, step_ms: float) -> str:
    too_short = ""
    if summary.totals.too_short:
        why = "most of it passes while the cache fills"
        if (steady := summary.totals.steady_steps) < MIN_STEADY_STEPS:
            when = f"{counted(steady, 'step')} after" if steady else "before"
            why = f"it ends {when} the cache has settled"
        hint = forecast_hint(bool(summary.replay))
        too_short = f"The trace is too short for this size: {why}. {hint}"
    return sentences(too_short, length_of_job(summary, step_ms), share_of_rows(summary))


def length_of_job(summary: Summary, step_ms: float) -> str:
    if not (forecast := summary.forecast):
        return ""
    epochs = forecast.extrapolation.epochs if forecast.extrapolation else None
    return f"{job_in_words(forecast.recorded_steps, forecast.job_steps, step_ms, epochs)}."


def share_of_rows(summary: Summary) -> str:
    return (
        f"Estimated from {show_share(summary.sample.rate)} of the rows." if summary.sample else ""
    )


def assumed_optimizer(workload: Workload) -> str:
    if not (workload.optimizer_assumed and workload.mode == "train"):
        return ""
    return f"The optimizer is assumed to be {workload.optimizer}; name yours with --optimizer."


def assumed_overlap(stack: Stack) -> str:
    if not stack.overlap_assumed:
        return ""
    least, most = (show_ms(stack.hiding_ms(cautious)) for cautious in (True, False))
    return f"It is assumed that {least} to {most} of a step hides a prefetch."


def forecast_hint(of_a_replay: bool = False) -> str:
    command = "run simulate with" if of_a_replay else "give"
    return f"To forecast your whole job, {command} --job-length, such as 24h."


def job_in_words(recorded: int, steps: int, step_ms: float, epochs: Repetition | None) -> str:
    length = counted(steps, "step") + (f" ({show_ms(steps * step_ms)})" if step_ms else "")
    if steps <= recorded:
        return f"Counted for the first {length} of the trace"
    forecast = f"Forecast for {length}, from {recorded:,} recorded"
    if not epochs:
        return f"{forecast}, if the job goes on to new samples"
    order = "reshuffled" if epochs["reshuffled"] else "in the same order"
    growing = len(epochs["growing_tables"])
    but = f", except in {counted(growing, 'table')}" if growing else ""
    return f"{forecast}, which repeat an epoch of {epochs['steps']:,} steps, {order}{but}"


def reasons_for(uncertainty: Uncertainty) -> Iterator[str]:
    """What it is about the trace that widens a forecast's range."""
    if abs(uncertainty.backtest_bias) > _NOTABLE:
        error = show_share(uncertainty.backtest_error)
        way = "many" if uncertainty.backtest_bias > 0 else "few"
        yield f"its first quarter foretold {error} too {way} misses for its second half"
    if uncertainty.trend_change > _NOTABLE:
        yield "it changes course, so that its last quarter does not follow from the third"
    if uncertainty.drift > 2 * _NOTABLE:
        yield "its rows drift, each being used mostly in one part of it"


def reasons_in_words(reasons: Sequence[str]) -> list[str]:
    cure = "Record more of the job to narrow it."
    return (
        [f"The trace widens the forecast's range: {'; '.join(reasons)}. {cure}"] if reasons else []
    )


def warmup_warnings(steps: int, warmup: int, skipped: int = 0) -> Iterator[str]:
    if first_scored(steps, warmup, skipped) < skipped + warmup:
        length = counted(warmup, "step")
        yield f"The run is too short for a warm-up of {length}, and is left whole. Lower --warmup."


def with_range(summary: Summary, name: str, steps: int = 1) -> str:
    """A sum may be divided among `steps`."""

    def shown(value: float | None) -> str:
        return show(name, value and value / steps)

    best = shown(summary.totals[name])
    if ends := summary.range_of(name):
        low, high = shown(ends.low), "more" if ends.high is None else shown(ends.high)
        return best if low == high else f"{best} ({low} to {high})"
    return best
