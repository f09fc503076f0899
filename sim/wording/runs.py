"""Makes a `Run` of a trial: its settings by their public names, its verdict and its warnings."""

from collections.abc import Collection, Iterator
from typing import Any

from sim.config.setup import Setup
from sim.layout.layout import Layout
from sim.results.runs import Basis, Run
from sim.results.summary import Figures
from sim.search.remedy import Remedy
from sim.traces.trace import Trace
from sim.trials.simulator import Failure, Trial
from sim.wording import advice
from sim.wording.replay import what_ran
from sim.wording.scope import (
    ASSUMED_PACE,
    assumed_optimizer,
    assumed_overlap,
    reasons_for,
    reasons_in_words,
    scope,
    sentences,
    warmup_warnings,
)
from sim.wording.verdict import drive_verdict, speed_uncertain, speed_verdict

# The settings that a run's config has as they are.
_PLAIN = (
    *("warmup", "shards", "io_uring", "queue_depth", "admit_after", "warm_start", "init", "mode"),
    *("optimizer", "step_time_ms", "step_time_basis", "backward_time_ms", "job_steps", "drives"),
    *("ranks", "ranks_per_host", "sharding"),
)


def run_of(
    trace: Trace, trial: Trial | Failure, given: Collection[str], remedy: Remedy | None = None
) -> Run:
    """`given` names the options that were not left to their defaults."""
    config = _config(trace, trial.setup, trial.layout)
    if isinstance(trial, Failure):
        return Run(config=config, error=trial.error)
    layout, summary, workload = trial.layout, trial.summary, trial.setup.workload
    opening, beyond = scope(summary, workload.step_time_ms), summary.extrapolation
    if summary.replay:
        opening = sentences(what_ran(summary.replay.replayed, layout.hardware.hosts), opening)
    reasons = list(reasons_for(beyond.uncertainty)) if beyond else []
    verdict = sentences(
        opening,
        *speed_verdict(summary, workload, trial.setup.scheme.depth, remedy),
        assumed_overlap(layout.stack) if speed_uncertain(summary) else "",
        *drive_verdict(summary.totals, layout),
        assumed_optimizer(workload) if layout.stack.name != "ssdcache" else "",
    )
    return Run(
        **vars(summary),
        config=config,
        verdict=verdict,
        scope=opening,
        warnings=list(_warnings(trace, trial, given, reasons)),
        reasons=reasons,
        basis=_basis(trial),
        fbgemm_lacks=layout.stack.fbgemm_gaps(layout.caches),
    )


def _config(trace: Trace, setup: Setup, layout: Layout) -> Figures:
    settings, widest, device = setup.settings(), layout.widest, setup.hardware.device
    names = [table.name for table in trace.tables]
    ranks = {part.name: cache.rank for cache in layout.holders for part in cache.parts}
    frozen = setup.workload.frozen if setup.workload.mode == "train" else ()
    config: dict[str, Any] = {
        "stack": setup.stack,
        "policy": setup.scheme.policy,
        "cache_rows": layout.cache_rows,
        "l1_bytes": layout.l1_bytes,
        "l2_rows": layout.l2_rows,
        "prefetch": setup.scheme.prefetch.name,
        "steps_ahead": setup.scheme.steps_ahead,
        "knows_future": setup.scheme.knows_future,
        "software": setup.scheme.software,
        **{name: settings[name] for name in _PLAIN},
        "l2_write_back": layout.stack.l2_write_back(),
        "dim": widest.shape.dim,
        "dtype": widest.shape.dtype,
        "row_bytes": widest.row_bytes,
        "frozen": [name for name in names if name in frozen],
        "device": device.name,
        "link_bytes_per_second": layout.stack.link_bandwidth(setup.hardware),
        "device_profile": None if device.is_class else device.profile(),
        "place": [rule.text for rule in setup.place],
        "placement": {name: tier.name for name, tier in zip(names, setup.tiers, strict=True)},
        "hbm_budget_bytes": setup.hardware.hbm_budget,
        "dram_budget_bytes": setup.hardware.dram_budget,
        "table_ranks": {name: ranks[name] for name in names} if setup.sharding == "table" else None,
    }
    return Figures(config | trace.reading.options)


def _basis(trial: Trial) -> Basis:
    summary, stack = trial.summary, trial.layout.stack
    device, link = trial.setup.hardware.device, trial.setup.hardware.link
    source = device.basis if stack.has_drive else "link bandwidth" if link else device.link_basis
    counters = "forecast" if summary.extrapolation else "sampled" if summary.sample else "exact"
    return Basis(
        counters="measured" if summary.replay else counters,
        times="measured" if summary.replay else f"predicted: {source}",
        step_time=trial.setup.workload.step_time_basis,
        stack=stack.replay_basis if summary.replay else stack.basis,
        overlap=assumed_overlap(stack) or None,
    )


def _warnings(
    trace: Trace, trial: Trial, given: Collection[str], reasons: list[str]
) -> Iterator[str]:
    setup, layout, summary = trial.setup, trial.layout, trial.summary
    workload = setup.workload
    yield from advice.of_the_reading(trace, given)
    if "warmup" in given:
        steps = workload.job_steps or trace.steps
        yield from warmup_warnings(steps, workload.warmup, setup.scheme.warm_start)
    yield from advice.of_the_options(layout.stack, given)
    if "device" in given and not (layout.stack.has_drive or setup.hardware.device.link_bandwidth):
        yield f"{setup.stack} has no use for --device; its times follow --link."
    if summary.replay and "link" in given and "device" not in given:
        yield "A replay crosses no link, so --link changes only the prediction for a --device."
    yield from advice.of_the_scheme(setup.scheme, summary.caches, given)
    yield from layout.stack.warnings(layout.caches)
    yield from advice.of_the_hardware(layout, setup.sharding)
    if not workload.job_steps:
        yield from advice.of_a_short_trace(summary.totals, summary.caches)
    yield from reasons_in_words(reasons)
    if "job_length" in given and workload.step_time_basis == "assumed":
        yield ASSUMED_PACE
    yield from advice.of_the_figures(summary, setup.hardware, layout.stack.pad_in_hbm)
