"""A lookup that stays open for its gradients, whatever is looked up meanwhile."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats
from ssdcache.checks import finite_number
from ssdcache.errors import InputError
from ssdcache.rows.bags import Bags
from ssdcache.runtime import compute
from ssdcache.runtime.compute import Held
from ssdcache.runtime.directory import positions_among
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.line import Claim
from ssdcache.runtime.ticket import Request


class Source(NamedTuple):
    """Where lookups get their rows."""

    engine: Engine
    request: Callable[[Array], Request]

    def hold(self, keys: Array) -> tuple[Held, Claim | None]:
        """From the entered step if it has them all, or else from a new one, with its claim."""
        if (step := self.engine.line.entered()) and (ticket := step.ticket):
            rows, asked = self.engine.enter(ticket), step.request.keys
            if asked is not None and np.array_equal(keys, asked):
                return Held(ticket, rows, rows.lookups.inverse), None
            positions = positions_among(rows.keys, keys)
            if positions.min(initial=0) >= 0:
                return Held(ticket, rows, positions.astype(np.uint32)), None
        claim = self.engine.line.new_lookup(self.request(keys))
        ticket = self.engine.prefetch(claim)
        rows = self.engine.enter(ticket)
        return Held(ticket, rows, rows.lookups.inverse), claim


class Lookup:
    """What `EmbeddingCache.lookup` returns. `values` is the result, a new float32 array.

    Its rows stay pinned until it is updated, released or dropped. If other steps need the room
    they are unpinned sooner, and fetched again for the gradients.
    """

    def __init__(self, source: Source, keys: Array, bags: Bags) -> None:
        self._source, self._keys, self._bags = source, keys, bags
        self._restores: int | None = None
        self._held: Held | None = None
        self._claim: Claim | None = None
        self.values = self._computed(lambda held: compute.pooled(source.engine, held, bags))

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step with `grads`, shaped like `values`, and release the rows."""
        update_together(self._source, {self: grads}, lr)

    def weight_gradients(self, grads: ArrayLike) -> Array:
        """The gradient of each key's weight, from the rows as they are now: so ask first."""
        engine, bags = self._source.engine, self._bags
        values = as_floats("grads", grads, bags.shape)
        return self._computed(lambda held: compute.weight_gradients(engine, held, bags, values))

    def release(self) -> None:
        """Unpin the rows, unless they are those of a step that you entered."""
        claim, self._claim, self._held = self._claim, None, None
        if claim and claim.ticket and not self._source.engine.forked:
            self._source.engine.release(claim.ticket)

    def _computed(self, kernel: Callable[[Held], Array | None]) -> Array:
        with self._source.engine.turn():
            while True:
                [held] = _hold_all(self._source, [self])
                if (result := kernel(held)) is not None:
                    return result


def update_together(source: Source, gradients: Mapping[Lookup, ArrayLike], lr: float) -> None:
    if not isinstance(gradients, Mapping) or not all(isinstance(key, Lookup) for key in gradients):
        raise InputError("give a dict from lookups to their gradients")
    if any(lookup._source is not source for lookup in gradients):
        raise InputError("these gradients are for a lookup of another cache")
    lookups, rate = list(gradients), finite_number("lr", lr)
    bags = [lookup._bags for lookup in lookups]
    grads = [as_floats("grads", gradients[lookup], lookup._bags.shape) for lookup in lookups]
    with source.engine.turn():
        while lookups and not compute.updated(
            source.engine, list(zip(_hold_all(source, lookups), bags, grads, strict=True)), rate
        ):
            pass
        for lookup in lookups:
            lookup.release()


def _hold_all(source: Source, lookups: list[Lookup]) -> list[Held]:
    """If any has lost its rows, all are fetched as one step, so that none displaces another."""
    source.engine.check()
    for lookup in lookups:
        if lookup._restores not in (None, source.engine.restores):
            raise InputError("these gradients are for a lookup from before a restore")
        lookup._restores = source.engine.restores
    helds = [each._held for each in lookups if each._held and not each._held.ticket.over]
    if len(helds) == len(lookups):
        return helds
    for lookup in lookups:
        lookup.release()
    keys = [lookup._keys for lookup in lookups]
    whole, claim = source.hold(keys[0] if len(keys) == 1 else np.concatenate(keys))
    spans = pairwise(accumulate(map(len, keys), initial=0))
    helds = [whole]
    if len(keys) > 1:
        helds = [whole._replace(positions=whole.positions[start:stop]) for start, stop in spans]
    for lookup, held in zip(lookups, helds, strict=True):
        lookup._held, lookup._claim = held, claim
    return helds
