"""One training step as its caller sees it, and a loop over many."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Literal, Self

from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats
from ssdcache.checks import finite_number
from ssdcache.errors import StateError
from ssdcache.rows.bags import Bags, checked_bags
from ssdcache.runtime import compute
from ssdcache.runtime.compute import Held
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.line import Claim
from ssdcache.runtime.ticket import Request, Ticket, Values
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
        self._known: Values = {}
        self._measured: Values = {}
        self._ending: Outcome[Values] | None = None
        self._bags: Bags | None = None  # of the last lookup
        with engine.turn():
            engine.check()
            claim = engine.line.new_claim(request, in_loop)
            self.number = claim.number
            self._claim: Claim | None = claim  # until it has ended
            engine.prefetch(claim)

    def __enter__(self) -> Self:
        engine = self._engine
        with engine.turn():
            try:
                ticket = self._first_in_line()
                values = engine.enter(ticket).values
                if not self._entered and self._claim:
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
        self,
        offsets: ArrayLike | None = None,
        *,
        pooling: Literal["sum", "mean"] = "sum",
        weights: ArrayLike | None = None,
    ) -> Array:
        """The rows of the step's keys, as a new float32 array of shape (keys, dim).

        With `offsets`, bag i is `keys[offsets[i]:offsets[i + 1]]`, and the shape is (bags, dim).
        `weights` has a factor for each key.
        """
        engine = self._engine
        with engine.turn():
            held, dim = self._held(), engine.store.shape.dim
            bags = checked_bags(len(held.positions), offsets, weights, [dim], [pooling])
            while (out := compute.pooled(engine, held, bags)) is None:
                held = self._held()
            self._bags = bags
            return out

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step. The gradients of a repeated key add up.

        `grads` is shaped like the last `lookup`'s result, or (keys, dim) if there was none.
        """
        engine = self._engine
        with engine.turn():
            held, dim = self._held(), engine.store.shape.dim
            bags = self._bags or checked_bags(len(held.positions), None, None, [dim], ["sum"])
            values, rate = as_floats("grads", grads, bags.shape), finite_number("lr", lr)
            while not compute.updated(engine, [(held, bags, values)], rate):
                held = self._held()

    @property
    def stats(self) -> StepStats:
        """The step's metrics, once it has been entered."""
        if self._ending is None:
            raise StateError(f"step {self.number} has no statistics until it is entered")
        return StepStats(self._known | self._measured, None if self._claim else self._ending.result)

    def _held(self) -> Held:
        if not (self._entered and self._claim):
            self._engine.check()
            raise StateError(f"step {self.number} can be used only inside its `with` block")
        ticket = self._first_in_line()
        rows = self._engine.enter(ticket)
        return Held(ticket, rows, rows.lookups.inverse)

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
        claim, self._claim, self._bags = self._claim, None, None
        if claim and claim.ticket:
            self._engine.release(claim.ticket)

    def _unwind(self, kind: object) -> None:
        """After Ctrl-C nobody knows which steps will still be used, so none may block the line."""
        if isinstance(kind, type) and not issubclass(kind, Exception | GeneratorExit):
            self._engine.line.clear()


def steps(
    engine: Engine, requests: Iterable[Request], lookahead: int
) -> Generator[Step, None, None]:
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
