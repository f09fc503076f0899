"""The least change that would hide a run's wait. It is checked by timing the same counters anew."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sim.config.prefetchers import parse_prefetch
from sim.config.setup import Setup
from sim.model.job import JobRecords
from sim.model.ranking import KEEPS_UP
from sim.model.sums import speed
from sim.model.timing import time_steps
from ssdcache.errors import InputError

_MOST_DRIVES = 16
_DEPTHS = [2**power for power in range(8)]


class Remedy(NamedTuple):
    changes: dict[str, int | str]  # by option; the most of each, if even that is not enough
    efficiency: float


def find_remedy(setup: Setup, job: JobRecords) -> Remedy:
    """Every setting is raised to its most, and then lowered again as far as it can be."""
    start = job.course.position_of(job.scored_from)
    scored, in_time = job.records_from(start), job.course.positions_from(start)

    def efficiency(changes: dict[str, int | str]) -> float:
        stall_ms = time_steps(_changed(setup, changes), job, scored, scored).stall_ms
        return float(speed(stall_ms, setup.step_time_ms, in_time)["offload_efficiency"])

    ladders = _ladders(setup)
    changes = {name: ladder[-1] for name, ladder in ladders.items()}
    if (best := efficiency(changes)) < KEEPS_UP:
        return Remedy(changes, best)
    for name, ladder in ladders.items():
        del changes[name]
        if efficiency(changes) < KEEPS_UP:
            changes[name] = _first(
                ladder, lambda v, n=name: efficiency(changes | {n: v}) >= KEEPS_UP
            )
    return Remedy(changes, efficiency(changes))


def _first(ladder: Sequence[int | str], is_enough: Callable[..., bool]) -> int | str:
    return ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=is_enough)]


def _ladders(setup: Setup) -> dict[str, Sequence[int | str]]:
    """The values above today's, with the dearest setting first."""
    ladders: dict[str, Sequence[int | str]] = {}
    if setup.needs_drives:
        name, now = setup.stack.depth_option[0], setup.io_depth or _DEPTHS[-1]
        ladders["drives"] = range(setup.drives + 1, _MOST_DRIVES + 1)
        ladders[name] = [depth for depth in _DEPTHS if depth > now]
    # Looking one step ahead changes the counters too, but by little if the steps in flight fit.
    if setup.prefetch.name == "none" and 2 * setup.rows_in_flight() <= setup.cache_rows:
        with suppress(InputError):
            _changed(setup, {"prefetch": "lookahead:1"}).check_choices()
            ladders["prefetch"] = ["lookahead:1"]
    return {name: ladder for name, ladder in ladders.items() if ladder}


def _changed(setup: Setup, changes: dict[str, int | str]) -> Setup:
    return replace(
        setup,
        run=setup.run.changed(**changes),
        drives=int(changes.get("drives", setup.drives)),
        prefetch=parse_prefetch(str(changes["prefetch"]))
        if "prefetch" in changes
        else setup.prefetch,
    )
