"""The background thread's side of a cache. It alone changes the planner and the store.

Signals reach only the main thread, so nothing here can be interrupted.
"""

from collections import deque
from collections.abc import Callable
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
from ssdcache.runtime.coming import ComingSteps, Resolve
from ssdcache.runtime.fetch import Fetch, Values
from ssdcache.runtime.mover import Mover
from ssdcache.runtime.sampler import Sampler
from ssdcache.stats.metrics import COUNTER_NAMES, COUNTERS, METRICS, byte_metrics
from ssdcache.store import copying

_Result = TypeVar("_Result")
_RowsOf = Callable[[Array], Array]
# The metrics that a step's predicted rows cannot change.
_BEFORE_PREDICTING = COUNTER_NAMES[: COUNTER_NAMES.index("evictions")]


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
        self.coming = ComingSteps(planner)
        self._planner = planner
        self._mover = mover
        self._sampler = sampler
        self._on_step = on_step
        self._in_flight: deque[Fetch] = deque()
        self._steps_ended = 0
        self._write_error: WriteError | None = None  # until a flush succeeds
        self._broken: Error | None = None  # until a restore: some cached rows were never read
        self._saved_updates = int(mover.store.updates[0])

    @property
    def failure(self) -> Error | None:
        if self.closed:
            return StateError("the cache is closed")
        return self._broken or self._write_error

    def prefetch(self, fetch: Fetch, resolve: Resolve, rows_of: _RowsOf | None) -> None:
        failure = self.failure or self._attempt(self._prefetch, fetch, resolve, rows_of)
        if failure and not fetch.ready.done:
            fetch.ready.fail(failure)
            fetch.ended.fail(failure)

    def end(self, fetch: Fetch) -> None:
        """Steps end in the order planned, so one may have to wait. Asking twice does no harm."""
        fetch.ending = fetch.ready.done
        while self._in_flight and self._in_flight[0].ending:
            oldest = self._in_flight.popleft()
            if failure := self._attempt(self._end, oldest):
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
        copying.rescue(self._mover.store, folder, self._mover.unsaved())
        self._saved_updates = int(self._mover.store.updates[0])

    def restore(self, folder: Path, wanted: copying.Wanted, check: Callable[[], None]) -> None:
        """It ends any failure, since nothing is left of the store and the rows that had it."""
        copying.restore(self._mover.store, folder, wanted, check)
        self.coming.clear()
        self._mover.clear()
        if self._sampler:
            self._sampler.rebase()
        self._write_error = self._broken = None
        self._saved_updates = int(self._mover.store.updates[0])
        self.restores += 1

    def rewrite(self, rewrite_store: Callable[[], None]) -> None:
        """Steps in flight keep their rows, and the cache its contents."""
        self.flush()
        rewrite_store()
        if self._sampler:
            self._sampler.rebase()
        if failure := self._attempt(self._mover.reload):
            raise failure

    def require_idle(self) -> None:
        """The caller has ended all steps, but a signal handler may have begun one since."""
        self._require_open()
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
        for fetch in self._in_flight:
            fetch.ended.fail(StateError("the cache was closed before the step had ended"))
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

    def _prefetch(self, fetch: Fetch, resolve: Resolve, rows_of: _RowsOf | None) -> None:
        started = now_ms()
        lookups = fetch.lookups = resolve()
        counters = fetch.counters = np.zeros(1, COUNTERS)[0]
        self._carry_out(self._planner.plan(lookups.rows, lookups.counts, counters), fetch)
        keys, metrics = lookups.keys, fetch.worker_metrics
        fetch.keys = take(self._planner.keys, lookups.rows) if keys is None else keys
        fetch.slots = self._mover.slots(lookups.rows)
        final = {
            name: value
            for name, value in self._values(fetch).items()
            if not (METRICS[name].final_at_end or (rows_of and name not in _BEFORE_PREDICTING))
        }
        final["prefetch_duration_ms"] = metrics["prefetch_duration_ms"] = now_ms() - started
        self._in_flight.append(fetch)
        fetch.ready.set(final)

        metrics["speculative_duration_ms"] = 0.0
        self._write(fetch)
        if rows_of:
            started = now_ms()
            self._carry_out(self._planner.plan_extras(lookups.rows, rows_of, counters), fetch)
            metrics["speculative_duration_ms"] = now_ms() - started
            self._write(fetch)
        if self._sampler:
            metrics.update(self._sampler.sample_if_due(counters["rows_read"] > 0))

    def _end(self, fetch: Fetch) -> None:
        self._mark_updates(fetch)
        self._carry_out(self._planner.end(fetch.lookups.rows, fetch.counters), fetch)
        fetch.worker_metrics["pad_write_duration_ms"] = self._write(fetch)
        values = fetch.caller_metrics | self._values(fetch)
        self._on_step(self._steps_ended, values)
        self._steps_ended += 1
        fetch.ended.set(values)

    def _mark_all_updates(self) -> None:
        for fetch in self._in_flight:
            self._mark_updates(fetch)

    def _mark_updates(self, fetch: Fetch) -> None:
        if fetch.marks[UPDATES] > fetch.updates_marked:
            fetch.updates_marked = int(fetch.marks[UPDATES])
            rows, updated = fetch.lookups.rows, fetch.updated
            assert updated is not None
            self._planner.mark_dirty(rows if updated.all() else rows[updated])

    def _carry_out(self, plan: Plan, fetch: Fetch) -> None:
        for name, value in self._mover.carry_out(plan)._asdict().items():
            fetch.worker_metrics[name] = fetch.worker_metrics.get(name, 0) + value

    def _write(self, fetch: Fetch) -> float:
        """After a write has failed, later ones stay pending behind it until the next flush."""
        started = now_ms()
        if not self._write_error:
            self._mover.write()
        duration_ms = now_ms() - started
        fetch.worker_metrics["write_duration_ms"] = (
            fetch.worker_metrics.get("write_duration_ms", 0) + duration_ms
        )
        return duration_ms

    def _values(self, fetch: Fetch) -> Values:
        values = dict(zip(COUNTER_NAMES, fetch.counters.item(), strict=True))
        if self._planner.lends_rows:
            values["cold_misses"] = values["unwritten_reads"] = None
        row_bytes = self._mover.buffers.shape.row_bytes
        return (
            values | byte_metrics(values, self._planner.capacity, row_bytes) | fetch.worker_metrics
        )
