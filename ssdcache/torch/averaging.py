"""Gradients of a table that several ranks own, and their averaging over the ranks.

Every rank sees the whole mean, as with any parameter, but holds only its own rows of it. Scaling
it, its norm and a step need no more. Anything else fetches the others' rows first.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StateError
from ssdcache.runtime.gradients import RowGradients
from ssdcache.runtime.lookup import Term, keys_of, unread_rows
from ssdcache.torch.ranks import Ranks
from ssdcache.torch.remote import RemoteLookup, Routed

NOT_AVERAGED = (
    "the ranks share this table, so its gradient must be averaged before a step. Compute the last "
    "loss by calling the DistributedDataParallel wrapper itself, outside no_sync()"
)


class SharedGradients(RowGradients):
    """The sum of this rank's own terms, and of a multiple of an earlier mean."""

    def __init__(self, ranks: Ranks, dim: int, terms: list[Term] | None = None) -> None:
        self._ranks, self._dim = ranks, dim
        self._local = RowGradients(ranks.cache.engine, dim, terms)
        self._mean: tuple[str, int] | None = None  # its parameter, and its averaging
        self._factor = 1.0

    @property
    def terms(self) -> list[Term]:  # type: ignore[override]
        if self._mean:
            parts = self._ranks.ask("gradient", *self._mean, of_rows=False)
            self._local.add(self._plain(parts).times(self._factor))
            self._mean = None
        return self._local.terms

    def times(self, factor: float) -> Self:
        scaled = type(self)(self._ranks, self._dim, self._local.times(factor).terms)
        scaled._mean, scaled._factor = self._mean, self._factor * factor
        return scaled

    def scale(self, factor: float) -> None:
        self._local.scale(factor)
        self._factor *= factor

    def add(self, other: RowGradients) -> None:
        self._local.add(RowGradients(self._ranks.cache.engine, self._dim, other.terms))

    def replace(self, keys: Array, values: Array) -> None:
        self._mean = None
        self._local.replace(keys, values)

    def finite(self) -> bool:
        return bool(np.isfinite(self.with_same_norm(np.inf)).all())

    def with_same_norm(self, order: float) -> Array:
        if not (self._mean and order) or self._local.terms:
            return super().with_same_norm(order)
        norms = self._ranks.ask("norm", *self._mean, order, of_rows=False)
        with np.errstate(all="ignore"):
            return np.array(norms, np.float32) * np.float32(self._factor)

    def require_averaged(self) -> None:
        if self._local.terms and self._ranks.unaveraged:
            raise StateError(NOT_AVERAGED)

    def terms_to_apply(self) -> list[Term]:
        """Never none, so that every rank counts the update."""
        self.require_averaged()
        if self._mean and not self._local.terms:
            return self._own_mean(self._factor)
        own = self._by_owner()[self._ranks.link.rank]
        return self._plain([own]).terms + self._own_mean(self._factor)

    def _own_mean(self, factor: float) -> list[Term]:
        if not self._mean:
            return []
        mean = self._ranks.owner.mean(*self._mean)
        return list((mean if factor == 1 else mean.times(factor)).terms)

    def _by_owner(self, share: float = 1) -> list[tuple[Array, Array]]:
        lookups = [lookup for lookup, _ in self._local.terms]
        if len(lookups) == 1 and isinstance(lookups[0], RemoteLookup):
            routed = lookups[0].routed
        else:
            routed = Routed(self._ranks, keys_of(lookups))
        values = self._local.times(share).summed_into(len(routed.distinct), routed.positions)
        return [(routed.distinct[own], values[own]) for own in routed.by_owner]

    def _plain(self, parts: list[tuple[Array, Array]]) -> RowGradients:
        keys, values = map(np.concatenate, zip(*parts, strict=True))
        engine = self._ranks.cache.engine
        return RowGradients(engine, self._dim, [(unread_rows(engine, keys, self._dim), values)])


def average(
    ranks: Ranks, gradients: Mapping[str, RowGradients], dims: Mapping[str, int], flag: bool
) -> tuple[dict[str, SharedGradients], bool]:
    """The mean of each parameter that has a gradient on some rank, and whether any has `flag`."""
    size = ranks.link.size
    messages: list[dict[str, Any]] = [{} for _ in range(size)]
    for name, rows in gradients.items():
        # Accumulating adds to the last mean, of which only the factor has to be sent.
        latest = name, ranks.owner.means.get(name, (0,))[0]
        if not (isinstance(rows, SharedGradients) and rows._mean == latest):
            rows = SharedGradients(ranks, dims[name], rows.terms)
        for message, part in zip(messages, rows._by_owner(1 / size), strict=True):
            message[name] = part, rows._factor if rows._mean else 0
    received = ranks.exchange("average the gradients", [(each, flag) for each in messages])
    means, results = {}, {}
    for name, dim in dims.items():
        if sent := [message[name] for message, _ in received if name in message]:
            result = results[name] = SharedGradients(ranks, dim)
            means[name] = result._plain([part for part, _ in sent])
            if factor := sum(factor for _, factor in sent) / size:
                means[name].add(ranks.owner.means[name][1].times(factor))
            result._mean = name, ranks.owner.averagings + 1
    ranks.owner.note_averaging(means)
    ranks.will_average = ranks.unaveraged = False
    return results, any(flagged for _, flagged in received)
