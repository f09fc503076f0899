"""Runs a sweep through the planner and the drive model, and compares its runs."""

from collections.abc import Sequence

from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.layout.layouts import Layouts, scores_of
from sim.model.ceiling import find_ceiling
from sim.model.comparison import Comparer
from sim.model.ranking import KEEPS_UP, best_value, speed_kept
from sim.options import SetupOptions, Simulate
from sim.results.runs import Result, Run
from sim.search.remedy import find_remedy
from sim.traces.trace import Trace
from sim.trials.simulator import Trial, open_simulator
from sim.wording.runs import run_of


def simulate_trace(trace: Trace, options: Simulate) -> Result:
    layouts = Layouts(trace, options.jobs)
    settings, given = options.only(SetupOptions), options.given()
    setups = placed_setups(layouts, settings)
    with open_simulator(layouts, options) as simulator:
        trials = simulator.run(setups, options.progress)
        runs = [run_of(trace, trial, given) for trial in trials]
        # A search takes some twenty timings, so it is only for the run that the verdict speaks of.
        timed = [run for run in runs if run.totals.get("offload_efficiency") is not None]
        if timed and speed_kept(best := best_value(timed)) < KEEPS_UP:
            trial = trials[at := runs.index(best)]
            assert isinstance(trial, Trial)
            runs[at] = run_of(trace, trial, given, find_remedy(simulator, trial))
    for at, trial in enumerate(trials if options.details and not trace.sample else ()):
        if (
            isinstance(trial, Trial)
            and trial.setup.workload.step_time_ms
            and not trial.layout.forecasts
        ):
            ceiling = find_ceiling(layouts.parts, [(trial.layout, trial.summary)])
            runs[at] = runs[at].with_totals(efficiency_ceiling=ceiling.efficiency)
    return compared(trace, settings, setups, runs)


def placed_setups(layouts: Layouts, options: SetupOptions) -> list[Setup]:
    return list(map(layouts.placed, Sweep(layouts.trace, options).setups(layouts.choose_sizes)))


def compared(
    trace: Trace, options: SetupOptions, setups: Sequence[Setup], runs: Sequence[Run]
) -> Result:
    """Adds what only a comparison shows: the distance to `belady`, and which settings win."""
    errors = [run.error for run in runs if run.error]
    if len(errors) == len(runs):
        raise errors[0]
    comparer, shows_map = Comparer(setups, runs, options.given()), options.place or options.details
    return Result(
        trace=trace,
        runs=comparer.with_distances(),
        comparisons=comparer.comparisons(),
        knees=comparer.knees(),
        placement_map=scores_of(setups[0].stack, setups[0].place).resolved() if shows_map else [],
    )
