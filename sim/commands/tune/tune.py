"""From `tune`'s options to its result."""

from typing import cast

from sim.commands.tune.replay_command import replay_command
from sim.commands.tune.result import Offloading, TunedSetup, Tuning
from sim.commands.tune.settings import settings_of
from sim.config.setup import Change, Setup
from sim.config.sweep import SETTINGS, Sweep
from sim.layout.layouts import Layouts, scores_of
from sim.options import LayoutOptions, SetupOptions, Tune
from sim.search.buying import start_of
from sim.search.changes import Alternative
from sim.search.hardware import Allowance
from sim.search.side_by_side import Option
from sim.search.sizing import SizeSearch
from sim.search.targets import over_budget, targets_of, too_large
from sim.search.tuner import CHOSEN, Findings, find_best
from sim.traces.trace import Trace
from sim.trials.simulator import Trial, open_simulator
from sim.wording import tuning
from sim.wording.runs import run_of
from sim.wording.scope import assumed_optimizer, sentences
from sim.wording.settings import change_as_flags
from ssdcache.errors import InputError

_ALWAYS_NAMED = ("stack", "policy", "prefetch", "device")


def tune_trace(trace: Trace, options: Tune) -> Tuning:
    given, layouts = options.given(), Layouts(trace, options.jobs)
    if given.keys() & {"cache", "load_factor"} or any(size.amount for size in options.values("l2")):
        raise InputError(
            "tune finds the sizes itself; limit them with --hbm-budget and --dram-budget"
        )
    if spelled := [option.flag for name, option in LayoutOptions.declared.items() if name in given]:
        raise InputError(f"tune lays the caches out itself; {spelled[0]} is for simulate or replay")
    listed = [name for name in SETTINGS if len(options.values(name)) > 1]
    if fixed := [name for name in listed if name not in (*CHOSEN, "drives")]:
        raise InputError(f"tune takes one {options.declared[fixed[0]].flag}")
    drives = max(options.values("drives"))
    sweep = Sweep(trace, options.only(SetupOptions).changed(cache=1, drives=drives))
    devices = list(sweep.devices.values())
    setups = [s for s in sweep.setups(layouts.choose_sizes) if s.hardware.device is devices[0]]
    starts, refusals = _starts(layouts, setups)
    targets = targets_of(options, starts[0].workload, devices, "drives" in given)
    allowance = Allowance(devices, drives if "drives" in given else None, given.keys())
    with open_simulator(layouts, options) as simulator:
        search = SizeSearch(simulator, targets, options.min_cache, options.progress)
        found = find_best(search, allowance, starts)
        with_steps = simulator.run([trial.setup for trial in found.bests])

    best, settings = found.best, found.best.setup.settings()
    start = starts[found.bests.index(best)].settings()
    chosen = {
        name: settings[name]
        for name in CHOSEN
        if name not in _ALWAYS_NAMED and (name in listed or settings[name] != start[name])
    }
    runs = dict(zip(found.bests, (run_of(trace, t, given) for t in with_steps), strict=True))
    return Tuning(
        trace=trace,
        targets=targets.of(best),
        minimize=targets.minimize,
        verdict=sentences(
            *tuning.verdict(found, cast(Change, chosen), "stack" in given),
            *refusals,
            assumed_optimizer(best.setup.workload),
        ),
        recommendation=runs[best] if found.met else None,
        closest=None if found.met else runs[best],
        runs=list(runs.values()),
        margins=targets.margins(best),
        cost=targets.cost(best),
        prices=targets.prices,
        slow_start=found.slow_start,
        side_by_side=[_offloading(found, option) for option in found.side_by_side],
        settings=settings_of(best.layout) if found.met else None,
        replay_command=replay_command(layouts, options, best, chosen) if found.met else None,
        frontier=[_tuned(found, trial) for trial in found.frontier],
        trade_off=[_tuned(found, trial) for trial in found.trade_off],
        alternatives=_alternatives(found, found.runners_up + found.savings),
        remedies=_alternatives(found, found.remedies),
        warnings=[*runs[best].warnings, *tuning.warnings(found)],
        ssd_needed=found.ssd_needed,
        simulations=found.simulations,
        placement_map=scores_of(best.setup.stack, best.setup.place).resolved(),
        scope=tuning.opening(found),
        hit_rates=found.hit_rates,
        course=found.course,
        cautious_course=found.cautious_course,
        _layout=best.layout,
    )


def _starts(layouts: Layouts, setups: list[Setup]) -> tuple[list[Setup], list[str]]:
    """Those that can run, and why the others cannot."""
    starts, refusals = [], []
    for setup in setups:
        try:
            starts.append(start_of(layouts, setup))
        except InputError as error:
            refusals.append(error)
    if not starts:
        raise refusals[0]
    return starts, list(dict.fromkeys(f"Left out: {error}." for error in refusals))


def _alternatives(found: Findings, alternatives: list[Alternative]) -> list[TunedSetup]:
    return [_tuned(found, trial, change_as_flags(change)) for change, trial in alternatives]


def _offloading(found: Findings, option: Option) -> Offloading:
    trial = option.trial
    return Offloading(
        name=option.name,
        setup=_tuned(found, trial) if trial else None,
        cost=found.targets.cost(trial) if trial else None,
        refusal=option.refusal,
    )


def _tuned(found: Findings, trial: Trial, change: str | None = None) -> TunedSetup:
    setup, layout, totals = trial.setup, trial.layout, trial.summary.totals
    cost, met = found.targets.cost(trial), found.targets.met(trial)
    saved = found.best.summary.totals.hbm_bytes - totals.hbm_bytes
    figures = ("hbm_bytes", "dram_bytes", "hit_rate", "offload_efficiency", "ssd_life_days")
    return TunedSetup(
        change=change,
        stack=setup.stack,
        policy=setup.scheme.policy,
        prefetch=setup.scheme.prefetch.name,
        cache_rows=layout.cache_rows,
        l1_bytes=layout.l1_bytes,
        l2_rows=layout.l2_rows,
        l2_bytes=layout.l2_bytes,
        device=setup.hardware.device.name,
        drives=setup.hardware.drives,
        shards=setup.storage.shards,
        queue_depth=setup.storage.queue_depth,
        optimizer=setup.workload.optimizer,
        place=[rule.text for rule in setup.place],
        **{name: totals[name] for name in figures},
        offload_efficiency_low=trial.summary.cautious("offload_efficiency"),
        ssd_life_days_low=found.targets.reached(trial, "ssd_life_days"),
        cost=cost.total if cost else None,
        meets=met,
        fits=not (over_budget(trial) or too_large(trial)),
        chosen=trial is found.best,
        saves_hbm_bytes=saved if met and found.met else None,
        fbgemm_lacks=layout.stack.fbgemm_gaps(layout.caches),
    )
