"""A run in words: its verdict, and a warning for each way in which its figures could mislead."""

from collections.abc import Iterator

from sim.config.setup import Setup
from sim.config.warmup import warmup_warnings
from sim.model.ranking import KEEPS_UP
from sim.model.summary import Summary
from sim.model.sums import MIN_STEADY_STEPS
from sim.support.units import counted, show_bytes, show_ms, show_share
from sim.totals import Totals
from sim.traces.trace import Trace


def verdict(totals: Totals, setup: Setup) -> str:
    memory = f"{show_share(totals['memory_share'])} of the memory"
    efficiency, limit = totals["offload_efficiency"], totals["limited_by"]
    if efficiency is None:
        sentences = [f"Hits {show_share(totals['hit_rate'])} of rows with {memory}."]
        sentences.append(f"With no step time to hide behind, the limit is {limit or 'nothing'}.")
    else:
        sentences = [f"Keeps {show_share(efficiency)} of in-memory speed with {memory}."]
        if efficiency >= KEEPS_UP:
            sentences.append(
                f"Nothing limits it: IO hides behind the {show_ms(setup.step_time_ms)} step."
            )
        elif setup.cache.prefetch.depth:
            sentences.append(f"It is limited by {limit}.")
        else:
            sentences.append(f"It is limited by {limit}, with no lookahead to hide the wait.")
    if totals["steady_steps"] < MIN_STEADY_STEPS:
        sentences.append(
            f"The trace is too short for this size: {counted(totals['steady_steps'], 'step')} in "
            f"steady state, and wear needs {MIN_STEADY_STEPS}."
        )
    return " ".join(sentences)


def warnings(trace: Trace, setup: Setup, summary: Summary, unknown_keys: int) -> Iterator[str]:
    cache, totals = setup.cache, summary.totals
    yield from trace.reading.warnings
    yield from warmup_warnings(trace.steps, setup.run.warmup, cache.warm_start)
    fullest = max(rank["resident_rows"] for rank in summary.ranks)
    if 0 < fullest < cache.cache_rows and totals["steady_from_step"] is None:
        yield (
            f"The cache never filled: it reached {fullest:,} of {cache.cache_rows:,} rows, so this "
            "trace cannot show what the rest is worth."
        )
    if 2 * totals["cold_misses"] > totals["unique_misses"]:
        yield (
            f"Cold misses dominate: {show_share(totals['cold_misses'] / totals['unique_misses'])} "
            "of the misses are first touches, which no cache avoids."
        )
    pinned = max(rank["pinned_rows"] for rank in summary.ranks)
    if pinned > cache.cache_rows:
        yield (
            f"The steps in flight do not fit: they need {pinned:,} rows "
            f"({show_bytes(pinned * setup.shape.row_bytes)}), and the overflow goes "
            "through the pad."
        )
    elif totals["conflict_unique_misses"] > 0.01 * totals["unique_misses"]:
        yield (
            f"{totals['conflict_unique_misses']:,} conflict misses: the steps in flight fit the "
            "cache, but overfill some of its 32-way sets."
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
