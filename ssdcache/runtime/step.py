"""One training step as its caller sees it, and a loop over many."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, repeat
from typing import Literal, Self, TypeVar

from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats
from ssdcache.checks import finite_number
from ssdcache.errors import StateError
from ssdcache.rows.bags import Bags, checked_bags
from ssdcache.rows.updating import Contribution
from ssdcache.runtime import compute
from ssdcache.runtime.coming import Loop
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Fetch, Values
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.stats.step_stats import StepStats
from ssdcache.threads import Outcome, in_background

_Item = TypeVar("_Item")


class Step:
    """The rows of one batch. Get one from `EmbeddingCache.prefetch`, and use it in a `with` block.

    Entering waits for the rows, which then stay pinned until the block ends. Steps are entered
    once each, in the order prefetched. `number` counts them from 0.
    """

    def __init__(self, engine: Engine, request: PinRequest, *, in_loop: bool = False) -> None:
        self._engine = engine
        self._entered = False
        self._known: Values = {}
        self._measured: Values = {}
        self._ending: Outcome[Values] | None = None
        self._bags: Bags | None = None  # of the last lookup
        with engine.lock():
            engine.check()
            request.preemptible = in_loop
            engine.queue.admit(request)
            self.number = request.number
            self._request: PinRequest | None = request  # until it has ended
            engine.prefetch(request)

    def __enter__(self) -> Self:
        engine = self._engine
        with engine.lock():
            try:
                fetch = self._at_the_head()
                values = engine.enter(fetch)
                if not self._entered and self._request:
                    self._known, self._measured = values, fetch.caller_metrics
                    self._ending = fetch.ended
                    self._request.steps_before_entry = engine.queue.steps
                    self._request.entered_on, self._entered = threading.get_ident(), True
            except BaseException as error:
                if self._request and not isinstance(error, StateError):
                    self._request.preemptible = True  # a traceback may be all that still holds it
                self._unwind(type(error))
                raise
            return self

    def __exit__(self, *exception: object) -> None:
        if in_background():
            self._leave()
        elif not self._engine.forked:
            with self._engine.lock():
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
        with engine.lock():
            fetch, dim = self._entered_fetch(), engine.store.shape.dim
            bags = checked_bags(len(fetch.lookups.inverse), offsets, weights, [dim], [pooling])
            while (out := compute.pooled(engine, fetch, fetch.lookups.inverse, bags)) is None:
                fetch = self._entered_fetch()
            self._bags = bags
            return out

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step. The gradients of a repeated key add up.

        `grads` is shaped like the last `lookup`'s result, or (keys, dim) if there was none.
        """
        engine = self._engine
        with engine.lock():
            fetch, dim = self._entered_fetch(), engine.store.shape.dim
            bags = self._bags or checked_bags(
                len(fetch.lookups.inverse), None, None, [dim], ["sum"]
            )
            values, rate = as_floats("grads", grads, bags.shape), finite_number("lr", lr)
            while not compute.updated(
                engine,
                [(fetch, Contribution(fetch.lookups.inverse, bags, values))],
                engine.own_update(rate),
            ):
                fetch = self._entered_fetch()

    @property
    def stats(self) -> StepStats:
        """The step's metrics, once it has been entered."""
        if self._ending is None:
            raise StateError(f"step {self.number} has no statistics until it is entered")
        return StepStats(
            self._known | self._measured, None if self._request else self._ending.result
        )

    def _entered_fetch(self) -> Fetch:
        if not (self._entered and self._request):
            self._engine.check()
            raise StateError(f"step {self.number} can be used only inside its `with` block")
        fetch = self._at_the_head()
        self._engine.enter(fetch)
        return fetch

    def _at_the_head(self) -> Fetch:
        self._engine.check()
        if self._request is None:
            raise StateError(f"step {self.number} has ended; prefetch its keys again")
        self._refetch()
        self._engine.queue.make_first(self._request)
        assert self._request.fetch
        return self._request.fetch

    def _refetch(self) -> bool:
        """Fetch the rows again, if they were given up."""
        request = self._request
        if request is None or not (request.fetch and request.fetch.over):
            return False
        self._engine.prefetch(request)
        return True

    def _leave(self) -> None:
        request, self._request, self._bags = self._request, None, None
        if request and request.fetch:
            self._engine.release(request.fetch)

    def _unwind(self, kind: object) -> None:
        """After Ctrl-C nobody knows which steps will still be used, so none may block the queue."""
        if isinstance(kind, type) and not issubclass(kind, Exception | GeneratorExit):
            self._engine.queue.clear()


def steps(
    engine: Engine,
    requests: Iterable[PinRequest],
    lookahead: int,
    view: int = 0,
    foreseen: Iterable[PinRequest] | None = None,
) -> Generator[Step, None, None]:
    """Enter each step once `lookahead` more have been prefetched, each with `view` more in view.

    An error of the source is raised in its turn, so the steps that were read before it still run.
    With `foreseen`, a second pass over the source, only that one is read early for the view.
    """
    waiting: deque[Step] = deque()
    errors: list[Exception] = []

    def visit_first() -> Iterator[Step]:
        yield waiting[0].__enter__()
        with engine.lock():
            waiting.popleft()._leave()
            # If a nested loop preempted them, they must be queued again before any later one.
            if waiting and waiting[0]._refetch():
                for step in waiting:
                    step._refetch()

    source = until_error(requests, errors)
    if view and foreseen:
        shown = _while_foreseen(_in_view(engine, until_error(foreseen, []), view), source)
    else:
        shown = _in_view(engine, source, view)
    try:
        with closing(shown):
            for request in shown:
                waiting.append(Step(engine, request, in_loop=True))
                if len(waiting) > lookahead:
                    yield from visit_first()
        while waiting:
            yield from visit_first()
        if errors:
            raise errors.pop()
    finally:
        for step in waiting:
            step._leave()


def until_error(requests: Iterable[_Item], errors: list[Exception]) -> Iterator[_Item]:
    source = iter(requests)
    while True:
        try:
            request = next(source)
        except StopIteration:
            return
        except Exception as error:
            errors.append(error)
            return
        yield request


def _while_foreseen(
    shown: Generator[PinRequest, None, None], requests: Iterator[PinRequest]
) -> Generator[PinRequest, None, None]:
    """If the loop has changed its own source, it goes on without a view."""
    with closing(shown):
        for early, request in zip(chain(shown, repeat(None)), requests, strict=False):
            if early and (early is request or early.has_keys(request.keys)):
                yield early
            else:
                shown.close()
                yield request


def _in_view(
    engine: Engine, requests: Iterator[PinRequest], view: int
) -> Generator[PinRequest, None, None]:
    if not view:
        yield from requests
        return
    loop = Loop(view)
    read: deque[PinRequest] = deque()
    try:
        for request in requests:
            loop.coming.append(request.resolve)
            request.resolve = partial(engine.coming.resolve, loop, request.resolve)
            read.append(request)
            if len(read) > view:
                yield read.popleft()
        while read:
            yield read.popleft()
    finally:
        engine.run_later(partial(engine.coming.drop, loop))
