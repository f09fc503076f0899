"""A run in a few sentences: what becomes of the user's step, why, and what would mend it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sim.config.setup import Setup
from sim.model.job import JobRecords
from sim.model.ranking import KEEPS_UP
from sim.model.remedy import Remedy, find_remedy
from sim.model.scope import range_of, scope, with_range
from sim.model.wear import DAYS_PER_YEAR
from sim.support.units import counted, in_words, show_bytes, show_days, show_ms

Figures = Mapping[str, Any]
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
_CHANGES = {
    "drives": "{} drives",
    "shards": "{} shards",
    "queue_depth": "{} reads in flight",
    "prefetch": "fetching one step ahead",
}


def verdict(
    totals: Figures, details: Figures, setup: Setup, job: Callable[[], JobRecords] | None = None
) -> str:
    """Without the `job` to time anew, as in a replay, it cannot check a remedy."""
    memory, cause = (
        f"{show_bytes(totals['hbm_bytes'])} of HBM",
        WAITING_FOR.get(totals["limited_by"]),
    )
    if job:
        memory += f" and {show_bytes(totals['dram_bytes'])} of DRAM"
    efficiency, step_ms = totals["offload_efficiency"], setup.step_time_ms
    step = step_in_words(step_ms, setup.step_time_basis).capitalize()
    if efficiency is None:
        sentences = [f"It hits {with_range(totals, details, 'hit_rate')} of rows with {memory}."]
        sentences += [f"With no step time to hide behind, it waits for {cause}."] * bool(cause)
    elif efficiency >= KEEPS_UP:
        slowest = (range_of(details, "offload_efficiency") or [efficiency])[0]
        sentences = [f"{step} keeps its speed with {memory}."]
        if slowest < KEEPS_UP:
            sentences.append(
                f"At the far end of the range it becomes {show_ms(step_ms / slowest)}."
            )
    else:
        sentences = [f"{step} becomes {_slowed(totals, details, step_ms)}, waiting for {cause}."]
        sentences += _remedy(totals, setup, find_remedy(setup, job()) if job else None)
    sentences += _drive_trouble(totals, setup)
    return " ".join([scope(totals, details, step_ms), *sentences]).lstrip()


def step_in_words(step_ms: float, basis: str) -> str:
    return f"{'an assumed' if basis == 'assumed' else 'your'} {show_ms(step_ms)} step"


def _slowed(totals: Figures, details: Figures, step_ms: float) -> str:
    best = show_ms(step_ms / totals["offload_efficiency"])
    ends = [show_ms(step_ms / end) for end in range_of(details, "offload_efficiency") or ()]
    return f"{best} ({ends[1]} to {ends[0]})" if len(set(ends)) > 1 else best


def _remedy(totals: Figures, setup: Setup, remedy: Remedy | None) -> Iterator[str]:
    if remedy and (changes := remedy.changes):
        what = in_words(_CHANGES[name].format(value) for name, value in changes.items())
        flags = " ".join(f"{setup.run.declared[name].flag} {v}" for name, v in changes.items())
        if remedy.efficiency >= KEEPS_UP:
            yield f"With {what} it would keep its speed ({flags})."
            return
        yield f"Even with {what} it would take {show_ms(setup.step_time_ms / remedy.efficiency)}."
    if not remedy and not setup.prefetch.depth:
        yield "Nothing hides that wait; try --prefetch lookahead:1."
    elif 2 * totals["cold_misses"] > totals["unique_misses"]:
        yield "Most of its misses are first uses of a row, which no larger cache avoids."
        if not (setup.job_steps or totals["too_short"]):
            yield "A longer job has fewer of them; `simulate --job-length` forecasts it."
    else:
        yield "It has to miss less: `ssdcache tune` finds the cache that is large enough."


def _drive_trouble(totals: Figures, setup: Setup) -> Iterator[str]:
    if (needed := totals.get("drives_for_capacity") or 0) > setup.drives_in_use > 0:
        yield f"The store does not fit: it fills {counted(needed, 'drive')}."
    life, years = totals.get("ssd_life_days"), setup.device.warranty_years
    if life and years and life < years * DAYS_PER_YEAR:
        drives = "the drive wears" if setup.drives_in_use == 1 else "the drives wear"
        yield f"At full speed {drives} out in about {show_days(life)}."
