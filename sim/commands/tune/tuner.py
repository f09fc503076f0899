"""Searches L1, L2 and drives over the listed stacks, policies and devices."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from sim.commands.tune import alternatives, curves, hardware, settings, verdicts
from sim.commands.tune.remedies import remedies
from sim.commands.tune.result import Tuning
from sim.commands.tune.search import Candidate, Search
from sim.commands.tune.targets import Trial, targets_of
from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.counting.executors import open_executor
from sim.counting.running import Executor
from sim.options import ExecutorOptions, Tune
from sim.support.units import in_rows
from sim.traces.trace import Trace
from ssdcache.errors import InputError


def tune_trace(trace: Trace, options: Tune) -> Tuning:
    if options.cache is not None or options.load_factor or any(size.amount for size in options.l2):
        raise InputError(
            "tune finds the sizes itself; limit them with --hbm-budget and --dram-budget"
        )
    sweep = Sweep(trace, options, options, options)
    if len(sweep.step_times) > 1:
        raise InputError("tune takes one --step-time")
    with open_executor(sweep.traces, options) as executor:
        return _tune(sweep, options, executor)


def _tune(sweep: Sweep, options: Tune, executor: Executor) -> Tuning:
    starts, refusals = _starts(sweep)
    targets = targets_of(options, starts[0])
    search = Search(sweep, targets, executor, options)
    surveys = [hardware.survey(search, start) for start in starts]
    bests = search.confirmed(_leader(search, leads) for leads in surveys)
    simulations = search.judge.simulations
    winner = bests.index(min(bests, key=targets.order))
    frontier, others = _rivals(search, surveys[winner], bests[winner])
    # The sample may have ranked two close setups wrongly.
    allowed = [trial for trial in others if hardware.is_allowed(search, trial)]
    bests[winner] = min([bests[winner], *allowed], key=targets.order)
    before_trimming = search.judge.simulations
    # The winner of each stack is trimmed, so that stacks are compared at their best.
    for stack in sweep.stacks:
        if own := [trial for trial in bests if trial.setup.stack is stack and trial.met]:
            at = bests.index(min(own, key=targets.order))
            bests[at] = hardware.trimmed(search, bests[at])
    simulations += search.judge.simulations - before_trimming
    best = min(bests, key=targets.order)
    others = [
        t
        for t in others
        if t.setup.stack is best.setup.stack and t.setup.policy == best.setup.policy
    ]
    savings = alternatives.improvements(search, best) if best.met else []
    changes = [*alternatives.listed(search, best, bests), *savings]
    cures = [] if best.met else remedies(search, best)
    ssd_needed, without_ssd = verdicts.ssd_needed(search, best)
    point = partial(_point, search, best)
    return Tuning(
        trace=sweep.trace,
        targets=targets.least,
        minimize=targets.minimize,
        verdict=" ".join(
            filter(None, [verdicts.verdict(search, best, cures, savings), without_ssd, *refusals])
        ),
        recommendation=best.run if best.met else None,
        closest=None if best.met else best.run,
        runs=[trial.run for trial in bests],
        margins=targets.margins(best.run),
        cost=targets.cost(best),
        settings=settings.settings(sweep, best.setup) if best.met else None,
        frontier=list(map(point, frontier)),
        trade_off=[point(t) | {"chosen": t is best} for t in hardware.trade_off(others, best)],
        alternatives=[{"change": change} | point(trial) for change, trial in changes],
        remedies=[{"change": change} | point(trial) for change, trial in cures],
        warnings=list(verdicts.warnings(search, best, chain(*surveys))),
        ssd_needed=ssd_needed,
        simulations=simulations,
        placement_map=sweep.scores(best.setup).resolved(),
        _scope=verdicts.opening(search, best),
        _setup=best.setup,
        _tried=curves.already_known(search, best.setup),
        _curves=partial(curves.simulated, sweep, best.setup, options.only(ExecutorOptions)),
    )


def _starts(sweep: Sweep) -> tuple[list[Setup], list[str]]:
    """A setup for each stack, policy and prefetcher that can run, and why the others cannot."""
    starts, refusals = [], []
    for stack in sweep.stacks:
        for policy, prefetch in sweep.pairs(stack):
            try:
                setup = sweep.setup(stack, policy, prefetch, in_rows(1), in_rows(0))
                setup.check_choices()
                # Tables are placed in the HBM that the steps in flight leave.
                starts.append(sweep.placed(replace(setup, l1=in_rows(setup.rows_in_flight()))))
            except InputError as error:
                refusals.append(error)
    if not starts:
        raise refusals[0]
    return starts, list(dict.fromkeys(f"Left out: {error}." for error in refusals))


def _leader(search: Search, leads: list[Candidate]) -> Candidate:
    allowed = (lead for lead in leads if hardware.is_allowed(search, lead.trial))
    return min(allowed, key=lambda lead: search.targets.order(lead.trial))


def _rivals(search: Search, leads: list[Candidate], best: Trial) -> tuple[list[Trial], list[Trial]]:
    """The smallest L1 for each L2, with all the drives allowed; and those with the trade-off's."""
    leader = _leader(search, leads)
    by_l2 = {
        lead.trial.setup.l2: lead
        for lead in leads
        if lead.trial.setup.device == best.setup.device and hardware.is_allowed(search, lead.trial)
    }
    shown = hardware.trade_off([lead.trial for lead in leads], leader.trial)
    wanted = [
        lead for lead in leads if lead in by_l2.values() or any(lead.trial is t for t in shown)
    ]
    others = [lead for lead in wanted if lead is not leader]
    trials = dict(
        zip((lead.trial.setup for lead in others), search.confirmed(loose=others), strict=True)
    )
    trials[leader.trial.setup] = best
    return [trials[lead.trial.setup] for lead in by_l2.values()], list(trials.values())


def _point(search: Search, best: Trial, trial: Trial) -> dict[str, Any]:
    config, totals, cost = trial.run.config, trial.run.totals, search.targets.cost(trial)
    choices = ("stack", "policy", "prefetch", "cache_rows", "l2_rows", "device", "drives", "place")
    figures = ("hbm_bytes", "dram_bytes", "hit_rate", "offload_efficiency", "ssd_life_days")
    return {
        **{name: config[name] for name in choices},
        **{name: totals[name] for name in figures},
        "cost": cost and cost["total"],
        "meets": trial.met,
        "saves_hbm_bytes": best.run.totals.hbm_bytes - totals.hbm_bytes
        if trial.met and best.met
        else None,
        "fbgemm_lacks": trial.setup.fbgemm_gaps(),
    }
