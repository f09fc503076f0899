"""From a setup without sizes to the least hardware with which it meets the targets."""

from dataclasses import replace
from typing import NamedTuple

from sim.config.setup import Change, Setup
from sim.layout.checks import check_all_but_sizes
from sim.layout.layouts import Layouts
from sim.search.hardware import Allowance, survey, trimmed, with_fewest_threads
from sim.search.ranks import ranks_can_differ, sized_by_rank
from sim.search.resident import with_resident_tables
from sim.search.sizing import Candidate, SizeSearch
from sim.support.units import in_rows
from sim.trials.simulator import Trial

_RESIDENT_SLACK = 0.01
_AS_FULL = 0.98


class Survey(NamedTuple):
    candidates: list[Candidate]
    leader: Candidate


def start_of(layouts: Layouts, setup: Setup) -> Setup:
    """It is refused if no size would let it run."""
    layout = layouts.of(layouts.placed(setup))
    check_all_but_sizes(layouts.trace, layout)
    # Tables are placed in the HBM that the steps in flight leave.
    l1 = in_rows(layouts.rows_in_flight(layout, setup.scheme.depth))
    return replace(layouts.placed(setup.changed(l1=l1)), fitted=True)


def surveyed(search: SizeSearch, allowance: Allowance, start: Setup) -> Survey:
    """Unless the user placed the tables, those that cost less in HBM go there, as L1 is found."""
    layouts, order = search.layouts, search.targets.order

    def of(setup: Setup) -> Survey:
        candidates = survey(search, allowance, setup)
        return Survey(candidates, min(candidates, key=lambda each: order(each.trial)))

    if start.place:
        return _with_fewer_drives(search, of(start))
    smallest = start.changed(l1=search.grid(start).size(0))
    found = of(with_resident_tables(layouts, smallest, True, _RESIDENT_SLACK) or start)
    while moved := with_resident_tables(layouts, found.leader.trial.setup, True):
        other = of(replace(start, place=moved.place, tiers=moved.tiers))
        if order(found.leader.trial) < order(other.leader.trial):
            break
        found = other
    return _with_fewer_drives(search, found)


def finished(search: SizeSearch, allowance: Allowance, best: Trial, start: Setup) -> Trial:
    """With no more of anything than it needs."""
    if search.targets.met(best):
        best = trimmed(search, best)
        best = sized_by_rank(search, best) or best
    elif squeezed := _within_budgets_by_rank(search, allowance, best):
        best = trimmed(search, squeezed)
    else:
        return best
    return with_fewest_threads(search, allowance, best, start)


def _with_fewer_drives(search: SizeSearch, found: Survey) -> Survey:
    """The survey skips some counts, and gives every rank the same L1."""
    (candidates, leader), targets, order = found, search.targets, search.targets.order

    def lean(trial: Trial) -> Trial:
        """More drives spare the busiest rank, which saves nothing if another is fuller."""
        ranks = trial.summary.ranks
        busiest = max(ranks, key=lambda rank: rank.unique_misses)
        if busiest.hbm_bytes > _AS_FULL * trial.summary.totals.hbm_bytes:
            return trial
        return sized_by_rank(search, trial, on_sample=True) or trial

    for step in (max(leader.trial.setup.hardware.drives // 8, 1), 1):
        while targets.met(now := leader.trial) and (drives := now.setup.hardware.drives) > step:
            setup = now.setup.changed(drives=drives - step)
            [fewer] = search.on_sample.run([search.candidate(setup)])
            if not targets.met(fewer.trial) or (
                order(now) < order(fewer.trial) and order(lean(now)) < order(lean(fewer.trial))
            ):
                break
            leader = fewer
    return Survey(list(dict.fromkeys([*candidates, leader])), leader)


def _within_budgets_by_rank(search: SizeSearch, allowance: Allowance, miss: Trial) -> Trial | None:
    """Budgets that are too small for one L1 on all ranks may hold each rank's own."""
    hardware = miss.setup.hardware
    budgets = Change(hbm_budget=hardware.hbm_budget, dram_budget=hardware.dram_budget)
    if not (any(budgets.values()) and ranks_can_differ(miss.layout, miss.setup.sharding)):
        return None
    drives = allowance.most_drives(miss.layout)
    free = miss.setup.changed(hbm_budget=None, dram_budget=None, drives=drives)
    alike = search.least_that_meets(free)
    return alike and sized_by_rank(search, alike, **budgets)
