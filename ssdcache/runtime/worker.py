"""The background thread's side of a cache. It alone changes the planner and the store.

Signals reach only the main thread, so nothing here can be interrupted.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.errors import Error, StateError, WriteError
from ssdcache.jit.scattered import take
from ssdcache.planner.plan import Plan
from ssdcache.planner.planner import Planner
from ssdcache.rows.updating import UPDATES
from ssdcache.runtime.mover import Mover
from ssdcache.runtime.sampler import Sampler
from ssdcache.runtime.ticket import Prefetched, Request, Ticket, Values
from ssdcache.stats.metrics import COUNTER_NAMES, COUNTERS, METRICS, byte_metrics

_Result = TypeVar("_Result")


@dataclass
class _InFlight:
    rows: Array
    counters: Any = field(default_factory=lambda: np.zeros(1, COUNTERS)[0])
    measured: Values = field(default_factory=dict)
    updates_marked: int = 0
    ending: bool = False


class Worker:
    """After a failure no step is planned. Those in flight still end, and `flush` still saves."""

    def __init__(
        self,
        planner: Planner,
        mover: Mover,
        sampler: Sampler | None,
        on_step: Callable[[int, Values], None],
    ) -> None:
        self.closed = False
        self.restores = 0
        self._planner = planner
        self._mover = mover
        self._sampler = sampler
        self._on_step = on_step
        self._in_flight: OrderedDict[Ticket, _InFlight] = OrderedDict()
        self._steps_ended = 0
        self._write_error: WriteError | None = None  # until a flush succeeds
        self._broken: Error | None = None  # until a restore: some cached rows were never read
        self._saved_updates = int(mover.store.updates[0])

    @property
    def failure(self) -> Error | None:
        if self.closed:
            return StateError("the cache is closed")
        return self._broken or self._write_error

    def prefetch(self, ticket: Ticket, request: Request) -> None:
        failure = self.failure or self._attempt(self._prefetch, ticket, request)
        if failure and not ticket.ready.done:
            ticket.ready.fail(failure)
            ticket.ended.fail(failure)

    def end(self, ticket: Ticket) -> None:
        """Steps end in the order planned, so one may have to wait. Asking twice does no harm."""
        if ticket in self._in_flight:
            self._in_flight[ticket].ending = True
        while self._in_flight and next(iter(self._in_flight.values())).ending:
            oldest, step = self._in_flight.popitem(last=False)
            if failure := self._attempt(self._end, oldest, step):
                oldest.ended.fail(failure)

    def run(self, task: Callable[[], _Result]) -> _Result:
        """Its errors are its caller's alone, except that a failed write stops everyone."""
        if self.failure:
            raise self.failure
        return self._noting_write_errors(task)

    def flush(self) -> int:
        """Make every update durable. Returns how many rows were still in memory."""
        self._require_open()
        rows = self._save()
        if self._broken:
            raise self._broken
        return rows

    def rescue(self, folder: Path) -> None:
        """A checkpoint, where the store cannot be flushed because it was removed."""
        self._require_open()
        self._mark_all_updates()
        self._mover.store.rescue(folder, self._mover.unsaved())
        self._saved_updates = int(self._mover.store.updates[0])

    def restore(self, folder: Path, check: Callable[[], None]) -> None:
        """It ends any failure, since nothing is left of the store and the rows that had it."""
        self._require_open()
        self.require_no_steps()
        self._mover.store.restore(folder, check)
        self._mover.clear()
        if self._sampler:
            self._sampler.rebase()
        self._write_error = self._broken = None
        self._saved_updates = int(self._mover.store.updates[0])
        self.restores += 1

    def require_no_steps(self) -> None:
        """The caller has seen to that, but a signal handler may have begun one since."""
        if self._in_flight:
            raise StateError("a step is in flight; end it first")

    def close(self, save: bool) -> None:
        """If the updates cannot be saved, it stays open."""
        if self.closed:
            return
        store = self._mover.store
        if save and (store.updates[0] != self._saved_updates or not store.removed):
            self._save()
        self.closed = True
        for ticket in self._in_flight:
            ticket.ended.fail(StateError("the cache was closed before the step had ended"))
        self._in_flight.clear()
        self._mover.store.close()
        if save and self._broken:
            raise self._broken

    def _require_open(self) -> None:
        if self.closed:
            raise StateError("the cache is closed")

    def _save(self) -> int:
        store = self._mover.store
        self._mark_all_updates()
        while True:
            try:
                if self._write_error:
                    self._noting_write_errors(store.reopen)
                rows = self._noting_write_errors(self._mover.flush)
            except WriteError:
                # Reopening gets past damage at once, while a full disk needs its owner.
                if not store.can_stop_compacting:
                    raise
            else:
                self._write_error, self._saved_updates = None, int(store.updates[0])
                return rows

    def _noting_write_errors(self, task: Callable[[], _Result]) -> _Result:
        try:
            return task()
        except WriteError as error:
            if self._mover.store.can_stop_compacting:
                error.args = (
                    f"{error}. Compaction met a damaged file; flush() or close() stops "
                    "compaction, and saves the updates that are in memory",
                )
            self._write_error = error
            raise

    def _attempt(self, task: Callable[..., None], *arguments: Any) -> Error | None:
        try:
            self._noting_write_errors(lambda: task(*arguments))
            return None
        except WriteError:
            pass
        except Error as error:
            self._broken = self._broken or error
        except BaseException as error:
            unexpected = Error(f"the cache's background thread failed: {error!r}")
            unexpected.__cause__ = error
            self._broken = self._broken or unexpected
        return self.failure

    def _prefetch(self, ticket: Ticket, request: Request) -> None:
        started = now_ms()
        lookups = request.resolve()
        step = _InFlight(lookups.rows)
        self._carry_out(self._planner.plan(lookups.rows, lookups.counts, step.counters), step)
        keys = take(self._planner.keys, lookups.rows) if lookups.keys is None else lookups.keys
        slots = self._mover.slots(lookups.rows)
        final = {} if request.predict else self._values(step)
        final = {name: value for name, value in final.items() if not METRICS[name].final_at_end}
        final["prefetch_duration_ms"] = step.measured["prefetch_duration_ms"] = now_ms() - started
        self._in_flight[ticket] = step
        ticket.ready.set(Prefetched(lookups, keys, slots, final))

        step.measured["speculative_duration_ms"] = 0.0
        self._write(step)
        if request.predict:
            started = now_ms()
            self._carry_out(self._planner.plan_extras(*request.predict(), step.counters), step)
            step.measured["speculative_duration_ms"] = now_ms() - started
            self._write(step)
        if self._sampler:
            step.measured.update(self._sampler.sample_if_due(step.counters["rows_read"] > 0))

    def _end(self, ticket: Ticket, step: _InFlight) -> None:
        self._mark_updates(ticket, step)
        self._carry_out(self._planner.end(step.rows, step.counters), step)
        step.measured["pad_write_duration_ms"] = self._write(step)
        values = ticket.measured | self._values(step)
        self._on_step(self._steps_ended, values)
        self._steps_ended += 1
        ticket.ended.set(values)

    def _mark_all_updates(self) -> None:
        for ticket, step in self._in_flight.items():
            self._mark_updates(ticket, step)

    def _mark_updates(self, ticket: Ticket, step: _InFlight) -> None:
        if ticket.marks[UPDATES] > step.updates_marked:
            step.updates_marked = int(ticket.marks[UPDATES])
            assert ticket.updated is not None
            self._planner.mark_dirty(
                step.rows if ticket.updated.all() else step.rows[ticket.updated]
            )

    def _carry_out(self, plan: Plan, step: _InFlight) -> None:
        for name, value in self._mover.carry_out(plan)._asdict().items():
            step.measured[name] = step.measured.get(name, 0) + value

    def _write(self, step: _InFlight) -> float:
        """After a write has failed, later ones stay pending behind it until the next flush."""
        started = now_ms()
        if not self._write_error:
            self._mover.write()
        duration_ms = now_ms() - started
        step.measured["write_duration_ms"] = step.measured.get("write_duration_ms", 0) + duration_ms
        return duration_ms

    def _values(self, step: _InFlight) -> Values:
        values = dict(zip(COUNTER_NAMES, step.counters.item(), strict=True))
        if self._planner.lends_rows:
            values["cold_misses"] = values["unwritten_reads"] = None
        row_bytes = self._mover.buffers.shape.row_bytes
        return values | byte_metrics(values, self._planner.capacity, row_bytes) | step.measured
