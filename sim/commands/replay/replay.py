"""One replay, from an empty folder to its `Run`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from sim.commands.replay import measured
from sim.commands.replay.contents import Checked, Unchecked
from sim.commands.replay.player import Played, play
from sim.commands.replay.scratch_store import (
    StorePlan,
    check_free_space,
    file_system,
    fill_store,
    plan_store,
    replayed_storage,
)
from sim.commands.simulate import compared, placed_setups
from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.counting.running import run_task
from sim.counting.task import Task, tasks_of
from sim.layout.checks import check
from sim.layout.layout import Layout
from sim.layout.layouts import Layouts
from sim.model.job import recorded_job
from sim.model.summary import summarise, table_totals
from sim.model.sums import sum_up
from sim.options import Replay, SetupOptions, StoreOptions
from sim.results.runs import Result, Run
from sim.results.summary import Figures, Measurement, StoreFacts, Summary, Verified
from sim.steps import StepTable
from sim.support.progress import Progress, silent
from sim.support.scratch import scratch_folder
from sim.support.units import parse_bytes
from sim.totals import complete, names_in
from sim.traces.trace import Trace
from sim.trials.simulator import Failure, Trial
from sim.wording import replay as wording
from sim.wording.runs import run_of
from ssdcache.errors import Error
from ssdcache.planner.prefetchers import parse_prefetch
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.stats.delivery import Reporting
from ssdcache.store.store import Store


def replay_trace(trace: Trace, options: Replay) -> Result:
    trace.require_whole("replay")
    layouts, settings = Layouts(trace), options.only(SetupOptions).changed(ranks=1)
    setups = placed_setups(layouts, settings)
    runs = [_run(layouts, setup, options, settings) for setup in setups]
    return compared(trace, settings, setups, runs)


def _run(layouts: Layouts, setup: Setup, options: Replay, settings: SetupOptions) -> Run:
    setup = replace(setup, storage=replayed_storage(layouts.of(setup), options))
    layout, given = layouts.of(setup), settings.given()
    device = setup.hardware.device if "device" in given else None
    trial: Trial | Failure
    try:
        trial = Trial(setup, layout, _Replayer(layouts, layout, options).measure(bool(device)))
    except Error as error:
        trial = Failure(setup, layout, error)
    run, store = run_of(layouts.trace, trial, given), layout.stack.store_settings(0)
    config = dict(
        run.config, verify=options.verify, seed=options.seed, device=device and device.name
    )
    for name, option in StoreOptions.declared.items():
        if option.parse is parse_bytes:
            config[name] = options.given().get(name, option.default)
        elif name not in config:
            config[name] = getattr(options, name)
    config["read_threads"] = store and store.read_threads
    doubts = wording.warnings(run.steps, run.totals, run.replay.store, device) if run.replay else ()
    return replace(run, config=Figures(config), warnings=[*run.warnings, *doubts])


class _Replayer:
    def __init__(self, layouts: Layouts, layout: Layout, options: Replay) -> None:
        check(layouts.trace, layout)
        self._parts, self._trace = layouts.parts, layouts.trace
        self._layout = layout
        self._options = options
        self._plan = plan_store(layout, options)
        [self._task] = tasks_of(layout, options.details)

    def measure(self, against_device: bool) -> Summary:
        trace, options, task, plan = self._trace, self._options, self._task, self._plan
        row_bytes = self._layout.widest.row_bytes
        reporting = Reporting(options.reporters, options.report_every, row_bytes)
        # Simulating first costs next to nothing, and says how much memory and space to ask for.
        counts = run_task(self._parts, task._replace(alone=False))
        if isinstance(counts, Error):
            raise counts
        held = sum(min(rows, trace.distinct_rows) for rows in (task.cache_rows, task.l2_rows))
        in_a_step = counts.records["pad_rows"].max() + 4 * counts.records["requested_indices"].max()
        check_fits_in_memory(held + int(in_a_step), row_bytes)
        with scratch_folder(options.store_dir, "--store-dir") as folder:
            written = int(counts.records["rows_written"].sum()) + counts.dirty_at_end
            check_free_space(folder, plan, row_bytes, written)
            options.progress("Compiling", 0, None)
            self._rehearse(folder / "rehearsal")
            reporting.start()
            try:
                step_ms = self._layout.stack.workload.step_time_ms
                played, store, verified = self._play(
                    trace, task, plan, step_ms, folder / "store", reporting, options.progress
                )
            finally:
                reporting.close()
        return self._summary(counts, played, store, verified, against_device)

    def _play(
        self,
        trace: Trace,
        task: Task,
        plan: StorePlan,
        step_ms: float,
        folder: Path,
        reporting: Reporting,
        progress: Progress,
    ) -> tuple[Played, StoreFacts, Verified | None]:
        options, stack, seed = self._options, self._layout.stack, self._options.seed
        contents = (Checked if options.verify else Unchecked)(trace, plan.shape, seed)
        preloaded = stack.storage.init == "preload"
        workload = replace(stack.workload, step_time_ms=step_ms)
        store = Store(folder, contents.shape, self._options.seed, plan.settings, True, log=False)
        with closing(store):
            keys = trace.keys if preloaded else trace.keys[:0]
            fill_store(store, keys, plan.filler_rows, contents.initial, progress)
            played = play(trace, workload, task, store, contents, reporting, progress)
        kind, has_drive = file_system(folder)
        facts = StoreFacts(
            settings=store.settings,
            page_cache=options.page_cache,
            size_bytes=plan.size_bytes,
            file_system=kind,
            has_drive=has_drive,
            folder=str(folder.parents[1]),
        )
        if not isinstance(contents, Checked):
            return played, facts, None
        with closing(Store(folder, contents.shape, seed, plan.settings, False)) as reopened:
            contents.check_store(reopened, preloaded)
        return played, facts, Verified(contents.lookups_checked, contents.rows_checked)

    def _rehearse(self, folder: Path) -> None:
        """A tiny run through the same kernels, so that no clock ever includes compiling them."""
        rows = np.arange(200, dtype=np.uint32) % 100
        tiny = replace(
            self._trace,
            rows=rows,
            counts=np.ones_like(rows),
            starts=np.arange(0, len(rows) + 1, 50),
            keys=np.arange(100),
            row_tables=np.zeros(100, np.uint16),
        )
        task = self._task
        guessing = replace(parse_prefetch("history:1"), guides=task.prefetch.guides)
        small = task._replace(
            cache_rows=32,
            l2_rows=min(task.l2_rows, 1),
            prefetch=guessing if task.prefetch.kind.predicts else task.prefetch,
            warm_start=0,
        )
        quiet, unpadded = Reporting((), 1, 0), self._plan._replace(filler_rows=0)
        self._play(tiny, small, unpadded, 0, folder, quiet, silent)

    def _summary(
        self,
        counts: Counts,
        played: Played,
        store: StoreFacts,
        verified: Verified | None,
        against_device: bool,
    ) -> Summary:
        layout, task, records = self._layout, self._task, played.records
        steps = records[task.scored_from - task.warm_start :]
        step_ms = layout.stack.workload.step_time_ms
        real = sum_up(steps) | measured.measured_speed(records, steps, task.prefetch.depth, step_ms)
        real |= measured.store_figures(records, real, played.closing_flush, store.size_bytes)
        real |= {"elapsed_ms": played.elapsed_ms, "statistics_ms": played.statistics_ms}
        real["closing_flush_rows"] = played.closing_flush["rows_written"]
        amplification = real["write_amplification"] if real["store_rewritten"] else None
        job = recorded_job(self._parts, layout, [counts])
        predicted = summarise(layout, job, amplification)
        totals, errors = complete({**predicted.totals, **real}, "replay"), {}
        if against_device:
            expected = predicted.caches[0].write_amplification
            errors = measured.prediction_errors(predicted.totals, real, (expected, amplification))
        else:
            totals |= dict.fromkeys(names_in("device"))
        return replace(
            predicted,
            step_table=StepTable(steps),
            totals=Figures(totals),
            ranges={},
            tables=table_totals(self._trace, job) if task.by_table else [],
            replay=Measurement(
                store=store,
                closing_flush=played.closing_flush,
                verified=verified,
                prediction=errors,
                prediction_basis=layout.hardware.device.basis,
            ),
        )
