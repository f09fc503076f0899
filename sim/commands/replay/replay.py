"""One replay, from an empty folder to its `Run`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from sim.commands.replay import measured
from sim.commands.replay.gathering import Played, gather
from sim.commands.replay.player import RankPlan
from sim.commands.replay.processes import play_together
from sim.commands.replay.room import check_room
from sim.commands.replay.scratch_store import file_system, plan_store
from sim.commands.replay.selection import as_recorded, busiest, with_stores
from sim.commands.simulate import compared, placed_setups
from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.counting.running import run_task
from sim.counting.task import Task, tasks_of
from sim.layout.checks import beyond_replays, check
from sim.layout.layout import Layout
from sim.layout.layouts import Layouts
from sim.layout.parts import TraceParts
from sim.model.job import ASKED, recorded_job
from sim.model.summary import summarise, table_totals
from sim.model.sums import sum_up
from sim.options import Replay, SetupOptions, StoreOptions
from sim.results.runs import Result, Run
from sim.results.summary import Figures, Measurement, Replayed, StoreFacts, Summary
from sim.steps import StepTable
from sim.support.cores import cores, in_parallel
from sim.support.ratios import ratio
from sim.support.scratch import scratch_folder
from sim.support.units import parse_bytes
from sim.totals import complete, names_in
from sim.traces.trace import Trace
from sim.trials.simulator import Failure, Trial
from sim.wording import replay as wording
from sim.wording.runs import run_of
from ssdcache.errors import Error, InputError
from ssdcache.stats.delivery import Reporting


def replay_trace(trace: Trace, options: Replay) -> Result:
    trace.require_whole("replay")
    layouts, settings = Layouts(trace), options.only(SetupOptions)
    setups = placed_setups(layouts, settings)
    runs = [_run(layouts, setup, options, settings) for setup in setups]
    return compared(trace, settings, setups, runs)


def _run(layouts: Layouts, setup: Setup, options: Replay, settings: SetupOptions) -> Run:
    given, asked = settings.given(), layouts.of(setup)
    setup, layout = as_recorded(setup, asked, options)
    device = setup.hardware.device if "device" in given else None
    trial: Trial | Failure
    try:
        layout, summary = _replay(layouts.parts, layout, options, bool(device))
        trial = Trial(setup, layout, summary)
    except Error as error:
        trial = Failure(setup, layout, error)
    run, store = run_of(layouts.trace, trial, given), layout.stack.store_settings(0)
    config = dict(run.config, device=device and device.name)
    config |= {name: getattr(options, name) for name in ("verify", "seed", "busiest_cache")}
    for name, option in StoreOptions.declared.items():
        if option.parse is parse_bytes:
            config[name] = options.given().get(name, option.default)
        elif name not in config:
            config[name] = getattr(options, name)
    config["read_threads"] = store and store.read_threads
    warnings = wording.warnings(run, device, asked.forecasts) if run.replay else ()
    return replace(run, config=Figures(config), warnings=[*run.warnings, *warnings])


def _replay(
    parts: TraceParts, job: Layout, options: Replay, against_device: bool
) -> tuple[Layout, Summary]:
    """The job's layout with the stores that were made, and the numbers of those caches alone."""
    check(parts.trace, job)
    if problem := beyond_replays(job):
        raise InputError(problem)
    # Simulating first costs next to nothing, and says what is busiest and how much room it needs.
    simulated = cache(partial(_simulated, parts))
    everywhere = in_parallel(simulated, tasks_of(job, options.details), parts.jobs)
    numbers = busiest(job, everywhere, options.busiest_cache)
    job, layout = with_stores(parts, job, numbers, options)
    tasks, workload = tasks_of(layout, options.details), job.stack.workload
    counts = list(map(simulated, tasks))  # again only if the store's size has changed a memtable's
    stores = [plan_store(job.stack, each, options) for each in layout.caches]
    ranks: dict[int, list[int]] = {}
    for at, each in enumerate(layout.caches):
        ranks.setdefault(each.rank, []).append(at)
    lone_rows = layout.cache_rows if len(layout.caches) == 1 else None
    reporting = Reporting(
        options.reporters, options.report_every, layout.widest.row_bytes, lone_rows
    )
    with scratch_folder(options.store_dir, "--store-dir") as folder:
        check_room(parts, layout, stores, counts, folder)
        plans = [
            RankPlan(
                caches=[(tasks[at], stores[at]) for at in own],
                folder=folder / f"rank_{rank}",
                step_ms=workload.step_time_ms,
                trains=workload.mode == "train",
                preloaded=job.stack.storage.init == "preload",
                verify=options.verify,
                seed=options.seed,
            )
            for rank, own in ranks.items()
        ]
        with closing(play_together(parts, plans, options.progress)) as reports:
            played = gather(reports, tasks[0], reporting, options.progress)
    hosts = [job.hardware.host_of(each.rank) for each in job.caches]
    replayed = Replayed(
        host=hosts[numbers[0]],
        ranks=list(ranks),
        caches=numbers,
        host_caches=hosts.count(hosts[numbers[0]]),
        job_caches=len(job.caches),
        cores=cores(),
    )
    store = _store_facts(layout, played, folder, options)
    return job, _summary(parts, layout, counts, played, replayed, store, against_device)


def _simulated(parts: TraceParts, task: Task) -> Counts:
    counts = run_task(parts, task._replace(alone=False))
    if isinstance(counts, Error):
        raise counts
    return counts


def _store_facts(layout: Layout, played: Played, folder: Path, options: Replay) -> StoreFacts:
    kind, has_drive = file_system(folder.parent)
    return StoreFacts(
        settings=played.settings,
        page_cache=options.page_cache,
        size_bytes=sum(map(layout.stack.store_bytes, layout.caches)),
        file_system=kind,
        has_drive=has_drive,
        folder=str(folder.parent),
    )


def _summary(
    parts: TraceParts,
    layout: Layout,
    simulated: Sequence[Counts],
    played: Played,
    replayed: Replayed,
    store: StoreFacts,
    against_device: bool,
) -> Summary:
    """Each cache's counters are those that its engine kept, and not the simulation's."""
    counts = [
        each._replace(records=own) for each, own in zip(simulated, played.by_cache, strict=True)
    ]
    job, records = recorded_job(parts, layout, counts), played.records
    for tables in job.resident:
        for name in ASKED:
            records[name] += tables[name]
    first = layout.scored_from - layout.stack.scheme.warm_start
    steps = records[first:]
    speed, ranges = measured.measured_speed(played.by_rank, steps, layout.stack)
    real = sum_up(steps) | speed | played.totals
    real |= measured.store_figures(records, real, played.closing_flush, store.size_bytes)
    if real["busy_cores"] or len(replayed.ranks) > replayed.cores:
        real["limited_by"] = None
    amplification = real["write_amplification"] if real["store_rewritten"] else None
    predicted = summarise(layout, job, amplification)
    totals, errors = complete({**predicted.totals, **real}, "replay"), {}
    if against_device:
        expected = measured.expected_amplification(predicted.caches)
        errors = measured.prediction_errors(predicted, real, (expected, amplification))
    host = predicted.hosts[replayed.host]
    # The load and wear of a host's drives come from all of its caches.
    if not against_device or len(replayed.caches) < replayed.host_caches:
        totals |= dict.fromkeys(names_in("device"))
        host = replace(host, drive_utilisation=None, drives_for_speed=None)
    prefetch_ms = {
        rank: float(own["prefetch_duration_ms"][first:].sum())
        for rank, own in zip(replayed.ranks, played.by_rank, strict=True)
    }
    ranks = [
        replace(predicted.ranks[rank], prefetch_duration_ms=prefetch_ms.get(rank, 0.0))
        for rank in sorted({each.rank for each in layout.holders})
    ]
    totals["imbalance"] = ratio(max(r.rows_read for r in ranks) * len(ranks), real["rows_read"])
    return replace(
        predicted,
        step_table=StepTable(steps),
        totals=Figures(totals),
        ranges=ranges,
        ranks=ranks,
        hosts=[host],
        tables=table_totals(parts.trace, job) if len(counts[0].table_misses) else [],
        replay=Measurement(
            replayed=replayed,
            store=store,
            closing_flush=played.closing_flush,
            verified=played.verified,
            prediction=errors,
            prediction_basis=layout.hardware.device.basis,
        ),
    )
