"""Lookups of rows that several ranks own. Distinct rows are sent, and pooled where they arrive."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, pairwise
from typing import Any, TypeVar

import numpy as np

from ssdcache.arrays import Array, aligned_zeros
from ssdcache.jit.decorators import kernel
from ssdcache.rows import pooling
from ssdcache.rows.bags import Bags
from ssdcache.rows.buffers import Slots
from ssdcache.runtime.directory import positions_among
from ssdcache.runtime.lookup import Lookup, Term
from ssdcache.runtime.step import until_error
from ssdcache.store.parts import owners_of
from ssdcache.torch.owner import Position, Ticket, Wanted
from ssdcache.torch.ranks import Ranks
from ssdcache.torch.table_cache import Ids, Reach

_Batch = TypeVar("_Batch")


class Routed:
    """A batch's distinct keys, owner by owner."""

    def __init__(self, ranks: Ranks, keys: Array, ids: Ids | None = None) -> None:
        size = ranks.link.size
        owners = owners_of(ranks.cache.engine.store.regions, keys, size)
        self.keys, self.positions = keys, np.empty(len(keys), np.uint32)
        # Of equal keys the last is found, which backwards is the first.
        firsts = len(keys) - 1 - positions_among(keys[::-1].copy(), keys)
        chosen, counts = np.empty(len(keys), np.int64), np.zeros(len(keys), np.uint32)
        bounds = np.zeros(size + 1, np.int64)
        _group(firsts, owners, bounds, self.positions, chosen, counts)
        self.distinct = keys[chosen := chosen[: bounds[-1]]]
        self.by_owner = [slice(*each) for each in pairwise(bounds.tolist())]
        features = np.zeros(len(chosen), np.min_scalar_type(len(ranks.cache.uses)))
        if ids and len(ranks.cache.uses) > 1:
            ends = np.cumsum([len(ids[feature]) for _, feature in ranks.cache.uses])
            features[:] = np.searchsorted(ends, chosen, "right")
        self.wanted = [Wanted(self.distinct[at], counts[at], features[at]) for at in self.by_owner]
        self.wanted[ranks.link.rank] = self.wanted[ranks.link.rank]._replace(ids=ids)


@kernel
def _group(
    firsts: Array, owners: Array, bounds: Array, positions: Array, chosen: Array, counts: Array
) -> None:
    """A counting sort of the lookups that are their key's first."""
    for at in range(len(firsts)):
        bounds[owners[at] + 1] += firsts[at] == at
    start = 0
    for owner in range(1, len(bounds)):
        bounds[owner], start = start, start + bounds[owner]
    for at in range(len(firsts)):
        if firsts[at] == at:
            position = positions[at] = bounds[owners[at] + 1]
            chosen[position] = at
            bounds[owners[at] + 1] += 1
        positions[at] = positions[firsts[at]]
        counts[positions[at]] += 1


class RemoteLookup(Lookup):
    """It keeps the rows that it was sent, and pins none. `tables` counts the features of each."""

    def __init__(
        self, ranks: Ranks, routed: Routed, bags: Bags, rows: list[Array], tables: dict[str, int]
    ) -> None:
        super().__init__(ranks.cache.engine, routed.keys, bags, read=False)
        self._rows, self.routed, self._tables = rows, routed, tables
        self._scratch = aligned_zeros(rows[0].shape[1:], np.float32)
        shift = max(map(len, rows)).bit_length()
        blocks = Slots(np.array([each.ctypes.data for each in rows]), shift, self._scratch)
        slots = [
            np.arange(len(own), dtype=np.uint32) + (at << shift) for at, own in enumerate(rows)
        ]
        self._memory = blocks, np.concatenate(slots)
        self.values = aligned_zeros(bags.shape, np.float32)
        pooling.pool(*self._memory, routed.positions, bags, self._scratch, self.values)

    def weight_gradients(self, grads: Any) -> Array:
        out, own = np.empty(len(self.keys), np.float32), np.ascontiguousarray(grads)
        at = self.routed.positions
        pooling.weight_gradients(*self._memory, at, self.bags, own, self._scratch, out)
        return out

    def term(self, grads: Array, first_feature: int, stop_feature: int) -> Term:
        part, own = super().term(grads, first_feature, stop_feature)
        return self if stop_feature - first_feature == len(self.bags.means) else part, own

    def terms(self, grads: Array) -> dict[str, Term]:
        spans = pairwise(accumulate(self._tables.values(), initial=0))
        return {n: self.term(grads, *span) for n, span in zip(self._tables, spans, strict=True)}


@dataclass(eq=False)
class _Loop:
    number: int
    reach: Reach
    batch: int = 0
    coming: deque[Routed] = field(default_factory=deque)  # from that batch on


class RemoteRows:
    """It stands in for a `TableCache`, for looking up and prefetching."""

    def __init__(self, ranks: Ranks) -> None:
        self.served_lookups = self.fetched_lookups = 0
        self._ranks = ranks
        self._loop_numbers = count()
        self._loops: list[_Loop] = []
        self._told = -1, 0  # a loop, and its first batch that the owners do not know
        self._tickets: Counter[tuple[int, bool]] = Counter()

    def look_up(self, name: str, keys: Array, bags: Bags) -> Lookup:
        routed = Routed(self._ranks, keys)
        return RemoteLookup(self._ranks, routed, bags, self._peek(routed), {name: 1})

    def lookup_features(self, ids: Ids, offsets: Array | None, weights: Array | None) -> Lookup:
        ranks, loop = self._ranks, self._loops[-1] if self._loops else None
        keys, bags = ranks.cache.keys_and_bags(ids, offsets, weights)
        batch = loop.coming[0] if loop and loop.coming else None
        routed = batch if batch and np.array_equal(keys, batch.keys) else Routed(ranks, keys, ids)
        expected = batch is not None and (
            batch is routed or positions_among(batch.distinct, routed.distinct).min(initial=0) >= 0
        )
        self.served_lookups += expected
        self.fetched_lookups += not expected
        if ranks.in_training_call or expected:
            positions = self._positions(loop, expected) if loop and batch else None
            ticket = self._ticket()
            arguments = [
                (ticket, wanted, positions and positions[rank], bags.samples)
                for rank, wanted in enumerate(routed.wanted)
            ]
            rows = ranks.ask_each("meet", arguments)
        else:
            rows = self._peek(routed)
        tables = {name: len(table.features) for name, table in ranks.cache.tables.items()}
        return RemoteLookup(ranks, routed, bags, rows, tables)

    def prefetched(
        self, loader: Iterable[_Batch], ids_of: Callable[[_Batch], Ids], reach: Reach
    ) -> Generator[_Batch, None, None]:
        """It waits for no rank: the IDs of coming batches go along with the next lookup."""

        def routed(batch: _Batch) -> tuple[_Batch, Routed]:
            ids = ids_of(batch)
            return batch, Routed(self._ranks, self._ranks.cache.keys_of(ids), ids)

        loop, batches = _Loop(next(self._loop_numbers), reach), deque[_Batch]()
        errors: list[Exception] = []
        source = until_error(map(routed, loader), errors)

        def read_ahead() -> Iterator[_Batch]:
            while True:
                for batch, keys in islice(source, sum(reach) + 1 - len(batches)):
                    batches.append(batch)
                    loop.coming.append(keys)
                if not batches:
                    return
                yield batches[0]
                batches.popleft()
                loop.coming.popleft()
                loop.batch += 1

        self._loops.append(loop)
        try:
            if type(loader) is list:  # the loop may add to it, or replace its batches
                early = read_ahead()
                for batch in loader:
                    next(early, None)
                    yield batch
            else:
                yield from read_ahead()
            if errors:
                raise errors.pop()
        finally:
            self._loops.remove(loop)
            if self._told[0] == loop.number:
                self._ranks.owner.end_loop()

    def _peek(self, routed: Routed) -> list[Array]:
        return self._ranks.ask_each("peek", [(wanted,) for wanted in routed.wanted])

    def _ticket(self) -> Ticket:
        """Counting starts again at each averaging, which brings ranks back in step."""
        kind = self._ranks.owner.averagings, self._ranks.in_training_call
        self._tickets = Counter({k: n for k, n in self._tickets.items() if k[0] == kind[0]})
        self._tickets[kind] += 1
        return Ticket(*kind, self._tickets[kind])

    def _positions(self, loop: _Loop, expected: bool) -> list[Position]:
        first = self._told[1] if self._told[0] == loop.number else 0
        news = {at: each for at, each in enumerate(loop.coming, loop.batch) if at >= first}
        self._told = loop.number, loop.batch + len(loop.coming)
        return [
            Position(
                loop.number,
                loop.batch,
                loop.reach,
                {at: each.wanted[rank] for at, each in news.items()},
                expected,
            )
            for rank in range(self._ranks.link.size)
        ]
