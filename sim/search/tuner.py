"""Searches L1, L2 and drives over the listed stacks, schemes and devices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

from sim.config.setup import Change, Setup
from sim.config.sweep import ladder
from sim.model.course import Pace, SlowStart, course_of, slow_start
from sim.search.buying import Survey, finished, surveyed
from sim.search.changes import Alternative, remedies, savings
from sim.search.hardware import Allowance, trade_off
from sim.search.in_memory import InMemory, in_memory_instead
from sim.search.side_by_side import Cheaper, Option, plainly_cheaper, side_by_side
from sim.search.size_grid import Floor
from sim.search.sizing import SizeSearch
from sim.search.targets import Targets, over_budget, wear_unknown
from sim.support.ratios import complement
from sim.trials.simulator import Trial

# For each policy, the hit rate at each size of L1, in bytes.
HitRates = dict[str, dict[int, float | None]]
# A tuning can choose among the values that a user lists for these.
CHOSEN = [
    name
    for name in Change.__annotations__
    if name not in ("l1", "l2", "drives", "place", "hbm_budget", "dram_budget")
]


@dataclass(frozen=True, kw_only=True)
class Findings:
    targets: Targets
    best: Trial  # or the nearest miss
    bests: list[Trial]  # for each setup that it started from
    floor: Floor | None  # what keeps its L1 from being smaller, other than the targets
    budget_binds: bool  # no larger L1 would fit
    frontier: list[Trial]
    trade_off: list[Trial]
    runners_up: list[Alternative]
    savings: list[Alternative]
    remedies: list[Alternative]
    in_memory: InMemory | None
    side_by_side: list[Option]
    cheaper: Cheaper | None  # of those
    course: list[Pace]  # of the best
    cautious_course: list[Pace]
    cheaper_but_for_wear: Trial | None
    hit_rates: HitRates
    simulations: int

    @property
    def met(self) -> bool:
        return self.targets.met(self.best)

    @property
    def slow_start(self) -> SlowStart | None:
        return slow_start(self.cautious_course, self.targets.least) if self.met else None

    @property
    def ssd_needed(self) -> bool:
        if self.best.layout.needs_drives:
            return self.in_memory is None and self.cheaper is None
        return "dram" in over_budget(self.best)


def find_best(search: SizeSearch, allowance: Allowance, starts: Sequence[Setup]) -> Findings:
    simulator, targets, order = search.simulator, search.targets, search.targets.order
    surveys = [surveyed(search, allowance, start) for start in starts]
    bests = search.confirmed((each.leader for each in surveys), tight=True)
    simulations = simulator.simulations
    winner = bests.index(min(bests, key=order))
    frontier, others = _rivals(search, surveys[winner], bests[winner])
    # The sample may have ranked two close setups wrongly, but is trusted to have spared a drive.
    drives = bests[winner].setup.hardware.drives if targets.met(bests[winner]) else math.inf
    rivals = (trial for trial in others if trial.setup.hardware.drives <= drives)
    bests[winner] = min([bests[winner], *rivals], key=order)
    before_finishing = simulator.simulations
    # The winner of each stack is finished, so that stacks are compared at their best.
    for stack in dict.fromkeys(start.stack for start in starts):
        at = bests.index(min((trial for trial in bests if trial.setup.stack == stack), key=order))
        bests[at] = finished(search, allowance, bests[at], starts[at])
    simulations += simulator.simulations - before_finishing
    best = min(bests, key=order)
    met, setup, grid = targets.met(best), best.setup, search.grid(best.setup)
    listed = {start.scheme for start in starts if start.stack == setup.stack}
    choices, start = _choices(starts), starts[bests.index(best)]
    options = side_by_side(search, allowance, best, bests)
    return Findings(
        targets=targets,
        best=best,
        bests=bests,
        floor=grid.floor if grid.index_of(setup.l1) == 0 else None,
        budget_binds=setup.hardware.hbm_budget is not None
        and grid.index_of(setup.l1) == len(grid) - 1,
        frontier=frontier,
        trade_off=trade_off(targets, others if best is bests[winner] else [], best),
        runners_up=[
            Alternative(_difference(start, other, choices) | _other_device(best, trial), trial)
            for other, trial in zip(starts, bests, strict=True)
            if order(trial) != order(best)
        ],
        savings=savings(search, best, listed, allowance.given) if met else [],
        remedies=[] if met else remedies(search, allowance, best),
        in_memory=in_memory_instead(targets, best, options),
        side_by_side=options,
        cheaper=plainly_cheaper(targets, best, options),
        course=course_of(best.layout, simulator.records(best.layout, 0), cautious=False),
        cautious_course=course_of(best.layout, simulator.records(best.layout, 1), cautious=True),
        cheaper_but_for_wear=next(_cheaper_but_for_wear(targets, best, surveys), None),
        hit_rates=_hit_rates(search, setup),
        simulations=simulations,
    )


def _rivals(search: SizeSearch, survey: Survey, best: Trial) -> tuple[list[Trial], list[Trial]]:
    """The best for each L2, on the best's device; and those with the trade-off's."""
    (candidates, leader), device = survey, best.setup.hardware.device
    by_l2 = {
        each.trial.setup.l2: each
        for each in sorted(candidates, key=lambda c: search.targets.order(c.trial), reverse=True)
        if each.trial.setup.hardware.device == device
    }
    shown = trade_off(search.targets, [each.trial for each in candidates], leader.trial)
    others = [
        each
        for each in candidates
        if each is not leader and (each in by_l2.values() or each.trial in shown)
    ]
    trials = dict(zip(others, search.confirmed(others, tight=False), strict=True)) | {leader: best}
    frontier = [trials[by_l2[l2]] for l2 in sorted(by_l2, key=lambda l2: l2.amount)]
    return frontier, list(trials.values())


def _choices(starts: Sequence[Setup]) -> list[str]:
    """The ranks on a host are no choice of their own where they only follow the ranks."""
    hosts = {(start.hardware.ranks, start.hardware.ranks_per_host) for start in starts}
    follows = len(hosts) == len(dict(hosts))
    return [name for name in CHOSEN if not (follows and name == "ranks_per_host")]


def _difference(old: Setup, new: Setup, names: Iterable[str]) -> Change:
    before, after = old.settings(), new.settings()
    return cast(Change, {name: after[name] for name in names if after[name] != before[name]})


def _other_device(best: Trial, trial: Trial) -> Change:
    return _difference(best.setup, trial.setup, ["device"])


def _cheaper_but_for_wear(targets: Targets, best: Trial, surveys: list[Survey]) -> Iterator[Trial]:
    """The cheapest first, of those whose wear the trace is too short to show."""
    if (paid := targets.minimized_cost(best)) and not best.setup.workload.job_steps:
        prices = {
            trial: cost.total
            for trial, _ in chain(*(each.candidates for each in surveys))
            if wear_unknown(trial) and targets.met(trial) and (cost := targets.cost(trial))
        }
        yield from sorted((t for t in prices if prices[t] < paid.total), key=prices.__getitem__)


def _hit_rates(search: SizeSearch, found: Setup) -> HitRates:
    """Of setups like that one. It costs no further simulation."""
    grid = search.grid(found)
    rows, enough = grid.rows_of(found.l1), grid.all_rows
    sizes = ladder(min(rows // 4, enough // 16), max(enough, rows), 16)
    rates: HitRates = {
        "lru without lookahead": {
            layout.l1_bytes: complement(grid.lru_misses_of(layout), grid.uses)
            for layout in (grid.layout_at(found, size) for size in sizes)
        }
    }
    unlike = {"stack", "prefetch", "admit_after", "warm_start", "ranks", "sharding"}
    for setup, trial in search.exact.trials.items():
        if setup.tiers == found.tiers and not (
            setup.l1_by_rank or _difference(found, setup, unlike)
        ):
            own = rates.setdefault(setup.scheme.policy, {})
            own[trial.layout.l1_bytes] = trial.summary.totals.hit_rate
    return rates
