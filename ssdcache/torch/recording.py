"""Records the steps of a module's cache, each with the time that its trainer took."""

import os
from collections.abc import Mapping, Sequence

from ssdcache.arrays import Array
from ssdcache.batches import Recorded, TableConfig, copy_batch
from ssdcache.clock import now_ms
from ssdcache.recorder import TraceRecorder


class Recording:
    """A step is written when the next begins: only then are its samples and its time known.

    That time leaves out the waits for rows, which are what the simulator is to predict.
    """

    def __init__(self, folder: str | os.PathLike[str], tables: Sequence[TableConfig]) -> None:
        self._recorder = TraceRecorder(folder, tables=tables)
        self._step: Recorded | None = None
        self._began_ms = 0.0

    def begin_step(self, ids: Mapping[str, Array], stalled_ms: float) -> None:
        """`stalled_ms` is the cache's running total."""
        began_ms = now_ms() - stalled_ms
        self._write(began_ms - self._began_ms)
        self._step, self._began_ms = copy_batch(ids, None, [])._replace(samples=0), began_ms

    def saw_samples(self, samples: int) -> None:
        if self._step:
            self._step = self._step._replace(samples=max(self._step.samples, samples))

    def close(self, stalled_ms: float) -> None:
        with self._recorder:
            self._write(now_ms() - stalled_ms - self._began_ms)

    def _write(self, step_time_ms: float) -> None:
        step, self._step = self._step, None
        if step:
            self._recorder.record(step, step_time_ms=max(step_time_ms, 0))
