"""The background thread's side of a step: plan it, move its rows, and keep its record."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.planner.plan import Plan
from ssdcache.planner.planner import Planner
from ssdcache.runtime.directory import Lookups
from ssdcache.runtime.mover import Mover
from ssdcache.stats.metrics import COUNTERS, byte_metrics
from ssdcache.store.statistics import Probe

Values = dict[str, Any]
# A step's end can still add to these.
_UNSETTLED = {
    "released_rows",
    "rows_written",
    "rows_written_at_end",
    "written_bytes",
    "l2_evictions",
    "l2_clean_evictions",
    "l2_duration_ms",
    "l2_resident_rows",
}


class Request(NamedTuple):
    """What to prefetch. Its functions are called on the background thread."""

    resolve: Callable[[], Lookups]
    predict: Callable[[], tuple[Array, int]] | None = None  # extra rows, and the most to take


class Prefetched(NamedTuple):
    """What the caller needs once a step's rows are ready."""

    lookups: Lookups
    keys: Array  # of `lookups.rows`
    slots: Array  # likewise
    values: Values  # the metrics that are final by now


class _Planned(NamedTuple):
    rows: Array
    counters: Any
    measured: Values


class Worker:
    """Runs on the background thread only. Steps are known by their numbers."""

    def __init__(self, planner: Planner, mover: Mover, probe: Probe | None) -> None:
        self._planner = planner
        self._mover = mover
        self._probe = probe
        self._planned: dict[int, _Planned] = {}

    def prefetch(self, number: int, request: Request, ready: Future[Prefetched]) -> None:
        started = now_ms()
        lookups = request.resolve()
        step = _Planned(lookups.rows, np.zeros(1, COUNTERS)[0], {})
        self._carry_out(self._planner.plan(lookups.rows, lookups.counts, step.counters), step)
        self._planned[number] = step
        keys, slots = self._planner.keys[lookups.rows], self._mover.slots(lookups.rows)
        final = {} if request.predict else self._values(step)
        final = {name: value for name, value in final.items() if name not in _UNSETTLED}
        final["prefetch_duration_ms"] = step.measured["prefetch_duration_ms"] = now_ms() - started
        ready.set_result(Prefetched(lookups, keys, slots, final))

        self._write(step)
        step.measured["speculative_duration_ms"] = 0.0
        if request.predict:
            started = now_ms()
            self._carry_out(self._planner.plan_extras(*request.predict(), step.counters), step)
            step.measured["speculative_duration_ms"] = now_ms() - started
            self._write(step)
        if self._probe:
            step.measured.update(self._probe.sample())

    def has_planned(self, number: int) -> bool:
        return number in self._planned

    def mark_dirty(self, number: int) -> None:
        self._planner.mark_dirty(self._planned[number].rows)

    def end(self, number: int) -> Values:
        """Release the step's pad rows, and return its metrics."""
        step = self._planned.pop(number)
        self._carry_out(self._planner.end(step.rows, step.counters), step)
        step.measured["pad_write_duration_ms"] = self._write(step)
        return self._values(step)

    def _carry_out(self, plan: Plan, step: _Planned) -> None:
        for name, value in self._mover.carry_out(plan)._asdict().items():
            step.measured[name] = step.measured.get(name, 0) + value

    def _write(self, step: _Planned) -> float:
        started = now_ms()
        self._mover.write()
        duration_ms = now_ms() - started
        step.measured["write_duration_ms"] = step.measured.get("write_duration_ms", 0) + duration_ms
        return duration_ms

    def _values(self, step: _Planned) -> Values:
        values = dict(zip(COUNTERS.names or (), step.counters.item(), strict=True))
        if self._planner.lends_rows:
            values["cold_misses"] = values["unwritten_reads"] = None
        row_bytes = self._mover.buffers.shape.row_bytes
        return values | byte_metrics(values, self._planner.capacity, row_bytes) | step.measured
