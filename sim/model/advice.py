"""A run in words: its verdict, and a warning for each way in which its figures could mislead."""

from collections.abc import Iterator, Mapping
from typing import Any

from sim.config.setup import Setup
from sim.config.warmup import warmup_warnings
from sim.model.ranking import KEEPS_UP
from sim.model.summary import Summary, holds_all
from sim.model.sums import MIN_STEADY_STEPS
from sim.support.units import counted, show_bytes, show_ms, show_share
from sim.totals import Totals
from sim.traces.trace import Trace


def verdict(totals: Totals, setup: Setup) -> str:
    memory = memory_in_words(totals)
    efficiency, limit = totals["offload_efficiency"], totals["limited_by"]
    if efficiency is None:
        sentences = [f"Hits {show_share(totals['hit_rate'])} of rows with {memory}."]
        sentences.append(f"With no step time to hide behind, the limit is {limit or 'nothing'}.")
    else:
        sentences = [f"Keeps {show_share(efficiency)} of in-memory speed with {memory}."]
        remedy = f"; {setup.stack.deeper_reads} would help" if limit == "queue depth" else ""
        if efficiency >= KEEPS_UP:
            sentences.append(
                f"Nothing limits it: IO hides behind the {show_ms(setup.step_time_ms)} step."
            )
        elif setup.prefetch.depth:
            sentences.append(f"It is limited by {limit}{remedy}.")
        else:
            sentences.append(f"It is limited by {limit}, with no lookahead to hide the wait.")
    if totals["steady_steps"] < MIN_STEADY_STEPS:
        need = f", and wear needs {MIN_STEADY_STEPS}" if setup.stack.has_drive else ""
        sentences.append(
            f"The trace is too short for this size: {counted(totals['steady_steps'], 'step')} in "
            f"steady state{need}."
        )
    return " ".join(sentences)


def memory_in_words(totals: Mapping[str, Any]) -> str:
    """As a share of the trace's rows, unless whole tables or their state make that meaningless."""
    if totals["memory_share"] <= 1:
        return f"{show_share(totals['memory_share'])} of the memory"
    return (
        f"{show_bytes(totals['hbm_bytes'])} of HBM and {show_bytes(totals['dram_bytes'])} of DRAM"
    )


def warnings(trace: Trace, setup: Setup, summary: Summary, unknown_keys: int) -> Iterator[str]:
    totals, caches, run = summary.totals, summary.details["caches"], setup.run
    yield from trace.reading.warnings
    yield from warmup_warnings(trace.steps, run.warmup, run.warm_start)
    if ignored := [run.declared[name].flag for name in setup.stack.ignores if name in run.given()]:
        yield f"{setup.stack.name} has no use for {', '.join(ignored)}."
    yield from setup.stack.warnings(setup.caches, setup)
    if setup.device.busy_cores:
        yield f"{setup.device.name} was calibrated on a busy machine, so its times may be too slow."
    growing = [cache for cache in caches if not holds_all(cache)] or caches
    fullest = max(growing, key=lambda c: c["resident_rows"] / c["cache_rows"], default=None)
    if (
        fullest
        and 0 < fullest["resident_rows"] < fullest["cache_rows"]
        and totals["steady_from_step"] is None
    ):
        yield (
            f"The cache never filled: it reached {fullest['resident_rows']:,} of "
            f"{fullest['cache_rows']:,} rows, so this trace cannot show what the rest is worth."
        )
    if 2 * totals["cold_misses"] > totals["unique_misses"]:
        yield (
            f"Cold misses dominate: {show_share(totals['cold_misses'] / totals['unique_misses'])} "
            "of the misses are first touches, which no cache avoids."
        )
    tightest = max(caches, key=lambda c: c["pinned_rows"] - c["cache_rows"], default=None)
    if tightest and (pinned := tightest["pinned_rows"]) > tightest["cache_rows"]:
        yield (
            f"The steps in flight do not fit: they need {pinned:,} rows "
            f"({show_bytes(pinned * tightest['row_bytes'])}), and the overflow goes "
            f"{'through the pad' if setup.stack.pad_in_hbm else 'across the link at every use'}."
        )
    elif totals["conflict_unique_misses"] > 0.01 * totals["unique_misses"]:
        yield (
            f"{totals['conflict_unique_misses']:,} conflict misses: the steps in flight fit the "
            "cache, but some of its 32-way sets have no room for them."
        )
    if totals["padding_share"]:
        yield (
            f"Mixed dims: cached rows are as wide as the widest table's, so "
            f"{show_share(totals['padding_share'])} of their bytes are padding."
        )
    for name, budget in setup.over_budget(totals).items():
        needed = show_bytes(totals[f"{name}_bytes"])
        yield f"It needs {needed} of {name.upper()}, over the budget of {show_bytes(budget)}."
    if unknown_keys:
        yield (
            f"{unknown_keys:,} predicted keys occur nowhere in the trace and were not fetched, "
            "so the prefetcher's waste is understated."
        )
