"""Runs the baseline, fits every other scheme to its memory, and ranks them under the ceiling."""

from sim.commands.compare.fitting import Fitter
from sim.commands.compare.schemes import built_in, named
from sim.commands.simulate import placed_setups
from sim.config.setup import Setup
from sim.layout.layouts import Layouts
from sim.model.ceiling import find_ceiling
from sim.model.excerpt import excerpt
from sim.model.ranking import is_optimum, ranked
from sim.options import Compare, SetupOptions, Simulate
from sim.results.ranking import LeftOut, Ranking, Timeline
from sim.traces.trace import Trace
from sim.trials.simulator import Failure, Trial, open_simulator
from sim.wording.ranking import ranking_scope, ranking_verdict, scheme_flags
from sim.wording.runs import run_of
from ssdcache.errors import InputError


def compare_trace(trace: Trace, options: Compare) -> Ranking:
    trace.require_whole("compare, whose ceiling is exact,")
    layouts = Layouts(trace, options.jobs)
    setup, joining = _baseline(layouts, options.only(SetupOptions)), named(trace, options)
    with open_simulator(layouts, options.only(Simulate)) as simulator:
        [baseline] = simulator.run([setup], options.progress)
        if isinstance(baseline, Failure):
            raise baseline.error
        if not baseline.layout.caches:
            raise InputError("every table lies in HBM, so there is no cache to compare schemes in")
        fitter = Fitter(simulator, baseline)
        schemes = list(dict.fromkeys([setup.scheme, *built_in(trace, fitter), *joining]))
        outcomes, too_large = fitter.run(schemes[1:], options.progress)
        done = [baseline, *(each for each in outcomes if isinstance(each, Trial))]
        ceiling = find_ceiling(layouts.parts, [(each.layout, each.summary) for each in done])
        given = options.given().keys() - {"policy", "prefetch"}
        trials = {
            run_of(trace, each, given).with_totals(efficiency_ceiling=ceiling.efficiency): each
            for each in done
        }
        first, *others = trials
        # Of those that tie in all else, the baseline is no change, and a short view is simplest.
        others.sort(key=lambda run: trials[run].setup.scheme.prefetch.steps_ahead)
        runs = ranked([first, *others])
        timelines: dict[int, Timeline] = {}
        for run in trials if options.timelines else ():
            layout, like = trials[run].layout, timelines.get(runs.index(first))
            timelines[runs.index(run)] = excerpt(layout, simulator.records(layout), run, like)
    best = next(run for run in runs if not is_optimum(run))
    return Ranking(
        trace=trace,
        runs=runs + [run_of(trace, each, given) for each in outcomes if isinstance(each, Failure)],
        verdict=ranking_verdict(runs, best, first, ceiling, trials[best].layout),
        scope=ranking_scope(first),
        best=runs.index(best),
        best_flags=scheme_flags(trials[best].setup, trials[best].layout),
        baseline=runs.index(first),
        joined=[at for at, run in enumerate(runs) if trials[run].setup.scheme in joining],
        ceiling=ceiling,
        left_out=[LeftOut(s.policy, s.prefetch.name, size) for s, size in too_large.items()],
        timelines=timelines,
    )


def _baseline(layouts: Layouts, options: SetupOptions) -> Setup:
    """FBGEMM's scheme, in the very run that `simulate` makes of it."""
    [setup] = placed_setups(layouts, options.changed(policy="fbgemm", prefetch="lookahead:1"))
    if not setup.workload.step_time_ms:
        raise InputError("compare ranks by the speed that is kept, so --step-time must be above 0")
    if (setup.workload.job_steps or 0) > layouts.trace.steps:
        raise InputError(
            "a forecast cannot follow most schemes, so compare goes by the trace alone; leave out "
            "--job-length and --job-steps, or give them to simulate"
        )
    return setup
