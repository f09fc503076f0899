"""A warning for each thing about a run that its user should change."""

from collections.abc import Collection, Iterator, Sequence

from sim.config.setup import Hardware, Scheme
from sim.config.stacks.stack import Stack
from sim.layout.layout import Layout
from sim.results.summary import CacheTotals, Figures, Summary
from sim.support.units import counted, show_bytes, show_share, show_size
from sim.traces.trace import Trace
from ssdcache.planner.policies import TTL

_FULL = 0.99  # a few sets of a cache may never fill


def of_the_reading(trace: Trace, given: Collection[str]) -> Iterator[str]:
    """A reader cannot know whether the step time that it asks for was given."""
    return (w for w in trace.reading.warnings if not ("--step-time" in w and "step_time" in given))


def of_the_options(stack: Stack, given: Collection[str]) -> Iterator[str]:
    if ignored := [f"--{name.replace('_', '-')}" for name in stack.ignores if name in given]:
        yield f"{stack.name} has no use for {', '.join(ignored)}."
    if "load_factor" in given and not stack.obeys_load_factor:
        yield (
            "TorchRec ignores a load factor for SSD tables, and uses 0.2. To build these "
            "sizes, set cache_sets and max_l1_cache_size, as tune does."
        )


def of_the_scheme(
    scheme: Scheme, caches: Sequence[CacheTotals], given: Collection[str]
) -> Iterator[str]:
    held, size = (sum(getattr(c, name) for c in caches) for name in ("resident_rows", "cache_rows"))
    if scheme.policy == TTL.name and held < 0.9 * size:
        yield (
            f"{scheme.prefetch.name} holds at most {held:,} of L1's {size:,} rows, and reads the "
            "same with no more. Make L1 smaller, or the window longer."
        )
    if scheme.policy == TTL.name and "policy" in given:
        yield f"{scheme.prefetch.name} evicts nothing for space, so it has no use for --policy."
    if scheme.knows_future and not scheme.spec.needs_future:
        yield (
            f"{scheme.policy} knows the future: its profile is of the steps that are scored. "
            f"With --warm-start N, {scheme.spec.name} takes it from the steps before them."
        )


def of_the_hardware(layout: Layout, sharding: str) -> Iterator[str]:
    hardware, ranks = layout.hardware, layout.hardware.ranks
    busy = {cache.rank for cache in layout.holders if cache.parts}
    if len(busy) < ranks and sharding == "table":
        yield (
            f"The tables lie on only {len(busy):,} of the {ranks:,} ranks; "
            "--sharding row would use them all."
        )
    if layout.drives_in_use < hardware.drives:
        drives = counted(layout.drives_in_use, "drive")
        yield f"It uses only {drives}, one for each shard. Give --shards {hardware.drives} for all."
    if (device := hardware.device).busy_cores:
        yield f"{device.name} may be too slow, as it is of a busy machine. Calibrate again."


def of_a_busy_machine(busy_cores: float | None, command: str) -> Iterator[str]:
    if busy_cores:
        yield (
            f"The machine was busy: other programs used {busy_cores} cores, so these "
            f"times may be too slow. {command} again when it is idle."
        )


def of_a_short_trace(totals: Figures, caches: Sequence[CacheTotals]) -> Iterator[str]:
    growing = [cache for cache in caches if not cache.holds_all_rows] or caches
    fullest = max(growing, key=lambda cache: cache.resident_rows / cache.cache_rows, default=None)
    signs = []
    if (
        fullest
        and 0 < fullest.resident_rows < _FULL * fullest.cache_rows
        and totals.steady_from_step is None
    ):
        share = show_share(fullest.resident_rows / fullest.cache_rows)
        signs.append(f"The cache never filled: the trace used {share} of it.")
    if totals.too_short and 2 * totals.cold_misses > totals.unique_misses:
        share = show_share(totals.cold_misses / totals.unique_misses)
        signs.append(f"Cold misses dominate: {share} of the misses are first uses of a row.")
    if signs:
        yield f"{' '.join(signs)} Size from a longer trace, or from a forecast."


def of_the_figures(summary: Summary, hardware: Hardware, pad_in_hbm: bool) -> Iterator[str]:
    totals = summary.totals
    rest = "held in extra HBM" if pad_in_hbm else "read from the host at each use"
    tightest = max(summary.caches, key=lambda c: c.pinned_rows - c.cache_rows, default=None)
    if tightest and (pinned := tightest.pinned_rows) > tightest.cache_rows:
        yield (
            "The steps in flight do not fit in L1: they need "
            f"{show_size(pinned * tightest.row_bytes, pinned)}, and the rest are {rest}. "
            "Make L1 larger, or look less far ahead."
        )
    for name, budget in hardware.over_budget(totals.hbm_bytes, totals.dram_bytes).items():
        needed = show_bytes(totals[f"{name}_bytes"])
        yield f"It needs {needed} of {name.upper()}, over the budget of {show_bytes(budget)}."
