"""Changes that the user did not ask about, each with the least L1 that then meets the targets."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from sim.config.setup import Change, Scheme, Setup
from sim.layout.checks import check
from sim.search.hardware import Allowance, l2_size, l2_units, trimmed
from sim.search.levers import can_become, deeper_lookaheads, depth_lever, io_levers, least_change
from sim.search.ranks import sized_by_rank
from sim.search.resident import with_resident_tables
from sim.search.sizing import SizeSearch
from sim.support.units import in_rows, unit_of_bytes
from sim.trials.simulator import Trial
from ssdcache.errors import InputError

_OTHER_POLICIES = ("lru", "s3fifo", "arc")
_TOO_SERIAL, _MORE_IN_FLIGHT = ("queue depth", "shard threads"), 8
# The search cannot tell sizes apart that are closer than this.
_WORTH_NAMING = 0.97
# A split by row multiplies the caches, so it is tried only where it could save this much HBM.
_UNEVEN_BYTES = 2**28


class Alternative(NamedTuple):
    change: Change
    trial: Trial


def savings(
    search: SizeSearch, best: Trial, listed: Collection[Scheme], given: Collection[str]
) -> list[Alternative]:
    """Those that would make a recommendation cheaper, and are not among the `listed` schemes."""
    targets = search.targets

    def spent(trial: Trial) -> list[float]:
        cost = targets.minimized_cost(trial)
        return [cost.total] if cost else [trial.summary.totals.hbm_bytes, trial.layout.l1_bytes]

    def saves(trial: Trial, than: Trial) -> bool:
        pairs = list(zip(spent(trial), spent(than), strict=True))
        if trial.setup.sharding != than.setup.sharding:  # it saves what lies beside L1
            del pairs[1:]
        return targets.met(trial) and all(new < _WORTH_NAMING * old for new, old in pairs)

    options = [
        (change, setup)
        for change in _worth_trying(search, best, given)
        if (setup := _applied(search, best.setup, change))
        and (setup.scheme == best.setup.scheme or setup.scheme not in listed)
        and setup != best.setup
    ]
    setups = [best.setup, *(setup for _, setup in options)]
    own, *candidates = search.on_sample.run(map(search.candidate, setups))
    hopeful = [at for at, candidate in enumerate(candidates) if saves(candidate.trial, own.trial)]
    trials = search.confirmed((candidates[at] for at in hopeful), tight=False)
    return [
        Alternative(options[at][0], trial)
        for at, trial in zip(hopeful, trials, strict=True)
        if saves(trial, best)
    ]


def remedies(search: SizeSearch, allowance: Allowance, closest: Trial) -> list[Alternative]:
    """Where nothing that is allowed meets the targets: the least of each kind that would."""
    setup = closest.setup.changed(drives=allowance.most_drives(closest.layout))
    targets = search.targets

    def suffices(change: Change) -> bool:
        return targets.met(search.exact.trial(setup.changed(**change)))

    levers = io_levers(search.layouts.of(setup))
    alone = [change for lever in levers if (change := least_change([lever], suffices))]
    more_io = alone or filter(None, [least_change(levers, suffices)])
    found = [each for change in more_io for each in _first_met(search, setup, [change])]
    if setup.hardware.hbm_budget is not None:
        if alike := search.least_that_meets(setup.changed(hbm_budget=None)):
            trial = sized_by_rank(search, alike) or alike
            budget = _with_room(trial.summary.totals.hbm_bytes)
            trial = trimmed(search, search.exact.trial(trial.setup.changed(hbm_budget=budget)))
            found.append(Alternative(Change(hbm_budget=budget), trial))
        found += _first_met(search, setup, _by_row(closest, allowance.given))
    if setup.hardware.dram_budget is not None or not targets.only_hit_rate:
        stack, sizes = closest.layout.stack, dict.fromkeys([0, l2_units(closest.layout, None)])
        roomy = [Change(dram_budget=None, l2=l2_size(stack, units)) for units in sizes]
        # A large L1 has buffers in DRAM, which may take more of it than an L2 does.
        met = [trimmed(search, t) for each in roomy for _, t in _first_met(search, setup, [each])]
        if met:
            trial = min(met, key=lambda each: each.summary.totals.dram_bytes)
            budget = _with_room(trial.summary.totals.dram_bytes)
            found.append(Alternative(Change(dram_budget=budget), trial))
    if "offload_efficiency" in targets.short(closest) and setup.scheme.prefetch.only_looks_ahead:
        deeper = [Change(prefetch=prefetch) for prefetch in deeper_lookaheads(setup)]
        found += _first_met(search, setup, deeper)
    return found


def _worth_trying(search: SizeSearch, best: Trial, given: Collection[str]) -> Iterator[Change]:
    yield from (Change(policy=policy) for policy in _OTHER_POLICIES)
    yield from (Change(prefetch=prefetch) for prefetch in deeper_lookaheads(best.setup)[:1])
    if (
        "offload_efficiency" in search.targets.least
        and best.summary.totals.limited_by in _TOO_SERIAL
        and best.layout.stack.depth_setting in given
    ):
        lever = depth_lever(best.layout)
        if (more := min(_MORE_IN_FLIGHT * lever.now, lever.most)) > lever.now:
            yield lever.at(more)
    if resident := with_resident_tables(search.layouts, best.setup, only_declared=False):
        yield Change(place=resident.place)
    yield from _by_row(best, given)


def _by_row(trial: Trial, given: Collection[str]) -> list[Change]:
    hbm = [rank.hbm_bytes for rank in trial.summary.ranks]
    uneven = "sharding" not in given and max(hbm) - sum(hbm) / len(hbm) > _UNEVEN_BYTES
    return [Change(sharding="row")] if uneven else []


def _applied(search: SizeSearch, setup: Setup, change: Change) -> Setup | None:
    """None if it could not run."""
    layouts, changed = search.layouts, setup.changed(**change)
    with suppress(InputError):
        if "place" in change:
            changed = layouts.placed(changed.changed(l1=in_rows(0)))
        if can_become(layouts.trace, layouts.of(setup), layouts.of(changed)):
            check(layouts.trace, layouts.of(changed.changed(l1=search.grid(changed).size(0))))
            return changed
    return None


def _first_met(
    search: SizeSearch, setup: Setup, changes: Sequence[Change]
) -> Iterator[Alternative]:
    """The first with which some L1 meets the targets, if there is one."""
    for change in changes:
        changed = _applied(search, setup, change)
        if changed and (trial := search.least_that_meets(changed)):
            yield Alternative(change, trial)
            return


def _with_room(size: int) -> int:
    """A round budget, in which the search may land on another size."""
    size += size // 25
    _, unit = unit_of_bytes(size // 20)
    return -(-size // unit) * unit
