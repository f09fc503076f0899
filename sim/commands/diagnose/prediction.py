"""Simulates the job's trace, and sets the result beside the log, for the same steps and ranks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sim.commands.diagnose.job_flags import logged_options
from sim.commands.diagnose.means import combined, means
from sim.commands.simulate import placed_setups
from sim.config.tiers import TIERS
from sim.layout.layouts import Layouts
from sim.options import Diagnose, SetupOptions, Simulate
from sim.results.diagnosis import FIGURES, LIBRARY, UVM, LoggedCache, Prediction, is_time
from sim.results.runs import Run
from sim.results.summary import Figures
from sim.support.ratios import complement
from sim.traces.trace import Trace
from sim.trials.simulator import open_simulator
from sim.wording.runs import run_of
from ssdcache.arrays import Array
from ssdcache.errors import InputError

# By how much two stretches of one job may differ, as a share of the larger count.
_TOLERANCES = {"requested_indices": 0.05, "unique_indices": 0.05, "unique_misses": 0.1}
_NEGLIGIBLE = 0.002  # of the distinct rows
_MOST_AHEAD = 2  # FBGEMM's step numbers lag its prefetches by up to this many


def predict(trace: Trace, counted: Sequence[LoggedCache], options: Diagnose) -> Prediction:
    """`counted` logged their counts, and the gravest is first. A simulation has only one stack."""
    named = [
        cache for cache in counted if "stack" in options.given() and cache.stack in options.stack
    ]
    stack = (named or counted)[0].stack
    caches = [cache for cache in counted if cache.stack == stack]
    uncached = None if options.place else _uncached_tables(trace, counted, stack)
    logged = dict(logged_options(trace, caches, options))
    simulating = options.only(Simulate).changed(**logged, warmup=options.given().get("warmup", 0))
    run = _simulated(trace, simulating, uncached or set())
    steps = run.steps["step"]
    recorded = [_within(cache.since_restart, steps) for cache in caches]
    same_steps = all(map(len, recorded))
    if same_steps:
        longest = max(recorded, key=len)
        # FBGEMM's first window has step 0 too.
        first = longest["first_step"] - (longest["first_step"] == 1) * (caches[0].stack != LIBRARY)
        edges = np.searchsorted(steps, [first, longest["first_step"] + longest["steps"]])
        # Windows do not overlap, so a step is in one if an odd number of edges are not after it.
        chosen = np.searchsorted(edges.T.ravel(), np.arange(len(steps)), "right") % 2 == 1
    else:
        recorded, chosen = [c.since_restart for c in caches], steps >= steps[len(steps) // 2]
    of_cache = dict(zip(caches, map(means, recorded), strict=True))
    measured = combined(caches, of_cache.__getitem__)
    predicted = _figures(run, chosen, _logged_ranks(run, caches))
    # The misses of later steps are known only if the caches settled within the trace.
    judged = [n for n in _TOLERANCES if same_steps or n != "unique_misses" or _settled(run)]
    if len(caches) < len(counted) and uncached is None and not options.place:
        judged = []
    return Prediction(
        run=run,
        caches=caches,
        predicted=predicted,
        measured=measured,
        steps=int(chosen.sum()),
        same_steps=same_steps,
        judged=judged,
        differing=[name for name in judged if _differs(name, measured, predicted)],
    )


def _uncached_tables(trace: Trace, caches: Sequence[LoggedCache], stack: str) -> set[str] | None:
    """Those that are not that stack's, if the names in UVM's lines are the trace's."""
    names, in_uvm = {table.name for table in trace.tables}, set[str]()
    for listed in (cache.tables or "" for cache in caches if cache.stack == UVM):
        in_uvm.update(re.findall(r"'([^']*)'", listed) or [listed])
    if not in_uvm or not in_uvm <= names:
        return None
    if stack == UVM:
        return names - in_uvm
    return in_uvm if in_uvm < names else None


def _simulated(trace: Trace, options: Simulate, uncached: set[str]) -> Run:
    layouts = Layouts(trace, options.jobs)
    setup, *others = placed_setups(layouts, options.only(SetupOptions))
    if others:
        raise InputError("these flags make several setups; give the job's own --cache and --policy")
    placed = zip(trace.tables, setup.tiers, strict=True)
    tiers = tuple(TIERS["hbm"] if table.name in uncached else tier for table, tier in placed)
    with open_simulator(layouts, options) as simulator:
        [trial] = simulator.run([replace(setup, tiers=tiers)], options.progress)
    if (run := run_of(trace, trial, options.given())).error:
        raise run.error
    return run


def _within(windows: Array, steps: Array) -> Array:
    ends = windows["first_step"] + windows["steps"] - 1
    slack = np.minimum(windows["steps"] // 4, _MOST_AHEAD)
    inside: Array = windows[(ends <= steps[-1] + slack) & (windows["first_step"] >= steps[0] - 1)]
    return inside


def _logged_ranks(run: Run, caches: Sequence[LoggedCache]) -> set[int | None]:
    """FBGEMM's SSD class reports on rank 0 alone. A log that names no rank is taken to have all."""
    ranks = {cache.rank for cache in caches}
    return {cache.rank for cache in run.caches} if None in ranks else ranks


def _figures(run: Run, chosen: Array, ranks: set[int | None]) -> Figures:
    names = [name for name in FIGURES if name in (run.steps.dtype.names or ())]
    figures: dict[str, Any] = dict.fromkeys(FIGURES)
    figures |= {name: float(run.steps[name][chosen].mean()) for name in names}
    # A run's steps are the whole job's, with its tables in HBM, which no log counts.
    own = [cache for cache in run.caches if cache.rank in ranks]
    for name in names:
        by = name if hasattr(run.caches[0] if run.caches else None, name) else "unique_misses"
        if not is_time(name) and run.totals[by]:
            figures[name] *= sum(getattr(cache, by) for cache in own) / run.totals[by]
    figures["hit_rate"] = complement(figures["unique_misses"], figures["unique_indices"])
    figures["l2_hit_rate"] = run.totals.l2_hit_rate
    figures["period_ms"] = run.config.step_time_ms + figures["stall_ms"]
    return Figures(figures)


def _settled(run: Run) -> bool:
    return run.totals.steady_from_step is not None and (
        run.totals.steady_from_step <= run.steps["step"][len(run.steps) // 2]
    )


def _differs(name: str, measured: Figures, predicted: Figures) -> bool:
    if measured[name] is None:
        return False
    allowed = _TOLERANCES[name] * max(measured[name], predicted[name])
    least = 1 + _NEGLIGIBLE * measured.unique_indices
    return bool(abs(measured[name] - predicted[name]) > max(allowed, least))
