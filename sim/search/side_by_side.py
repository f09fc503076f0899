"""TorchRec's three places for a job's tables, each at its best: all in HBM, UVM and SSD."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sim.config.placement import parse_rule
from sim.config.setup import Setup
from sim.config.stacks import STACKS, find_stack
from sim.search.buying import finished, start_of, surveyed
from sim.search.hardware import Allowance
from sim.search.sizing import SizeSearch
from sim.search.targets import Targets, too_large
from sim.support.units import in_rows
from sim.trials.simulator import Trial
from ssdcache.errors import InputError

ALL_IN_HBM = "all in HBM"
# Of the recommendation's cost. Prices that we only assumed have to show a wider gap.
_PLAINLY_LESS, _PLAINLY_LESS_IF_ASSUMED = 0.9, 2 / 3


class Option(NamedTuple):
    name: str  # a stack's, or `ALL_IN_HBM`
    trial: Trial | None
    refusal: str | None = None


class Cheaper(NamedTuple):
    option: Option
    share: float  # of the recommendation's cost, with that of stalls


def side_by_side(
    search: SizeSearch, allowance: Allowance, best: Trial, bests: Sequence[Trial]
) -> list[Option]:
    """`bests` are those of the stacks that the user listed."""
    if not best.layout.stack.kernel:
        return []
    plain = best.setup.changed(place=(), l1=in_rows(0), l2=in_rows(0), drives=0)
    resident = search.layouts.placed(
        plain.changed(place=(parse_rule("hbm:inf"),), hbm_budget=None)
    ).changed(hbm_budget=plain.hardware.hbm_budget)
    options = [Option(ALL_IN_HBM, search.exact.trial(resident) if best.layout.caches else best)]
    stacks = [stack for stack in map(find_stack, STACKS) if stack.kernel]
    for stack in sorted(stacks, key=lambda stack: stack.has_drive):
        try:
            own = [trial for trial in bests if trial.setup.stack == stack.name]
            own = own or [_tuned(search, allowance, plain.changed(stack=stack.name))]
            if (trial := min(own, key=search.targets.order)).layout.caches:
                options.append(Option(stack.name, trial))
            else:
                options.append(Option(stack.name, None, "keeps every table in HBM"))
        except InputError as error:
            options.append(Option(stack.name, None, str(error)))
    return options


def plainly_cheaper(targets: Targets, best: Trial, options: Sequence[Option]) -> Cheaper | None:
    """The cheapest that meets the targets and fits, if `best` costs much more or fails."""
    prices = targets.rough_prices

    def cost(trial: Trial) -> float:
        return prices.cost(trial.layout, trial.summary).with_stalls

    shares = [
        Cheaper(option, cost(trial) / max(cost(best), 1e-9))
        for option in options
        if (trial := option.trial) and targets.met(trial) and not too_large(trial)
    ]
    most = _PLAINLY_LESS_IF_ASSUMED if prices.assumed else _PLAINLY_LESS
    cheaper = (each for each in shares if each.share <= most or not targets.met(best))
    return min(cheaper, key=lambda each: each.share, default=None)


def _tuned(search: SizeSearch, allowance: Allowance, setup: Setup) -> Trial:
    stack, workload = find_stack(setup.stack), setup.workload
    if workload.optimizer_assumed and stack.has_drive:  # it cannot run the other's default
        setup = replace(setup, workload=replace(workload, optimizer=stack.optimizer))
    start = start_of(search.layouts, setup)
    [trial] = search.confirmed([surveyed(search, allowance, start).leader], tight=True)
    return finished(search, allowance, trial, start)
