"""A warning for each way in which a run's figures could mislead."""

from collections.abc import Iterator

from sim.config.setup import Setup
from sim.config.warmup import warmup_warnings
from sim.model.scope import ASSUMED_PACE, reasons_in_words
from sim.model.summary import Summary
from sim.support.units import counted, show_bytes, show_share
from sim.totals import Totals
from sim.traces.trace import Trace


def warnings(trace: Trace, setup: Setup, summary: Summary, unknown_keys: int) -> Iterator[str]:
    totals, caches, run = summary.totals, summary.details["caches"], setup.run
    yield from trace.reading.warnings
    yield from warmup_warnings(setup.job_steps or trace.steps, run.warmup, run.warm_start)
    if ignored := [run.declared[name].flag for name in setup.stack.ignores if name in run.given()]:
        yield f"{setup.stack.name} has no use for {', '.join(ignored)}."
    yield from setup.stack.warnings(setup.caches, setup)
    yield from _of_the_ranks(trace, setup)
    if setup.drives_in_use < setup.drives:
        yield f"It uses only {counted(setup.drives_in_use, 'drive')}: each of --shards lies on one."
    if setup.device.busy_cores:
        yield f"{setup.device.name} was calibrated on a busy machine, so its times may be too slow."
    if not setup.job_steps:
        yield from _of_a_short_trace(totals, caches)
    yield from reasons_in_words(summary.details.get("forecast"))
    if setup.job.job_length and setup.step_time_basis == "assumed":
        yield ASSUMED_PACE
    rest = "held in extra HBM" if setup.stack.pad_in_hbm else "read from the host at each use"
    tightest = max(caches, key=lambda c: c["pinned_rows"] - c["cache_rows"], default=None)
    if tightest and (pinned := tightest["pinned_rows"]) > tightest["cache_rows"]:
        yield (
            f"The steps in flight do not fit in L1: they need {pinned:,} rows "
            f"({show_bytes(pinned * tightest['row_bytes'])}), and the rest are {rest}."
        )
    elif totals["conflict_unique_misses"] > 0.01 * totals["unique_misses"]:
        share = show_share(totals["conflict_unique_misses"] / totals["unique_misses"])
        yield (
            f"{share} of the misses are conflict misses, which find one of L1's 32-way sets full "
            f"and are {rest}. The figures allow for that; a larger L1 has fewer."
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


def _of_the_ranks(trace: Trace, setup: Setup) -> Iterator[str]:
    if not setup.job.ranks and (recorded := trace.world_size or 0) > setup.ranks:
        yield (
            f"The trace was recorded on {recorded:,} ranks, but this answer is for "
            f"{setup.ranks:,}; give --ranks {recorded}."
        )
    busy = {cache.rank for cache in (*setup.caches, *setup.resident) if cache.parts}
    if len(busy) < setup.ranks and setup.job.sharding == "table":
        yield (
            f"The tables lie on only {len(busy):,} of the {setup.ranks:,} ranks; "
            "--sharding row would use them all."
        )


def _of_a_short_trace(totals: Totals, caches: list[Totals]) -> Iterator[str]:
    growing = [cache for cache in caches if not cache["holds_all_rows"]] or caches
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
    if totals["too_short"] and 2 * totals["cold_misses"] > totals["unique_misses"]:
        yield (
            f"Cold misses dominate: {show_share(totals['cold_misses'] / totals['unique_misses'])} "
            "of the misses are first uses of a row, which no cache avoids."
        )
