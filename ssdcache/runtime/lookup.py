"""A lookup that stays open for its gradients, whatever is looked up meanwhile."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats
from ssdcache.checks import finite_number
from ssdcache.errors import InputError
from ssdcache.rows.bags import Bags, checked_bags, some_features
from ssdcache.rows.updating import Contribution, Update
from ssdcache.runtime import compute
from ssdcache.runtime.fetch import Fetch
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.runtime.step_queue import PinRequest


class Lookup:
    """What `EmbeddingCache.lookup` returns. `values` is the result, a new float32 array.

    Its rows stay pinned until it is updated, released or dropped. If other steps need the room
    they are unpinned sooner, and fetched again for the gradients.
    """

    def __init__(self, engine: KeyedEngine, keys: Array, bags: Bags, *, read: bool = True) -> None:
        self._engine, self.keys, self.bags = engine, keys, bags
        self._cache = engine.cache()  # which must not count as dropped while this lives
        self._restores: int | None = None
        self._pinned: tuple[Fetch, Array] | None = None  # with the keys' positions in it
        self._request: PinRequest | None = None
        if read:
            self.values = self._computed(lambda fetch, at: compute.pooled(engine, fetch, at, bags))
        self.was_prefetched = self._request is None
        """Whether an entered step had its rows, so that it did not wait for its own."""

    def update(self, grads: ArrayLike, lr: float) -> None:
        """Take one optimizer step with `grads`, shaped like `values`, and release the rows."""
        update_together(self._engine, {self: grads}, lr)

    def weight_gradients(self, grads: ArrayLike) -> Array:
        """The gradient of each key's weight, from the rows as they are now: so ask first."""
        engine, bags = self._engine, self.bags
        values = as_floats("grads", grads, bags.shape)
        return self._computed(
            lambda fetch, positions: compute.weight_gradients(
                engine, fetch, Contribution(positions, bags, values)
            )
        )

    def release(self) -> None:
        """Unpin the rows, unless they are those of a step that you entered."""
        request, self._request, self._pinned = self._request, None, None
        if request and request.fetch and not self._engine.forked:
            self._engine.release(request.fetch)

    def term(self, grads: Array, first_feature: int, stop_feature: int) -> "Term":
        """A copy of those features' gradient, with a lookup that shares this one's pinned rows."""
        lookups, columns, bags = some_features(self.bags, first_feature, stop_feature)
        part = Lookup(self._engine, self.keys[lookups], bags, read=False)
        if pinned := self._pinned:
            whole = len(part.keys) == len(self.keys)
            part._pinned = pinned if whole else (pinned[0], pinned[1][lookups])
            part._request = self._request
        return part, np.array(grads[:, columns], order="C")

    def _computed(self, kernel: Callable[[Fetch, Array], Array | None]) -> Array:
        with self._engine.lock():
            while True:
                [pinned] = _pin_all(self._engine, [self])
                if (result := kernel(*pinned)) is not None:
                    return result


# A lookup, and the gradient of its result.
Term = tuple[Lookup, Array]


def keys_of(lookups: Iterable[Lookup]) -> Array:
    return np.concatenate([np.empty(0, np.int64), *(lookup.keys for lookup in lookups)])


def unread_rows(engine: KeyedEngine, keys: Array, dim: int) -> Lookup:
    """It takes a gradient for each key, and fetches the rows only then."""
    return Lookup(engine, keys, checked_bags(len(keys), None, None, [dim], ["sum"]), read=False)


def update_together(engine: KeyedEngine, gradients: Mapping[Lookup, ArrayLike], lr: float) -> None:
    if not isinstance(gradients, Mapping) or not all(isinstance(key, Lookup) for key in gradients):
        raise InputError("give a dict from lookups to their gradients")
    if any(lookup._engine is not engine for lookup in gradients):
        raise InputError("these gradients are for a lookup of another cache")
    rate = finite_number("lr", lr)
    terms = [(each, as_floats("grads", own, each.bags.shape)) for each, own in gradients.items()]
    with engine.lock():
        engine.check()
        apply_terms(engine, terms, engine.own_update(rate))
        for lookup in gradients:
            lookup.release()


def apply_terms(engine: KeyedEngine, terms: Sequence[Term], update: Update) -> None:
    """Under the lock. The rows stay pinned."""

    def contributions() -> list[tuple[Fetch, Contribution]]:
        pinned = zip(_pin_all(engine, [lookup for lookup, _ in terms]), terms, strict=True)
        return [(fetch, Contribution(at, each.bags, own)) for (fetch, at), (each, own) in pinned]

    while terms and not compute.updated(engine, contributions(), update):
        pass


def _pin_all(engine: KeyedEngine, lookups: list[Lookup]) -> list[tuple[Fetch, Array]]:
    """If any has lost its rows, all are fetched as one step, so that none displaces another."""
    engine.check()
    for lookup in lookups:
        if lookup._restores not in (None, engine.restores):
            raise InputError("these gradients are for a lookup from before a restore")
        lookup._restores = engine.restores
    pinned = [each._pinned for each in lookups if each._pinned and not each._pinned[0].over]
    if len(pinned) == len(lookups):
        return pinned
    for lookup in lookups:
        lookup.release()
    keys = [lookup.keys for lookup in lookups]
    fetch, positions, request = engine.pin(keys[0] if len(keys) == 1 else np.concatenate(keys))
    ends = list(accumulate(map(len, keys[:-1])))
    pinned = [(fetch, own) for own in (np.split(positions, ends) if ends else [positions])]
    for lookup, own in zip(lookups, pinned, strict=True):
        lookup._pinned, lookup._request = own, request
    return pinned
