"""One training step as its caller sees it, and a loop over many."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats, as_offsets
from ssdcache.checks import finite_number, one_of
from ssdcache.clock import now_ms
from ssdcache.errors import StateError
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.pooling import gather, pool
from ssdcache.rows.updating import UpdateRecord, apply_gradients, route_gradients
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.line import Claim
from ssdcache.runtime.ticket import Prefetched, Request, Ticket, Values
from ssdcache.stats.step_stats import StepStats
from ssdcache.threads import Outcome, in_background


class Step:
    """The rows of one batch. Get one from `EmbeddingCache.prefetch`, and use it in a `with` block.

    Entering waits for the rows, which then stay pinned until the block ends. Steps are entered
    once each, in the order prefetched. `number` counts them from 0.
    """

    def __init__(self, engine: Engine, request: Request, *, in_loop: bool = False) -> None:
        self._engine = engine
        self._entered = False
        self._entered_ms = 0.0
        self._known: Values = {}
        self._measured: Values = {}
        self._ending: Outcome[Values] | None = None
        self._offsets: Array | None = None
        self._mean = False
        with engine.turn():
            engine.check()
            claim = engine.line.new_claim(request, in_loop)
            self.number = claim.number
            self._claim: Claim | None = claim  # until it has ended
            engine.prefetch(claim)

    def __enter__(self) -> Self:
        engine = self._engine
        with engine.turn():
            asked_ms = now_ms()
            try:
                ticket = self._first_in_line()
                late = not ticket.ready.done
                values = ticket.ready.result().values
                if not self._entered and self._claim:
                    self._entered_ms = now_ms()
                    stall_ms = engine.blocked_ms + late * (self._entered_ms - asked_ms)
                    ticket.measured["stall_ms"], engine.blocked_ms = stall_ms, 0.0
                    self._known, self._measured = values, ticket.measured
                    self._ending = ticket.ended
                    self._claim.steps_before_entry = engine.line.steps
                    self._claim.entered_on, self._entered = threading.get_ident(), True
            except BaseException as error:
                if self._claim and not isinstance(error, StateError):
                    self._claim.gives_way = True  # a traceback may be all that still holds it
                self._unwind(type(error))
                raise
            return self

    def __exit__(self, *exception: object) -> None:
        if in_background():
            self._leave()
        elif not self._engine.forked:
            with self._engine.turn():
                self._leave()
                self._unwind(exception[0] if exception else None)

    def lookup(
        self, offsets: ArrayLike | None = None, *, pooling: Literal["sum", "mean"] = "sum"
    ) -> Array:
        """The rows of the step's keys, as a new float32 array of shape (keys, dim).

        With `offsets`, bag i is `keys[offsets[i]:offsets[i + 1]]`, and the shape is (bags, dim).
        """
        with self._engine.turn():
            (ticket, rows), buffers = self._rows(), self._engine.buffers
            mean = one_of("pooling", pooling, ("sum", "mean")) == "mean"
            slots = rows.slots[rows.lookups.inverse]
            bags = None if offsets is None else as_offsets(offsets, len(slots))
            if bags is None:
                out = np.empty((len(slots), buffers.shape.dim), np.float32)
                gather(buffers.slots, slots, out)
            else:
                out = np.zeros((len(bags) - 1, buffers.shape.dim), np.float32)
                pool(buffers.slots, slots, bags, mean, out)
            if ticket.over:  # a signal handler has displaced the step meanwhile
                return self.lookup(offsets, pooling=pooling)
            self._offsets, self._mean = bags, mean
            self._measured["compute_duration_ms"] = now_ms() - self._entered_ms
            return out

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step. The gradients of a repeated key add up.

        `grads` is shaped like the last `lookup`'s result, or (keys, dim) if there was none.
        """
        engine, store = self._engine, self._engine.store
        with engine.turn():
            ticket, rows = self._rows()
            _, counts, inverse = rows.lookups
            height = len(inverse) if self._offsets is None else len(self._offsets) - 1
            values = as_floats("grads", grads, (height, store.shape.dim))
            rule = OPTIMIZERS[store.shape.optimizer].rule(
                finite_number("lr", lr), int(store.updates[0]) + 1
            )
            in_time = apply_gradients(
                engine.buffers.slots,
                rows.slots,
                rows.keys,
                route_gradients(values, counts, inverse, self._offsets, self._mean),
                rule,
                UpdateRecord(ticket.released, store.updates, ticket.updates),
                store.seed,
                np.empty(store.shape.dim, np.float32),
            )
            if not in_time:  # a signal handler has displaced the step meanwhile
                return self.update(grads, lr)
            if engine.closed:
                raise StateError("a signal handler closed the cache; this update may not be saved")
            self._measured["compute_duration_ms"] = now_ms() - self._entered_ms

    @property
    def stats(self) -> StepStats:
        """The step's metrics, once it has been entered."""
        if self._ending is None:
            raise StateError(f"step {self.number} has no statistics until it is entered")
        return StepStats(self._known | self._measured, None if self._claim else self._ending.result)

    def _rows(self) -> tuple[Ticket, Prefetched]:
        if not (self._entered and self._claim):
            self._engine.check()
            raise StateError(f"step {self.number} can be used only inside its `with` block")
        ticket = self._first_in_line()
        return ticket, ticket.ready.result()

    def _first_in_line(self) -> Ticket:
        self._engine.check()
        if self._claim is None:
            raise StateError(f"step {self.number} has ended; prefetch its keys again")
        self._rejoin()
        self._engine.line.make_first(self._claim)
        assert self._claim.ticket
        return self._claim.ticket

    def _rejoin(self) -> bool:
        """Fetch the rows again, if they were given up."""
        claim = self._claim
        if claim is None or not (claim.ticket and claim.ticket.over):
            return False
        self._engine.prefetch(claim)
        return True

    def _leave(self) -> None:
        claim, self._claim, self._offsets = self._claim, None, None
        if claim and claim.ticket:
            self._engine.release(claim.ticket)

    def _unwind(self, kind: object) -> None:
        """After Ctrl-C nobody knows which steps will still be used, so none may block the line."""
        if isinstance(kind, type) and not issubclass(kind, Exception | GeneratorExit):
            self._engine.line.clear()


def steps(engine: Engine, requests: Iterable[Request], lookahead: int) -> Iterator[Step]:
    """Enter each step once `lookahead` more have been prefetched."""
    waiting: deque[Step] = deque()

    def visit_first() -> Iterator[Step]:
        yield waiting[0].__enter__()
        with engine.turn():
            waiting.popleft()._leave()
            # If they gave way to a nested loop, they must be back in line before any later one.
            if waiting and waiting[0]._rejoin():
                for step in waiting:
                    step._rejoin()

    try:
        for request in requests:
            waiting.append(Step(engine, request, in_loop=True))
            if len(waiting) > lookahead:
                yield from visit_first()
        while waiting:
            yield from visit_first()
    finally:
        for step in waiting:
            step._leave()
