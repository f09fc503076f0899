"""Searches L1, L2 and drives over the listed stacks, schemes and devices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

from sim.config.setup import Change, Setup
from sim.config.sweep import ladder
from sim.search.changes import Alternative, remedies, savings
from sim.search.hardware import Allowance, survey, trade_off, trimmed
from sim.search.in_memory import InMemory, in_memory_instead
from sim.search.size_grid import Floor
from sim.search.sizing import Candidate, SizeSearch
from sim.search.targets import Targets, over_budget, wear_unknown
from sim.support.ratios import complement
from sim.trials.simulator import Trial

# For each policy, the hit rate at each size of L1.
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
    cheaper_but_for_wear: Trial | None
    hit_rates: HitRates
    simulations: int

    @property
    def met(self) -> bool:
        return self.targets.met(self.best)

    @property
    def ssd_needed(self) -> bool:
        if self.best.layout.needs_drives:
            return self.in_memory is None
        return "dram" in over_budget(self.best)


def find_best(search: SizeSearch, allowance: Allowance, starts: Sequence[Setup]) -> Findings:
    targets, order = search.targets, search.targets.order
    surveys = [survey(search, allowance, start) for start in starts]
    bests = search.confirmed((_leader(allowance, each) for each in surveys), tight=True)
    simulations = search.simulations
    winner = bests.index(min(bests, key=order))
    frontier, others = _rivals(search, allowance, surveys[winner], bests[winner])
    # The sample may have ranked two close setups wrongly.
    bests[winner] = min([bests[winner], *filter(allowance.allows, others)], key=order)
    before_trimming = search.simulations
    # The winner of each stack is trimmed, so that stacks are compared at their best.
    for stack in dict.fromkeys(start.stack for start in starts):
        if own := [trial for trial in bests if trial.setup.stack == stack and targets.met(trial)]:
            at = bests.index(min(own, key=order))
            bests[at] = trimmed(search, bests[at])
    simulations += search.simulations - before_trimming
    best = min(bests, key=order)
    met, setup, grid = targets.met(best), best.setup, search.grid(best.setup)
    listed = {start.scheme for start in starts if start.stack == setup.stack}
    choices = _choices(starts)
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
            Alternative(_difference(setup, trial.setup, choices), trial)
            for trial in bests
            if order(trial) != order(best)
        ],
        savings=savings(search, best, listed) if met else [],
        remedies=[] if met else remedies(search, best, allowance.most_drives(best.layout)),
        in_memory=in_memory_instead(targets, best),
        cheaper_but_for_wear=next(_cheaper_but_for_wear(targets, best, surveys), None),
        hit_rates=_hit_rates(search, setup),
        simulations=simulations,
    )


def _leader(allowance: Allowance, candidates: list[Candidate]) -> Candidate:
    allowed = (each for each in candidates if allowance.allows(each.trial))
    return min(allowed, key=lambda each: allowance.targets.order(each.trial))


def _rivals(
    search: SizeSearch, allowance: Allowance, candidates: list[Candidate], best: Trial
) -> tuple[list[Trial], list[Trial]]:
    """The smallest L1 for each L2, with all the drives allowed; and those with the trade-off's."""
    leader, device = _leader(allowance, candidates), best.setup.hardware.device
    by_l2 = {
        each.trial.setup.l2: each
        for each in candidates
        if each.trial.setup.hardware.device == device and allowance.allows(each.trial)
    }
    shown = trade_off(search.targets, [each.trial for each in candidates], leader.trial)
    others = [
        each
        for each in candidates
        if each is not leader and (each in by_l2.values() or each.trial in shown)
    ]
    trials = dict(zip(others, search.confirmed(others, tight=False), strict=True)) | {leader: best}
    return [trials[each] for each in by_l2.values()], list(trials.values())


def _choices(starts: Sequence[Setup]) -> list[str]:
    """The ranks on a host are no choice of their own where they only follow the ranks."""
    hosts = {(start.hardware.ranks, start.hardware.ranks_per_host) for start in starts}
    follows = len(hosts) == len(dict(hosts))
    return [name for name in CHOSEN if not (follows and name == "ranks_per_host")]


def _difference(old: Setup, new: Setup, names: Iterable[str]) -> Change:
    before, after = old.settings(), new.settings()
    return cast(Change, {name: after[name] for name in names if after[name] != before[name]})


def _cheaper_but_for_wear(
    targets: Targets, best: Trial, surveys: list[list[Candidate]]
) -> Iterator[Trial]:
    """The cheapest first, of those whose wear the trace is too short to show."""
    if (paid := targets.minimized_cost(best)) and not best.setup.workload.job_steps:
        prices = {
            trial: cost.total
            for trial, _ in chain(*surveys)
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
            layout.cache_rows: complement(grid.lru_misses_of(layout), grid.uses)
            for layout in (grid.layout_at(found, size) for size in sizes)
        }
    }
    unlike = {"stack", "prefetch", "admit_after", "warm_start", "ranks", "sharding"}
    for setup, trial in search.exact.trials.items():
        if setup.tiers == found.tiers and not _difference(found, setup, unlike):
            own = rates.setdefault(setup.scheme.policy, {})
            own[trial.layout.cache_rows] = trial.summary.totals.hit_rate
    return rates
