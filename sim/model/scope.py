"""What an answer is about, and how sure it is. Every verdict opens with this."""

from collections.abc import Mapping
from typing import Any

from sim.model.sums import MIN_STEADY_STEPS
from sim.support.units import counted, show_ms, show_share
from sim.totals import show

ASSUMED_PACE = "--job-length goes by the step time, which is only assumed; give --step-time."


def scope(totals: Mapping[str, Any], details: Mapping[str, Any], step_ms: float) -> str:
    sentences = []
    if totals["too_short"]:
        why = "most of it passes while the cache fills"
        if (steady := totals["steady_steps"]) < MIN_STEADY_STEPS:
            when = f"{counted(steady, 'step')} after" if steady else "before"
            why = f"it ends {when} the cache has settled"
        sentences.append(f"The trace is too short for this size: {why}. {forecast_hint(details)}")
    if forecast := details.get("forecast"):
        sentences.append(f"{job_in_words(forecast, step_ms)}.")
    if sample := details.get("sample"):
        sentences.append(f"Estimated from {show_share(sample['rate'])} of the rows.")
    return " ".join(sentences)


def forecast_hint(details: Mapping[str, Any]) -> str:
    command = "run simulate with" if "store" in details else "give"
    return f"To forecast your whole job, {command} --job-length, such as 24h."


def job_in_words(forecast: Mapping[str, Any], step_ms: float) -> str:
    recorded, steps = forecast["recorded_steps"], forecast["job_steps"]
    length = counted(steps, "step") + f" ({show_ms(steps * step_ms)})" * bool(step_ms)
    if steps > recorded:
        return f"Forecast for {length}, from {recorded:,} recorded"
    return f"Counted for the first {length} of the trace"


def reasons_in_words(forecast: Mapping[str, Any] | None) -> list[str]:
    reasons = (forecast or {}).get("reasons")
    return [f"The trace widens the forecast's range: {'; '.join(reasons)}."] if reasons else []


def range_of(details: Mapping[str, Any], name: str) -> tuple[Any, Any] | None:
    ranges = details.get("forecast") or details.get("sample") or {}
    low, high = ranges.get(f"{name}_low"), ranges.get(f"{name}_high")
    return None if low is None else (low, high)


def with_range(totals: Mapping[str, Any], details: Mapping[str, Any], name: str) -> str:
    best = show(name, totals[name])
    if ends := range_of(details, name):
        low, high = show(name, ends[0]), "more" if ends[1] is None else show(name, ends[1])
        return best if low == high else f"{best} ({low} to {high})"
    return best
