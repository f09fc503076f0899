"""One replay, from an empty folder to its `Run`."""

from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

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
    tuning_of,
)
from sim.commands.simulate import compared
from sim.config.prefetchers import parse_prefetch
from sim.config.setup import Setup
from sim.config.sharding import SubTraces
from sim.config.sweep import Sweep
from sim.counting.driver import Counts
from sim.counting.running import run_task
from sim.counting.task import Task, task_of
from sim.model import advice
from sim.model.job import recorded_job
from sim.model.summary import summarise
from sim.model.sums import sum_up
from sim.model.verdict import verdict
from sim.options import JobOptions, Replay, StoreOptions
from sim.results import Figures, Result, Run
from sim.support.progress import Progress, silent
from sim.support.scratch import scratch_folder
from sim.support.units import parse_bytes
from sim.totals import complete, names_in
from sim.traces.trace import Trace
from ssdcache.errors import Error
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.stats.delivery import Reporting
from ssdcache.store.store import Store


def replay_trace(trace: Trace, options: Replay) -> Result:
    trace.require_whole("replay")
    sweep = Sweep(trace, options, options, JobOptions(ranks=1))
    setups = [replace(setup, store=tuning_of(setup, options)) for setup in sweep.setups()]
    replayer = _Replayer(sweep.traces, options)
    return compared(sweep, setups, [replayer.run(setup, options.progress) for setup in setups])


class _Replayer:
    def __init__(self, traces: SubTraces, options: Replay) -> None:
        self._traces = traces
        self._trace = traces.trace
        self._options = options
        self._device_named = options.device is not None

    def run(self, setup: Setup, progress: Progress) -> Run:
        options, given = self._options, self._options.given()
        config = setup.to_dict(self._trace)
        for name, option in StoreOptions.declared.items():
            sized = option.parse is parse_bytes
            config[name] = given.get(name, option.default) if sized else getattr(options, name)
        settings = setup.stack.store_settings(setup, 0)
        config["read_threads"] = settings and settings.read_threads
        config |= {"verify": options.verify, "seed": options.seed}
        if not self._device_named:
            config["device"] = None
        try:
            return self._run(setup, Figures(config), progress)
        except Error as error:
            return Run(config=Figures(config), error=error)

    def _run(self, setup: Setup, config: Figures, progress: Progress) -> Run:
        setup.check()
        plan = plan_store(setup, self._options)
        [cache] = setup.caches
        trace, row_bytes, task = self._trace, cache.row_bytes, task_of(setup, cache)
        reporting = Reporting(self._options.reporters, self._options.report_every, row_bytes)
        # Simulating first costs next to nothing, and says how much memory and space to ask for.
        counts = run_task(self._traces, task)
        if isinstance(counts, Error):
            raise counts
        held = sum(min(rows, trace.distinct_rows) for rows in (cache.cache_rows, cache.l2_rows))
        in_a_step = counts.records["pad_rows"].max() + 4 * counts.records["requested_indices"].max()
        check_fits_in_memory(held + int(in_a_step), row_bytes)
        with scratch_folder(self._options.store_dir, "--store-dir") as folder:
            written = int(counts.records["rows_written"].sum()) + counts.dirty_at_end
            check_free_space(folder, plan, row_bytes, written)
            progress("Compiling", 0, None)
            self._rehearse(setup, task, plan, folder / "rehearsal")
            reporting.start()
            try:
                played, facts = self._play(
                    trace, setup, task, plan, folder / "store", reporting, progress
                )
            finally:
                reporting.close()
            facts["file_system"], facts["has_drive"] = file_system(folder)
            facts["folder"] = str(folder.parent)
        return self._report(setup, config, counts, played, facts)

    def _play(
        self,
        trace: Trace,
        setup: Setup,
        task: Task,
        plan: StorePlan,
        folder: Path,
        reporting: Reporting,
        progress: Progress,
    ) -> tuple[Played, dict[str, Any]]:
        contents = (Checked if self._options.verify else Unchecked)(
            trace, plan.shape, self._options.seed
        )
        preloaded = setup.run.init == "preload"
        store = Store(folder, contents.shape, self._options.seed, plan.settings, True, log=False)
        with closing(store):
            keys = trace.keys if preloaded else trace.keys[:0]
            fill_store(store, keys, plan.filler_rows, contents.initial, progress)
            played = play(trace, setup, task, store, contents, reporting, progress)
        facts = asdict(store.settings) | {
            "page_cache": self._options.page_cache,
            "size_bytes": plan.size_bytes,
        }
        if isinstance(contents, Checked):
            with closing(
                Store(folder, contents.shape, self._options.seed, plan.settings, False)
            ) as reopened:
                contents.check_store(reopened, preloaded)
            facts["verified"] = {"lookups": contents.lookups_checked, "rows": contents.rows_checked}
        return played, facts

    def _rehearse(self, setup: Setup, task: Task, plan: StorePlan, folder: Path) -> None:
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
        guesses = setup.prefetch.kind.predicts
        small = task._replace(
            cache_rows=32,
            l2_rows=min(task.l2_rows, 1),
            prefetch=parse_prefetch("history:1") if guesses else task.prefetch,
            warm_start=0,
        )
        quiet, unpadded = Reporting((), 1, 0), plan._replace(filler_rows=0)
        self._play(tiny, replace(setup, step_time_ms=0), small, unpadded, folder, quiet, silent)

    def _report(
        self, setup: Setup, config: Figures, counts: Counts, played: Played, store: dict[str, Any]
    ) -> Run:
        trace, records = self._trace, played.records
        steps = records[setup.scored_from(trace) - setup.run.warm_start :]
        real = sum_up(steps) | measured.measured_speed(records, steps, setup)
        real |= measured.store_figures(records, real, played.closing_flush, store["size_bytes"])
        real |= {"elapsed_ms": played.elapsed_ms, "statistics_ms": played.statistics_ms}
        real["closing_flush_rows"] = played.closing_flush["rows_written"]
        amplification = real["write_amplification"] if real["store_rewritten"] else None
        summary = summarise(trace, setup, recorded_job(setup, [counts]), amplification)
        totals = complete(summary.totals | real, "replay")
        details = {
            "basis": {
                "counters": "measured",
                "times": "measured",
                "step_time": setup.step_time_basis,
            },
            "fbgemm_lacks": setup.fbgemm_gaps(),
            **summary.details,
            "verified": store.pop("verified", None),
            "store": store,
            "closing_flush": played.closing_flush,
        }
        if self._device_named:
            errors = measured.prediction_errors(summary.totals, real)
            expected = summary.details["caches"][0]["write_amplification"]
            errors["write_amplification"] = measured.compared(expected, amplification)
            details["prediction"] = {"basis": setup.device.basis, **errors}
        else:
            totals |= dict.fromkeys(names_in("device"))
        warnings = list(advice.warnings(trace, setup, summary, counts.unknown_keys))
        warnings += measured.warnings(
            steps, totals, store, setup.device if self._device_named else None
        )
        return Run(
            config=config,
            totals=Figures(totals),
            steps=steps,
            verdict=verdict(totals, details, setup),
            warnings=warnings,
            details=Figures(details),
        )
