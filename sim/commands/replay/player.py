"""Plays a trace's steps through the library's engine, at the pace of the step time."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from sim.commands.replay.contents import Checked, Unchecked
from sim.config.setup import Workload
from sim.counting.task import Task
from sim.counting.warm_start import WarmStart
from sim.model.sums import new_records
from sim.support.progress import Progress
from sim.support.scratch import scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.runtime.directory import StepLookups
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Values
from ssdcache.runtime.step import Step, steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.stats.delivery import Reporting
from ssdcache.stats.metrics import METRICS
from ssdcache.stats.process import HAS_DEVICE_COUNTERS
from ssdcache.store.store import Store

_UNMEASURED = () if HAS_DEVICE_COUNTERS else ("device_read_bytes", "device_written_bytes")


class Played(NamedTuple):
    records: Array  # by step, from the first that was not skipped
    closing_flush: Values
    elapsed_ms: float
    statistics_ms: float


def play(
    trace: Trace,
    workload: Workload,
    task: Task,
    store: Store,
    contents: Checked | Unchecked,
    reporting: Reporting,
    progress: Progress,
) -> Played:
    """Closes the store, however it ends."""
    first = task.warm_start
    start, prefetch = WarmStart(trace, task), task.prefetch
    records = new_records(METRICS, first, trace.steps - first, _UNMEASURED)
    compute_ms = scratch_zeros(len(records), float)

    def record(number: int, values: Values) -> None:
        at = number - start.warms
        if at >= 0:
            values["compute_duration_ms"] = compute_ms[at]
            records[at] = first + at, *(values.get(name, np.nan) for name in METRICS)
            if first + at >= task.scored_from:
                reporting.add(first + at, values)

    def request(step: int) -> PinRequest:
        span = trace.span(step)
        resolve = partial(_lookups, trace.rows[span], trace.counts[span])
        return PinRequest(resolve, start.rows_of if prefetch.kind.predicts else None)

    engine = Engine(start.planner, store, contents.initial, record)
    assert engine.sampler
    try:
        if start.warms:
            warm = partial(_lookups, start.warm_rows, np.ones_like(start.warm_rows))
            with Step(engine, PinRequest(warm)):
                pass
            engine.run(start.warmed)
        started = now_ms()
        requests = map(request, range(first, trace.steps))
        for at, step in enumerate(steps(engine, requests, prefetch.depth, prefetch.view)):
            entered = now_ms()
            contents.compute(step, first + at, workload.mode == "train")
            compute_ms[at] = now_ms() - entered
            progress("Replaying", at + 1, len(records))
            if (left_ms := entered + workload.step_time_ms - now_ms()) > 0:
                time.sleep(left_ms / 1e3)
        flushing = engine.run(now_ms)
        rows = engine.flush()
        ended = now_ms()
        closing: Values = {"rows_written": rows, "written_bytes": rows * store.shape.row_bytes}
        closing |= {"duration_ms": ended - flushing} | engine.sampler.sample()
        return Played(records, closing, ended - started, engine.sampler.spent_ms)
    finally:
        engine.close(save=False)


def _lookups(rows: Array, counts: Array) -> StepLookups:
    """A prepared trace keeps how often a row is looked up, not where, so repeats are adjacent."""
    return StepLookups(rows, counts, np.repeat(np.arange(len(rows), dtype=np.uint32), counts))
