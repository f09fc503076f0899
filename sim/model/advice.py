"""A run in words: its verdict, and a warning for each way in which its figures could mislead."""

from collections.abc import Iterator, Mapping
from typing import Any

from sim.config.setup import Setup
from sim.config.warmup import warmup_warnings
from sim.model.ranking import KEEPS_UP
from sim.model.scope import ASSUMED_PACE, reasons_in_words, scope, with_range
from sim.model.summary import Summary, holds_all
from sim.support.units import counted, show_bytes, show_ms, show_share
from sim.totals import Totals
from sim.traces.trace import Trace


def verdict(summary: Summary, setup: Setup) -> str:
    totals, details = summary.totals, summary.details
    memory, limit = memory_in_words(totals, details), totals["limited_by"]
    if (efficiency := totals["offload_efficiency"]) is None:
        result = f"Hits {with_range(totals, details, 'hit_rate')} of rows with {memory}."
        cause = f"With no step time to hide behind, the limit is {limit or 'nothing'}."
    else:
        kept = with_range(totals, details, "offload_efficiency")
        result = f"Keeps {kept} of in-memory speed with {memory}."
        remedy = setup.stack.remedies.get(limit)
        if efficiency >= KEEPS_UP:
            cause = f"Nothing limits it: IO hides behind the {show_ms(setup.step_time_ms)} step."
        elif setup.prefetch.depth:
            cause = f"It is limited by {limit}{f'; {remedy} would help' if remedy else ''}."
        else:
            cause = f"It is limited by {limit}, with no lookahead to hide the wait."
    return " ".join(filter(None, [scope(totals, details, setup.step_time_ms), result, cause]))


def memory_in_words(totals: Mapping[str, Any], details: Mapping[str, Any]) -> str:
    """As a share of the job's rows, unless whole tables or memtables make that meaningless."""
    rows = sum(cache["distinct_rows"] * cache["row_bytes"] for cache in details["caches"])
    if (
        totals["memory_share"] <= 1
        and 4 * details["memory"]["dram"].get("memtables_bytes", 0) <= rows
    ):
        return f"{show_share(totals['memory_share'])} of the memory"
    return (
        f"{show_bytes(totals['hbm_bytes'])} of HBM and {show_bytes(totals['dram_bytes'])} of DRAM"
    )


def warnings(trace: Trace, setup: Setup, summary: Summary, unknown_keys: int) -> Iterator[str]:
    totals, caches, run = summary.totals, summary.details["caches"], setup.run
    yield from trace.reading.warnings
    yield from warmup_warnings(setup.job_steps or trace.steps, run.warmup, run.warm_start)
    if ignored := [run.declared[name].flag for name in setup.stack.ignores if name in run.given()]:
        yield f"{setup.stack.name} has no use for {', '.join(ignored)}."
    yield from setup.stack.warnings(setup.caches, setup)
    if setup.drives_in_use < setup.drives:
        yield f"It uses only {counted(setup.drives_in_use, 'drive')}: each of --shards lies on one."
    if setup.device.busy_cores:
        yield f"{setup.device.name} was calibrated on a busy machine, so its times may be too slow."
    if not setup.job_steps:
        yield from _of_a_short_trace(totals, caches)
    yield from reasons_in_words(summary.details.get("forecast"))
    if setup.job.job_length and setup.step_time_basis == "assumed":
        yield ASSUMED_PACE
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


def _of_a_short_trace(totals: Totals, caches: list[Totals]) -> Iterator[str]:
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
