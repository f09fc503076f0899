"""Searches L1, L2 and drives over the listed policies: least HBM, then DRAM, then drives."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from sim.commands.simulate import simulate_setups
from sim.commands.tune import settings, verdicts
from sim.commands.tune.resident import resident_rule
from sim.commands.tune.result import HitRates, Tuning
from sim.commands.tune.search import Search, Trial, l1_rows, resized, smaller
from sim.commands.tune.targets import Targets, targets_of
from sim.config.prefetchers import parse_prefetch
from sim.config.setup import Setup
from sim.config.sweep import Sweep, ladder
from sim.counting.executors import open_executor
from sim.counting.running import Executor
from sim.model.ranking import cost
from sim.options import ExecutorOptions, Tune
from sim.support.units import Size, in_bytes, in_rows
from sim.traces.trace import Trace
from ssdcache.errors import InputError

_L2_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)
_OTHER_POLICIES = ("lru", "s3fifo", "arc")


def tune_trace(trace: Trace, options: Tune) -> Tuning:
    sweep = Sweep(trace, options, options, options)
    with open_executor(sweep.traces, options) as executor:
        return _tune(sweep, options, executor)


def _tune(sweep: Sweep, options: Tune, executor: Executor) -> Tuning:
    if options.cache is not None or options.load_factor or any(size.amount for size in options.l2):
        raise InputError(
            "tune finds the sizes itself; limit them with --hbm-budget and --dram-budget"
        )
    if len(sweep.devices) > 1 or len(sweep.step_times) > 1:
        raise InputError("tune takes one --device and one --step-time")
    starts, refusals = _starts(sweep)
    targets = targets_of(options, starts[0])
    search = Search(sweep, targets, executor, options.progress)
    frontiers = [
        [search.smallest_l1(sweep.changed(setup, l2=l2)) for l2 in _l2_sizes(sweep, setup, targets)]
        for setup in starts
    ]

    def order(trial: Trial) -> tuple[Any, ...]:
        shortfall = 0 if trial.met else 1 + targets.strain(trial.setup, trial.run)
        return shortfall, *cost(trial.run)

    bests = [min(frontier, key=order) for frontier in frontiers]
    # The winner of each stack is trimmed, so that stacks are compared at their best.
    for stack in sweep.stacks:
        if own := [trial for trial in bests if trial.setup.stack is stack and trial.met]:
            at = bests.index(min(own, key=order))
            bests[at] = _trimmed(sweep, search, bests[at])
    winner = bests.index(min(bests, key=order))
    best, simulations = bests[winner], search.simulations
    ssd_needed, without_ssd = verdicts.ssd_needed(sweep, best)
    sentences = [verdicts.verdict(sweep, best, targets), without_ssd, *refusals]
    return Tuning(
        trace=sweep.trace,
        targets=targets.least,
        verdict=" ".join(filter(None, sentences)),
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
        placement_map=sweep.scores(best.setup).resolved(),
        _setup=best.setup,
        _tried=search.tried(best.setup),
        _curves=partial(_miss_curves, sweep, best.setup, options.only(ExecutorOptions)),
    )


def _starts(sweep: Sweep) -> tuple[list[Setup], list[str]]:
    """A setup for each stack, policy and prefetcher that can run, and why the others cannot."""
    starts, refusals = [], []
    for stack, (policy, prefetch) in product(sweep.stacks, sweep.pairs):
        try:
            setup = sweep.setup(stack, policy, prefetch, in_rows(1), in_rows(0))
            setup.check()
            # Tables are placed in the HBM that the steps in flight leave.
            starts.append(sweep.placed(replace(setup, l1=in_rows(setup.rows_in_flight()))))
        except InputError as error:
            refusals.append(error)
    if not starts:
        raise refusals[0]
    return starts, list(dict.fromkeys(f"Left out: {error}." for error in refusals))


def _l2_size(setup: Setup, units: int) -> Size:
    """L2 is searched in the steps that the stack's setting has: whole GiB, or else rows."""
    granule = setup.stack.l2_granule_bytes
    return in_bytes(units * granule) if granule else in_rows(units)


def _l2_sizes(sweep: Sweep, setup: Setup, targets: Targets) -> list[Size]:
    """L2 spares the drive, but changes nothing about L1's hit rate."""
    stack, budget = setup.stack, setup.job.dram_budget
    row_bytes = stack.l2_row_bytes(setup.widest.row_bytes)
    if budget is None or row_bytes is None or targets.least.keys() == {"hit_rate"}:
        return [in_rows(0)]
    unit_bytes = stack.l2_granule_bytes or row_bytes
    affordable = max(budget - setup.least_memory("dram"), 0) // setup.ranks_per_host // unit_bytes
    enough = setup.most_on_a_rank(
        lambda cache: -(-cache.trace.distinct_rows * row_bytes // unit_bytes)
    )
    units = {int(min(affordable, enough) * share) for share in _L2_SHARES}
    return [_l2_size(setup, count) for count in sorted(units)]


def _trimmed(sweep: Sweep, search: Search, best: Trial) -> Trial:
    """With L1 found, give back the L2 and the drives that it does not need."""

    def least(best: Trial, enough: int, too_few: int, vary: Callable[[Setup, int], Setup]) -> Trial:
        while enough - too_few > max(enough // 50, 1):
            middle = (enough + too_few) // 2
            trial = search.trial(vary(best.setup, middle))
            best, enough, too_few = (
                (trial, middle, too_few) if trial.met else (best, enough, middle)
            )
        return best

    l2_units = int(best.setup.l2.amount) // (best.setup.stack.l2_granule_bytes or 1)
    best = least(
        best, l2_units, -1, lambda setup, units: sweep.changed(setup, l2=_l2_size(setup, units))
    )
    best = least(best, best.setup.drives, 0, lambda setup, drives: replace(setup, drives=drives))
    while rows := smaller(l1_rows(best.setup), best.setup.spec.set_rows):
        trial = search.trial(resized(sweep, best.setup, rows))
        if not trial.met:
            break
        best = trial
    return best


def _alternatives(
    sweep: Sweep, search: Search, best: Trial, listed: list[Trial]
) -> Iterator[tuple[str, Trial]]:
    setup = best.setup
    for trial in listed:
        if trial is not best:
            flags = [f"--stack {trial.setup.stack.name}"] * (len(sweep.stacks) > 1)
            flags += [f"--policy {trial.setup.policy} --prefetch {trial.setup.prefetch.name}"] * (
                len(sweep.pairs) > 1
            )
            yield " ".join(flags), trial
    deeper = parse_prefetch(f"lookahead:{max(2 * setup.prefetch.depth, 1)}")
    pairs = {f"--policy {policy}": (policy, setup.prefetch) for policy in _OTHER_POLICIES}
    pairs[f"--prefetch {deeper.name}"] = setup.policy, deeper
    for change, (policy, prefetch) in pairs.items():
        other = sweep.changed(setup, policy=policy, prefetch=prefetch)
        # Somebody who runs TorchRec has no use for what it cannot build.
        if (policy, prefetch) not in sweep.pairs and not (
            setup.stack.kernel and other.fbgemm_gaps()
        ):
            with suppress(InputError):
                yield change, search.smallest_l1(other)
    pinned = best.run.totals.pinned_rows // setup.ranks
    if setup.cache_rows < pinned:
        rows = setup.spec.capacity(pinned + setup.spec.set_rows - 1)
        yield (
            "an L1 as large as the steps in flight",
            search.trial(sweep.changed(setup, l1=in_rows(rows))),
        )
    if rule := resident_rule(sweep.trace, setup, max(setup.cache_rows, pinned)):
        with suppress(InputError):  # those tables are over the budget
            trial = search.smallest_l1(
                sweep.placed(replace(setup, l1=in_rows(0), place=(*setup.place, rule)))
            )
            if trial.met and (
                not best.met or trial.run.totals.hbm_bytes < best.run.totals.hbm_bytes
            ):
                yield f"--place {rule}", trial


def _miss_curves(sweep: Sweep, setup: Setup, where: ExecutorOptions) -> HitRates:
    found = setup.cache_rows
    distinct = setup.most_on_a_rank(lambda cache: cache.trace.distinct_rows)
    sizes = sorted({found, *ladder(min(found // 4, distinct // 16), max(distinct, found))})
    policies = dict.fromkeys([*(policy for policy, _ in sweep.pairs), "belady"])
    setups = [
        sweep.changed(setup, policy=policy, l1=in_rows(size), l2=in_rows(0))
        for policy, size in product(policies, sizes)
    ]
    curves = defaultdict(list)
    with open_executor(sweep.traces, where) as executor:
        for run in simulate_setups(sweep.trace, setups, executor):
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
            for name in ("stack", "policy", "prefetch", "cache_rows", "l2_rows", "drives", "place")
        },
        **{name: totals[name] for name in figures},
        "meets": trial.met,
        "saves_hbm_bytes": best.run.totals.hbm_bytes - totals.hbm_bytes
        if trial.met and best.met
        else None,
        "fbgemm_lacks": trial.setup.fbgemm_gaps(),
    }
