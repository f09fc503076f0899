"""The gradient of a table, while it waits for an optimizer's step."""

from typing import Self

import numpy as np

from ssdcache.arrays import Array
from ssdcache.rows.updating import Contribution, route_gradients, sum_gradients
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.runtime.lookup import Lookup, Term, unread_rows
from ssdcache.runtime.step_queue import OPEN_LOOKUPS


class RowGradients:
    """A sum of lookups' gradients. An update takes them as they are, so rows are summed on demand.

    Its arrays are replaced and never changed, and so can be shared.
    """

    def __init__(self, engine: KeyedEngine, dim: int, terms: list[Term] | None = None) -> None:
        self.terms = terms or []
        self._engine, self._dim = engine, dim
        self._added_bytes = self._summed_bytes = 0

    def times(self, factor: float) -> Self:
        with np.errstate(all="ignore"):  # an overflow is for the loss scaler to find
            terms = [(lookup, grads * np.float32(factor)) for lookup, grads in self.terms]
        return type(self)(self._engine, self._dim, terms)

    def add(self, other: Self) -> None:
        """The terms are summed whenever they have doubled, so memory follows the distinct rows."""
        self._added_bytes += sum(_bytes(*term) for term in other.terms)
        self.terms += other.terms
        if len(self.terms) > OPEN_LOOKUPS and self._added_bytes > self._summed_bytes:
            self.replace(*self.summed())

    def replace(self, keys: Array, values: Array) -> None:
        self.terms = [(unread_rows(self._engine, keys, self._dim), values)] if len(keys) else []
        self._added_bytes, self._summed_bytes = 0, sum(_bytes(*term) for term in self.terms)

    def summed(self) -> tuple[Array, Array]:
        """The distinct keys, in order, and a new array with the gradient of each."""
        if not self.terms:
            return np.empty(0, np.int64), np.empty((0, self._dim), np.float32)
        keys = [lookup.keys for lookup, _ in self.terms]
        distinct, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        positions = np.split(inverse.astype(np.uint32), np.cumsum([len(own) for own in keys[:-1]]))
        contributions = [
            Contribution(own, lookup.bags, grads)
            for own, (lookup, grads) in zip(positions, self.terms, strict=True)
        ]
        values = np.empty((len(distinct), self._dim), np.float32)
        sum_gradients(route_gradients(len(distinct), contributions), values)
        return distinct, values

    def finite(self) -> bool:
        return all(np.isfinite(grads).all() for _, grads in self.terms)


def _bytes(lookup: Lookup, grads: Array) -> int:
    return lookup.keys.nbytes + grads.nbytes
