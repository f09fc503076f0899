"""Runs a list of setups through the planner and the device model, and compares them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.counting.driver import Counts
from sim.counting.executors import open_executor
from sim.counting.running import Executor
from sim.counting.task import Task, task_of
from sim.model import advice
from sim.model.comparison import comparisons, knees
from sim.model.estimates import estimated, whole_job
from sim.model.verdict import verdict
from sim.options import Simulate
from sim.results import Figures, Result, Run, changed
from sim.support.progress import Progress, silent
from sim.support.ratios import ratio
from sim.traces.trace import Trace
from ssdcache.errors import Error

_FOLDED_FROM_STEPS, _MOST_FOLDED_ROWS = 2**12, 6


def simulate_trace(trace: Trace, options: Simulate) -> Result:
    sweep = Sweep(trace, options, options, options)
    setups = sweep.setups()
    with open_executor(sweep.traces, options) as executor:
        runs = simulate_setups(trace, setups, executor, options.progress)
    return compared(sweep, setups, runs)


def simulate_setups(
    trace: Trace, setups: Sequence[Setup], executor: Executor, progress: Progress = silent
) -> list[Run]:
    groups = list(map(tasks_of, setups))
    tasks = list(dict.fromkeys(t for group in groups if isinstance(group, list) for t in group))
    outcomes = dict(zip(tasks, executor.run(tasks, progress), strict=True))
    return [
        predicted_run(
            trace, setup, [outcomes[t] for t in group] if isinstance(group, list) else [group]
        )
        for setup, group in zip(setups, groups, strict=True)
    ]


def tasks_of(setup: Setup) -> list[Task] | Error:
    """One for each cache, or why the setup cannot run."""
    try:
        setup.check()
    except Error as error:
        return error
    tasks = [task_of(setup, cache) for cache in setup.caches]
    return [tasks[0]._replace(folds=True)] if _worth_folding(setup, tasks) else tasks


def _worth_folding(setup: Setup, tasks: Sequence[Task]) -> bool:
    """Many tiny steps, whose records nothing lays beside others step by step."""
    trace, alone = setup.widest.trace, len(tasks) == 1 and not setup.resident
    plain = not (setup.forecasts or trace.sample or setup.prefetch.kind.predicts)
    tiny = trace.steps >= max(_FOLDED_FROM_STEPS, len(trace.rows) // _MOST_FOLDED_ROWS)
    return alone and plain and tiny and not tasks[0].memtable_rows


def predicted_run(trace: Trace, setup: Setup, outcomes: Sequence[Counts | Error]) -> Run:
    config = Figures(setup.to_dict(trace))
    counts = [outcome for outcome in outcomes if isinstance(outcome, Counts)]
    if len(counts) < len(outcomes):
        return Run(config=config, error=next(o for o in outcomes if isinstance(o, Error)))
    summary = estimated(trace, setup, counts)
    basis = {
        "counters": "forecast" if setup.forecasts else "sampled" if trace.sample else "exact",
        "times": f"predicted: {setup.device.basis if setup.stack.has_drive else 'link bandwidth'}",
        "step_time": setup.step_time_basis,
        "stack": setup.stack.basis,
    }
    return Run(
        config=config,
        totals=Figures(summary.totals),
        steps=summary.steps,
        verdict=partial(
            verdict, summary.totals, summary.details, setup, partial(whole_job, setup, counts)
        ),
        warnings=list(advice.warnings(trace, setup, summary, sum(c.unknown_keys for c in counts))),
        details=Figures({"basis": basis, "fbgemm_lacks": setup.fbgemm_gaps(), **summary.details}),
    )


def compared(sweep: Sweep, setups: Sequence[Setup], runs: Sequence[Run]) -> Result:
    """Adds what only a comparison shows: the distance to `belady`, and which settings win."""
    errors = [run.error for run in runs if run.error]
    if len(errors) == len(runs):
        raise errors[0]
    pairs = list(zip(setups, runs, strict=True))
    optimum = {
        _all_but(setup, policy=""): run.totals.unique_misses
        for setup, run in pairs
        if setup.policy == "belady" and not run.error
    }
    ranked = []
    for setup, run in pairs:
        if not run.error:
            times = ratio(run.totals.unique_misses, optimum.get(_all_but(setup, policy="")))
            excess = {"misses_over_belady": None if times is None else times - 1}
            run = changed(run, totals=Figures({**run.totals, **excess}))
        ranked.append(run)
    details: dict[str, Any] = {"knees": knees(pairs), "comparisons": comparisons(pairs)}
    if sweep.job.place or sweep.run.details:
        details["placement_map"] = sweep.scores(setups[0]).resolved()
    return Result(trace=sweep.trace, runs=ranked, details=Figures(details))


def _all_but(setup: Setup, **blanked: Any) -> Setup:
    """A key for the setups that differ only in those fields. Sizes count as asked, not rounded."""
    return replace(setup, caches=(), resident=(), **blanked)
