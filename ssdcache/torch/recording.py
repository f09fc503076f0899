"""Records the steps of a module's cache, each with the time that its trainer took."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ssdcache.arrays import Array
from ssdcache.batches import Recorded, TableConfig, copy_batch
from ssdcache.clock import now_ms
from ssdcache.recorder import TraceRecorder
from ssdcache.store.parts import WHOLE, Part
from ssdcache.torch.job import place_in_job

# The first steps wait for the optimizer to show itself, since the file begins with its name.
_MOST_WAITING = 64


class Recording:
    """A step is written when the next begins: only then are its samples and its time known.

    That time leaves out the waits for rows, which are what the simulator is to predict.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        tables: Sequence[TableConfig],
        part: Part | None,
        optimizer: Callable[[], str | None],
    ) -> None:
        self._optimizer, self._has_begun = optimizer, False
        self._waiting: list[tuple[Recorded, float]] = []
        self._folder, self._tables, self._part = Path(folder).absolute(), tables, part or WHOLE
        self._recorder: TraceRecorder | None = None
        if part or place_in_job().ranks == 1:  # or it is not known yet which file is its own
            self._opened()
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
        if self._recorder or self._step:
            try:
                self._write(now_ms() - stalled_ms - self._began_ms, is_last=True)
            finally:
                self._opened().close()

    def discard(self) -> None:
        """The steps of one process, once ranks come to share its table."""
        self._step, self._waiting = None, []
        self._remove_file()

    def _remove_file(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close()
            (self._folder / f"rank-{self._part.rank}.arrows").unlink()

    def _opened(self, optimizer: str | None = None) -> TraceRecorder:
        rank, ranks = self._part
        self._recorder = self._recorder or TraceRecorder(
            self._folder,
            tables=self._tables,
            rank=rank,
            world_size=ranks,
            optimizer=optimizer,
            sharding="hash" if ranks > 1 else None,
        )
        return self._recorder

    def _write(self, step_time_ms: float, is_last: bool = False) -> None:
        if not self._step:
            return
        self._waiting.append((self._step, max(step_time_ms, 0)))
        self._step = None
        if not self._has_begun:
            if optimizer := self._optimizer():
                self._remove_file()  # it was made early, so that a bad folder is refused early
                # The simulator has no momentum, whose state is as large as Adagrad's.
                self._opened("adagrad" if optimizer == "momentum" else optimizer)
            elif not is_last and len(self._waiting) < _MOST_WAITING:
                return
            self._has_begun = True
        waiting, self._waiting = self._waiting, []
        for step, its_time_ms in waiting:
            self._opened().record(step, step_time_ms=its_time_ms)
