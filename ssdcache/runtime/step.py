"""One training step, as its caller sees it."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats, as_offsets
from ssdcache.checks import finite_number, one_of
from ssdcache.clock import now_ms
from ssdcache.errors import StateError
from ssdcache.rows.optimizers import apply_gradients, route_gradients
from ssdcache.rows.pooling import gather, pool
from ssdcache.runtime.worker import Prefetched, Values
from ssdcache.stats.step_stats import StepStats

if TYPE_CHECKING:
    from ssdcache.runtime.pipeline import Pipeline


class Step:
    """The rows of one batch. Get one from `EmbeddingCache.prefetch`, and use it in a `with` block.

    Entering waits for the rows, which then stay pinned until the block ends. Steps are entered
    once each, in the order prefetched. `number` counts them from 0.
    """

    def __init__(self, pipeline: "Pipeline", number: int, ready: Future[Prefetched]) -> None:
        self.number = number
        self._pipeline = pipeline
        self._ready: Future[Prefetched] | None = ready
        self._rows: Prefetched | None = None  # while entered
        self._known: Values = {}
        self._ended: Future[Values] | None = None
        self._entered_ms = 0.0
        self._updated = False
        self._offsets: Array | None = None
        self._mean = False

    def __enter__(self) -> Self:
        with self._pipeline.call():
            if self._ready is None:
                raise StateError(f"step {self.number} has ended; prefetch its keys again")
            first = self._pipeline.in_flight[0]
            if first is not self:
                raise StateError(
                    f"steps are entered in the order prefetched: step {first.number} must end "
                    f"before step {self.number} is entered"
                )
            if self._rows is None:
                late, asked_ms = not self._ready.done(), now_ms()
                self._rows = self._ready.result()
                self._entered_ms = now_ms()
                stall_ms = self._pipeline.take_blocked_ms() + late * (self._entered_ms - asked_ms)
                self._known = self._rows.values | {"stall_ms": stall_ms}
            return self

    def __exit__(self, *exception: object) -> None:
        self._leave()

    def lookup(
        self, offsets: ArrayLike | None = None, *, pooling: Literal["sum", "mean"] = "sum"
    ) -> Array:
        """The rows of the step's keys, as a new float32 array of shape (keys, dim).

        With `offsets`, bag i is `keys[offsets[i]:offsets[i + 1]]`, and the shape is (bags, dim).
        """
        with self._pipeline.call():
            rows, buffers = self._entered_rows(), self._pipeline.buffers
            mean = one_of("pooling", pooling, ("sum", "mean")) == "mean"
            slots = rows.slots[rows.lookups.inverse]
            bags = None if offsets is None else as_offsets(offsets, len(slots))
            with buffers.lock:
                if bags is None:
                    out = np.empty((len(slots), buffers.shape.dim), np.float32)
                    gather(buffers.slots, slots, out)
                else:
                    out = np.zeros((len(bags) - 1, buffers.shape.dim), np.float32)
                    pool(buffers.slots, slots, bags, mean, out)
            self._offsets, self._mean = bags, mean
            self._known["compute_duration_ms"] = now_ms() - self._entered_ms
            return out

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step. The gradients of a repeated key add up.

        `grads` is shaped like the last `lookup`'s result, or (keys, dim) if there was none.
        """
        with self._pipeline.call():
            pipeline, rows = self._pipeline, self._entered_rows()
            _, counts, inverse = rows.lookups
            dim = pipeline.buffers.shape.dim
            height = len(inverse) if self._offsets is None else len(self._offsets) - 1
            values, rate = as_floats("grads", grads, (height, dim)), finite_number("lr", lr)
            gradients = route_gradients(values, counts, inverse, self._offsets, self._mean)
            pipeline.updates += 1
            seed, scratch = pipeline.seed ^ pipeline.updates << 24, np.empty(dim, np.float32)
            self._updated = True
            with pipeline.buffers.lock:
                memory = pipeline.buffers.slots
                apply_gradients(memory, rows.slots, rows.keys, gradients, rate, seed, scratch)
            self._known["compute_duration_ms"] = now_ms() - self._entered_ms

    @property
    def stats(self) -> StepStats:
        """The step's metrics, once it has been entered."""
        if not self._known:
            raise StateError(f"step {self.number} has no statistics until it is entered")
        return StepStats(dict(self._known), self._ended)

    def _entered_rows(self) -> Prefetched:
        if self._rows is None:
            raise StateError(f"step {self.number} can be used only inside its `with` block")
        return self._rows

    def _take_updated(self) -> bool:
        """Whether the step has updates that the planner has not heard of. It now will."""
        updated, self._updated = self._updated, False
        return updated

    def _drop_if_failed(self) -> bool:
        """A prefetch that was queued behind a failure never ran, and its step is over."""
        if self._ready is not None and self._ready.exception():
            self._ready = None
        return self._ready is None

    def _leave(self) -> None:
        """End the step, entered or not, if it is next in line."""
        pipeline = self._pipeline
        if not (pipeline.closed or pipeline.forked):
            with pipeline.call(despite_failure=True):
                if pipeline.in_flight and pipeline.in_flight[0] is self:
                    self._ended = pipeline.end(self.number, self._take_updated(), self._known)
                    self._ready = self._rows = self._offsets = None
