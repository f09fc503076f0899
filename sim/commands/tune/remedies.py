"""Where nothing meets the targets: the least change, of each kind, that would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sim.commands.tune.alternatives import Change, can_build, deeper
from sim.commands.tune.hardware import l2_size, l2_units, most_drives, trimmed
from sim.commands.tune.search import Search
from sim.commands.tune.targets import Trial
from sim.config.setup import Setup
from sim.support.units import unit_of_bytes
from ssdcache.errors import InputError

_MOST_DRIVES = 256


def remedies(search: Search, closest: Trial) -> list[Change]:
    setup = replace(closest.setup, drives=most_drives(search, closest.setup))
    found = [*_more_io(search, setup), *_more_memory(search, setup)]
    if (
        "offload_efficiency" in search.targets.short(closest.run)
        and setup.prefetch.only_looks_ahead
    ):
        options = (deeper(search, setup, times) for times in (2, 4, 8))
        tried = ((change, _sized(search, other)) for change, other in options if can_build(other))
        found += [next((pair for pair in tried if pair[1]), ("", None))]
    return [(change, trial) for change, trial in found if trial]


def _more_io(search: Search, setup: Setup) -> list[tuple[str, Trial | None]]:
    """Drives or reads in flight or, if neither will do, both. No counter changes with them."""
    if not setup.needs_drives:
        return []
    name, most = setup.stack.depth_option
    flag = setup.run.declared[name].flag

    def varied(drives: int, amount: int | None) -> Setup:
        run = setup.run.changed(**{name: amount}) if amount else setup.run
        return replace(setup, drives=drives, run=run)

    def least(most: int, vary: Callable[[int], Setup]) -> int | None:
        amounts = range(1, most + 1)
        too_few = bisect_left(amounts, True, key=lambda n: search.judge.trial(vary(n)).met)
        return too_few + 1 if too_few < most else None

    found = []
    if drives := least(_MOST_DRIVES, lambda n: varied(n, None)):
        found.append((f"--drives {drives}", varied(drives, None)))
    if amount := least(most, lambda n: varied(setup.drives, n)):
        found.append((f"{flag} {amount}", varied(setup.drives, amount)))
    if not found and (both := least(_MOST_DRIVES, lambda n: varied(n, most))):
        amount = least(most, lambda n: varied(both, n))
        found.append((f"--drives {both} {flag} {amount}", varied(both, amount)))
    return [(change, _sized(search, other)) for change, other in found]


def _more_memory(search: Search, setup: Setup) -> Iterator[tuple[str, Trial | None]]:
    def unlimited(**budget: Any) -> Setup:
        return replace(setup, job=setup.job.changed(**budget))

    if setup.job.hbm_budget is not None and (trial := _sized(search, unlimited(hbm_budget=None))):
        yield f"--hbm-budget {_rounded_up(trial.run.totals.hbm_bytes)}", trial
    if setup.job.dram_budget is not None or not search.targets.only_hit_rate:
        roomy = unlimited(dram_budget=None)
        for units in dict.fromkeys([0, l2_units(roomy, None)]):
            if trial := _sized(search, search.sweep.changed(roomy, l2=l2_size(roomy, units))):
                trial = trimmed(search, trial)
                yield f"--dram-budget {_rounded_up(trial.run.totals.dram_bytes)}", trial
                return


def _sized(search: Search, setup: Setup) -> Trial | None:
    try:
        [lead] = search.scout.pursue([search.lead(setup)])
        [trial] = search.confirmed([lead]) if lead.trial.met else [lead.trial]
    except InputError:
        return None
    return trial if trial.met else None


def _rounded_up(size: int) -> str:
    """With room for the search to land on another size."""
    size += size // 25
    unit, unit_bytes = unit_of_bytes(size // 20)
    return f"{-(-size // unit_bytes)}{unit}"
