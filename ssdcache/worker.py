"""The background thread's side of a step: plan it, move its rows, and keep its record."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.directory import Lookups
from ssdcache.mover import Mover
from ssdcache.planner import Planner
from ssdcache.stats.metrics import COUNTERS, byte_metrics
from ssdcache.stats.probe import Probe

Values = dict[str, float | None]


class Prefetched(NamedTuple):
    """What the caller needs once a step's rows are ready."""

    lookups: Lookups
    keys: Array  # of `lookups.rows`
    slots: Array  # likewise
    values: Values  # the metrics that are final by now


@dataclass
class _Planned:
    rows: Array
    counters: Array
    values: Values


class Worker:
    """Runs on the background thread only. Steps are known by their numbers."""

    def __init__(self, planner: Planner, mover: Mover, probe: Probe | None) -> None:
        self._planner = planner
        self._mover = mover
        self._probe = probe
        self._planned: dict[int, _Planned] = {}

    def prefetch(self, step: int, resolve: Callable[[], Lookups], ready: Future[Prefetched]) -> None:
        started = now_ms()
        lookups = resolve()
        counters = np.zeros(1, COUNTERS)
        plan = self._planner.plan(lookups.rows, lookups.counts, counters[0])
        self._mover.vacate(plan)
        reading = now_ms()
        found = self._mover.read(plan)
        values: Values = {"read_duration_ms": now_ms() - reading, "rows_found": found}
        self._planned[step] = _Planned(lookups.rows, counters, values)
        keys, slots = self._planner.keys[lookups.rows], self._mover.slots(lookups.rows)
        final = self._counted(counters)
        del final["rows_written"], final["written_bytes"]
        values["prefetch_duration_ms"] = now_ms() - started
        ready.set_result(Prefetched(lookups, keys, slots, final | values))

        values["write_duration_ms"] = self._write()
        if self._probe:
            values |= self._probe.sample()

    def mark_dirty(self, step: int) -> None:
        self._planner.mark_dirty(self._planned[step].rows)

    def end(self, step: int, callers_values: Values) -> Values:
        """Release the step's pad rows, and return all its metrics."""
        planned = self._planned.pop(step)
        self._mover.vacate(self._planner.end(planned.rows, planned.counters[0]))
        pad_write_ms = self._write()
        values = planned.values | callers_values | self._counted(planned.counters)
        values["write_duration_ms"] = (values["write_duration_ms"] or 0) + pad_write_ms
        return values | {"pad_write_duration_ms": pad_write_ms}

    def _write(self) -> float:
        started = now_ms()
        self._mover.write()
        return now_ms() - started

    def _counted(self, counters: Array) -> Values:
        values: Values = dict(zip(COUNTERS.names or (), counters[0].item(), strict=True))
        if self._planner.lends_rows:
            values["cold_misses"] = None
        row_bytes = self._mover.buffers.shape.row_bytes
        return values | byte_metrics(values, self._planner.capacity, row_bytes)
