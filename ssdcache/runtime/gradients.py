"""The gradient of a table, while it waits for an optimizer's step."""

from typing import Self

import numpy as np

from ssdcache.arrays import Array
from ssdcache.rows.updating import Contribution, route_gradients, sum_gradients
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.runtime.lookup import Lookup, Term, keys_of, unread_rows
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

    def scale(self, factor: float) -> None:
        self.terms = self.times(factor).terms

    def add(self, other: "RowGradients") -> None:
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
        keys = keys_of(lookup for lookup, _ in self.terms)
        distinct, inverse = np.unique(keys, return_inverse=True)
        return distinct, self.summed_into(len(distinct), inverse.astype(np.uint32))

    def summed_into(self, rows: int, positions: Array) -> Array:
        """`positions` has the row of each key of each term."""
        values = np.empty((rows, self._dim), np.float32)
        if rows:
            ends = np.cumsum([len(lookup.keys) for lookup, _ in self.terms[:-1]], dtype=np.int64)
            contributions = [
                Contribution(own, lookup.bags, grads)
                for own, (lookup, grads) in zip(np.split(positions, ends), self.terms, strict=True)
            ]
            sum_gradients(route_gradients(rows, contributions), values)
        return values

    def with_same_norm(self, order: float) -> Array:
        return self.summed()[1]

    def terms_to_apply(self) -> list[Term]:
        return self.terms

    def finite(self) -> bool:
        return all(np.isfinite(grads).all() for _, grads in self.terms)


def _bytes(lookup: Lookup, grads: Array) -> int:
    return lookup.keys.nbytes + grads.nbytes
