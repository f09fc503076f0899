"""Searches L1, L2 and drives over the listed policies: least HBM, then DRAM, then drives."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sim.commands.simulate import simulate_setups
from sim.commands.tune import settings, verdicts
from sim.commands.tune.resident import resident_rule
from sim.commands.tune.result import HitRates, Tuning
from sim.commands.tune.search import Search, Trial, resized, smaller
from sim.commands.tune.targets import Targets, targets_of
from sim.config.placement import Scores
from sim.config.prefetchers import parse_prefetch
from sim.config.setup import Setup
from sim.config.sizes import L2_OVERHEAD_BYTES
from sim.config.sweep import Sweep, ladder
from sim.counting.executors import open_executor
from sim.counting.tasks import Executor
from sim.model import memory
from sim.model.ranking import cost
from sim.options import ExecutorOptions, Tune
from sim.traces.trace import Trace
from ssdcache.errors import InputError
from ssdcache.planner.policies import POLICIES

_L2_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)
_BETTER_POLICIES = ("lru", "s3fifo", "arc")


def tune_trace(trace: Trace, options: Tune) -> Tuning:
    sweep = Sweep(trace, options, options, options)
    with open_executor(sweep.rank_traces, options) as executor:
        return _tune(sweep, options, executor)


def _tune(sweep: Sweep, options: Tune, executor: Executor) -> Tuning:
    if options.cache is not None or options.load_factor or any(size.amount for size in options.l2):
        raise InputError(
            "tune finds the sizes itself; limit them with --hbm-budget and --dram-budget"
        )
    if len(sweep.devices) > 1 or len(sweep.step_times) > 1:
        raise InputError("tune takes one --device and one --step-time")
    targets = targets_of(options, sweep.base)
    search = Search(sweep, targets, executor, options.progress)
    frontiers = []
    for policy, prefetch in sweep.pairs:
        # Tables are placed in what the steps in flight, which HBM must hold, leave of its budget.
        in_flight = max(
            trace.most_pinned(prefetch.depth) for trace in sweep.cached_traces(sweep.base)
        )
        setup = sweep.setup(
            policy, prefetch, in_flight * any(tier.cached for tier in sweep.base.cache.tiers), 0
        )
        setup = replace(setup, drives=max(options.drives))
        frontiers.append(
            [
                search.smallest_l1(resized(setup, l2_rows=rows))
                for rows in _l2_sizes(sweep, setup, targets)
            ]
        )

    def order(trial: Trial) -> tuple[Any, ...]:
        shortfall = 0 if trial.met else 1 + targets.strain(trial.setup, trial.run)
        return shortfall, *cost(trial.run)

    bests = [min(frontier, key=order) for frontier in frontiers]
    winner = bests.index(min(bests, key=order))
    if bests[winner].met:
        bests[winner] = _trimmed(search, bests[winner])
    best, simulations = bests[winner], search.simulations
    ssd_needed, without_ssd = verdicts.ssd_needed(sweep, best)
    return Tuning(
        trace=sweep.trace,
        targets=targets.least,
        verdict=" ".join(filter(None, [verdicts.verdict(best, targets), without_ssd])),
        recommendation=best.run if best.met else None,
        closest=None if best.met else best.run,
        runs=[trial.run for trial in bests],
        margins=targets.margins(best.run),
        settings=settings.settings(sweep, best.setup) if best.met else None,
        frontier=[_point(trial, best) for trial in frontiers[winner]],
        alternatives=[
            {"change": change} | _point(trial, best)
            for change, trial in _alternatives(sweep, search, best, bests)
        ],
        ssd_needed=ssd_needed,
        simulations=simulations,
        placement_map=sweep.scores.resolved(),
        _tried=search.tried(best.setup),
        _curves=partial(_miss_curves, sweep, best.setup, options.only(ExecutorOptions)),
    )


def _l2_sizes(sweep: Sweep, setup: Setup, targets: Targets) -> list[int]:
    """L2 spares the drive, but changes nothing about L1's hit rate."""
    if setup.job.dram_budget is None or targets.least.keys() == {"hit_rate"}:
        return [0]
    traces = sweep.cached_traces(setup)
    used = [sum(memory.dram(trace, setup).values()) for trace in traces]
    per_host = setup.ranks_per_host
    left = setup.job.dram_budget - max(
        sum(used[at : at + per_host]) for at in range(0, len(used), per_host)
    )
    affordable = max(left, 0) // per_host // (setup.shape.row_bytes + L2_OVERHEAD_BYTES)
    largest = min(affordable, max(trace.distinct_rows for trace in traces))
    return sorted({int(largest * share) for share in _L2_SHARES})


def _trimmed(search: Search, best: Trial) -> Trial:
    """With L1 found, give back the L2 and the drives that it does not need."""

    def least(best: Trial, enough: int, too_few: int, vary: Callable[[Setup, int], Setup]) -> Trial:
        while enough - too_few > max(enough // 50, 1):
            middle = (enough + too_few) // 2
            trial = search.trial(vary(best.setup, middle))
            best, enough, too_few = (
                (trial, middle, too_few) if trial.met else (best, enough, middle)
            )
        return best

    best = least(
        best, best.setup.cache.l2_rows, -1, lambda setup, rows: resized(setup, l2_rows=rows)
    )
    best = least(best, best.setup.drives, 0, lambda setup, drives: replace(setup, drives=drives))
    while rows := smaller(best.setup.cache.cache_rows, best.setup.cache.spec.set_rows):
        trial = search.trial(resized(best.setup, cache_rows=rows))
        if not trial.met:
            break
        best = trial
    return best


def _alternatives(
    sweep: Sweep, search: Search, best: Trial, listed: list[Trial]
) -> Iterator[tuple[str, Trial]]:
    setup, cache = best.setup, best.setup.cache
    for trial in listed:
        if trial is not best:
            yield (
                f"--policy {trial.setup.cache.policy} --prefetch {trial.setup.cache.prefetch.name}",
                trial,
            )
    for policy in _BETTER_POLICIES:
        if (policy, cache.prefetch) not in sweep.pairs and not cache.prefetch.refusal(policy):
            yield f"--policy {policy}", search.smallest_l1(resized(setup, policy=policy))
    deeper = parse_prefetch(f"lookahead:{max(2 * cache.prefetch.depth, 1)}")
    if (cache.policy, deeper) not in sweep.pairs:
        yield f"--prefetch {deeper.name}", search.smallest_l1(resized(setup, prefetch=deeper))
    pinned = best.run.totals.pinned_rows // cache.ranks
    if cache.cache_rows < pinned:
        rows = cache.spec.capacity(pinned + cache.spec.set_rows - 1)
        yield "an L1 as large as the steps in flight", search.trial(resized(setup, cache_rows=rows))
    if rule := resident_rule(sweep.trace, setup, max(cache.cache_rows, pinned)):
        with suppress(InputError):  # those tables are over the budget
            trial = search.smallest_l1(
                sweep.placed(resized(setup, cache_rows=0), Scores([*setup.place, rule]))
            )
            if trial.met and (
                not best.met or trial.run.totals.hbm_bytes < best.run.totals.hbm_bytes
            ):
                yield f"--place {rule}", trial


def _miss_curves(sweep: Sweep, setup: Setup, where: ExecutorOptions) -> HitRates:
    found = setup.cache.cache_rows
    distinct = max(trace.distinct_rows for trace in sweep.cached_traces(setup))
    sizes = sorted({found, *ladder(min(found // 4, distinct // 16), max(distinct, found))})
    policies = dict.fromkeys([*(policy for policy, _ in sweep.pairs), "belady"])
    setups = [
        resized(setup, policy=policy, cache_rows=POLICIES[policy].capacity(size), l2_rows=0)
        for policy in policies
        for size in sizes
        if not setup.cache.prefetch.refusal(policy)
    ]
    curves = defaultdict(list)
    with open_executor(sweep.rank_traces, where) as executor:
        for run in simulate_setups(sweep.rank_traces, setups, executor):
            if not run.error:
                curves[run.config.policy].append(
                    {"cache_rows": run.config.cache_rows, "hit_rate": run.totals.hit_rate}
                )
    return dict(curves)


def _point(trial: Trial, best: Trial) -> dict[str, Any]:
    config, totals = trial.run.config, trial.run.totals
    figures = ("hbm_bytes", "dram_bytes", "hit_rate", "offload_efficiency", "ssd_life_days")
    return {
        **{
            name: config[name]
            for name in ("policy", "prefetch", "cache_rows", "l2_rows", "drives", "place")
        },
        **{name: totals[name] for name in figures},
        "meets": trial.met,
        "saves_hbm_bytes": best.run.totals.hbm_bytes - totals.hbm_bytes
        if trial.met and best.met
        else None,
        "fbgemm_lacks": trial.setup.cache.fbgemm_gaps(),
    }
