"""A run in a few sentences: what becomes of the user's step, why, and what would mend it."""

from collections.abc import Iterator

from sim.config.setup import Workload
from sim.layout.layout import Layout
from sim.model.ranking import KEEPS_UP, speed_kept
from sim.model.wear import DAYS_PER_YEAR
from sim.results.summary import Figures, Summary
from sim.search.remedy import Remedy
from sim.support.units import counted, show_bytes, show_days, show_ms
from sim.wording.scope import with_range
from sim.wording.settings import change_as_flags, change_in_words

# By `limited_by`.
WAITING_FOR = {
    "reads": "reads",
    "writes": "writes to the drive",
    "IOPS": "reads, which are more than the drives can serve",
    "bandwidth": "reads, which use up the drives' bandwidth",
    "queue depth": "reads, of which too few are in flight at once",
    "shard threads": "the store, which has only one thread for each shard",
    "link": "rows to cross the link to the GPU",
    "host CPU": "the host's CPU",
}


def speed_verdict(
    summary: Summary, workload: Workload, depth: int, remedy: Remedy | None
) -> Iterator[str]:
    totals, step_ms = summary.totals, workload.step_time_ms
    memory, cause = f"{show_bytes(totals.hbm_bytes)} of HBM", WAITING_FOR.get(totals.limited_by)
    if not summary.replay:
        memory += f" and {show_bytes(totals.dram_bytes)} of DRAM"
    step = step_in_words(step_ms, workload.step_time_basis).capitalize()
    if (efficiency := totals.offload_efficiency) is None:
        yield f"It hits {with_range(summary, 'hit_rate')} of rows with {memory}."
        if cause:
            yield f"With no step time to hide behind, it waits for {cause}."
    elif speed_kept(summary) >= KEEPS_UP:
        yield f"{step} keeps its speed with {memory}."
    elif summary.replay and not cause:
        yield f"{step} took {_slowed(summary, step_ms)} on a machine that had too few free cores."
        yield "That says little about the cache or the drive."
    elif efficiency >= KEEPS_UP:
        slowest = show_ms(step_ms / speed_kept(summary))
        yield f"{step} may become {slowest} with {memory}, waiting for {cause}."
        yield "At best it loses nothing."
        if remedy and remedy.change:
            yield from _remedy_in_words(summary, step_ms, depth, remedy)
    elif state := state_in_words(totals):
        yield f"{step} becomes {_slowed(summary, step_ms)}, waiting for {state}."
        yield "No cache holds that state; --optimizer rowwise_adagrad keeps its own in HBM."
    else:
        yield f"{step} becomes {_slowed(summary, step_ms)}, waiting for {cause}."
        yield from _remedy_in_words(summary, step_ms, depth, remedy)


def drive_verdict(totals: Figures, layout: Layout) -> Iterator[str]:
    drives_in_use, warranty_years = layout.drives_in_use, layout.hardware.device.warranty_years
    if (needed := totals.drives_for_capacity or 0) > drives_in_use > 0:
        yield f"The store does not fit: it fills {counted(needed, 'drive')}."
    if (life := totals.ssd_life_days) and life < (warranty_years or 0) * DAYS_PER_YEAR:
        drives = "the drive wears" if drives_in_use == 1 else "the drives wear"
        yield f"At full speed {drives} out in about {show_days(life)}."


def speed_uncertain(summary: Summary) -> bool:
    ends = summary.range_of("offload_efficiency")
    return bool(ends and ends.low < KEEPS_UP * ends.high)


def state_in_words(totals: Figures) -> str:
    """Empty unless that is most of the wait."""
    most = 2 * totals.state_transfer_ms > totals.stall_ms
    return "the optimizer's state to cross the link to the GPU" if most else ""


def step_in_words(step_ms: float, basis: str) -> str:
    return f"{'an assumed' if basis == 'assumed' else 'your'} {show_ms(step_ms)} step"


def _slowed(summary: Summary, step_ms: float) -> str:
    best = show_ms(step_ms / summary.totals.offload_efficiency)
    ends = [show_ms(step_ms / end) for end in summary.range_of("offload_efficiency") or ()]
    return f"{best} ({ends[1]} to {ends[0]})" if len(set(ends)) > 1 else best


def _remedy_in_words(
    summary: Summary, step_ms: float, depth: int, remedy: Remedy | None
) -> Iterator[str]:
    if remedy and remedy.change:
        what = change_in_words(remedy.change)
        if remedy.efficiency >= KEEPS_UP:
            yield f"With {what} it would keep its speed ({change_as_flags(remedy.change)})."
            return
        yield f"Even with {what} it would take {show_ms(step_ms / remedy.efficiency)}."
    if not (remedy or summary.replay):
        yield "Simulate it alone to see what would end the wait."
    elif not (remedy or depth):
        yield "Nothing hides that wait; try --prefetch lookahead:1."
    elif 2 * summary.totals.cold_misses > summary.totals.unique_misses:
        yield "Most of its misses are first uses of a row, which no larger cache avoids."
        if not (summary.forecast or summary.totals.too_short):
            yield "A longer job has fewer of them; `simulate --job-length` forecasts it."
    else:
        yield "It has to miss less: `ssdcache tune` finds the cache that is large enough."
