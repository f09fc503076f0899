"""One rank's rows of a table, as every rank asks for them. Requests come on any thread.

In training, the ranks' lookups meet in a round, which is one step of this rank's cache. Meeting
only saves IO: a lookup that waits in vain, like one that evaluates, reads the rows where they lie
and leaves the cache as it is.
"""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.errors import InputError, StateError
from ssdcache.rows.bags import checked_bags
from ssdcache.runtime.directory import StepLookups
from ssdcache.runtime.gradients import RowGradients
from ssdcache.runtime.lookup import Lookup
from ssdcache.runtime.step import Step, steps
from ssdcache.runtime.step_queue import PinRequest
from ssdcache.store.description import read_description
from ssdcache.store.parts import Part, stores_in
from ssdcache.torch.link import Link
from ssdcache.torch.table_cache import Ids, Reach, TableCache

_MEETING_SECONDS = 0.5
_OPEN_ROUNDS = 64


class Wanted(NamedTuple):
    """What one batch needs of one owner."""

    keys: Array  # distinct, by first appearance
    counts: Array
    features: Array  # in which each first appears
    ids: Ids | None = None  # the whole batch's, which only its own rank is given, to record


class Position(NamedTuple):
    """Of a rank in a `prefetched` loop."""

    loop: int
    batch: int
    reach: Reach
    news: dict[int, Wanted]  # the batches from this one on that it has not yet told of
    expected: bool  # the lookup is of this batch's rows


class Ticket(NamedTuple):
    """Lookups with equal tickets meet."""

    averagings: int
    training: bool
    number: int


@dataclass(eq=False)
class _Round:
    lookups: dict[int, tuple[Wanted, Position | None, int]] = field(default_factory=dict)
    rows: list[Array] | None = None
    over: bool = False
    missed: bool = False


class Owner:
    def __init__(self, link: Link, cache: TableCache, revision: str) -> None:
        self.link, self.cache, self.part = link, cache, Part(link.rank, link.size)
        self.revision = revision  # the same on all ranks, unless a change failed on some
        self._first_revision = revision  # random, so no two jobs share a later one
        self.changes = self.averagings = 0
        self.means: dict[str, tuple[int, RowGradients]] = {}  # by parameter, the last averaging's
        self.left: set[int] = set()
        self._rounds: dict[Ticket, _Round] = {}
        self._coming: dict[int, tuple[int, dict[int, Wanted]]] = {}  # by rank: a loop's batches
        self._loop: Generator[Step, None, None] | None = None
        self._places: list[tuple[int, int]] = []  # each rank's loop and batch, in that
        self._step: Step | None = None  # outside a loop
        self._scans: dict[int, Iterator[tuple[Array, Array]]] = {}

    @property
    def unneeded(self) -> bool:
        return self.part.rank in self.left and (
            len(self.left) == self.part.ranks or bool(self.link.lost)
        )

    def answer(
        self, asker: int, averagings: int, rows: tuple[int, str] | None, name: str, *arguments: Any
    ) -> Any:
        """`rows` are the asker's changes and revision. This rank may still be making the last."""
        changes = rows[0] if rows else 0
        self.link.wait(
            lambda: (
                (self.averagings >= averagings and self.changes >= changes) or bool(self.link.lost)
            )
        )
        if rows and rows != (self.changes, self.revision):
            raise StateError(
                "the ranks' rows are not of the same step, since a change failed on some of them; "
                "load a state dict on every rank"
            )
        return getattr(self, name)(asker, *arguments)

    def note_change(self, outcome: str, *, afresh: bool) -> None:
        """`afresh`, the rows do not depend on what they were."""
        self._leave_step()
        history = f"{self._first_revision if afresh else self.revision} {self.changes} {outcome}"
        with self.link.changing():
            self.revision = hashlib.sha256(history.encode()).hexdigest()[:16]
            self.changes += 1

    def note_averaging(self, means: dict[str, RowGradients]) -> None:
        with self.link.changing():
            self.averagings += 1
            self.means |= {name: (self.averagings, mean) for name, mean in means.items()}
            self._rounds.clear()

    def end_loop(self) -> None:
        if not self.cache.engine.forked:
            with self.cache.engine.lock():
                if self._loop:
                    self._loop.close()
                self._loop, self._places = None, []

    def own_share(self, keys: Array, values: Array) -> tuple[Array, Array]:
        own = self.part.owns(self.cache.engine.store.regions, keys)
        return keys[own], values[own]

    def peek(self, asker: int, wanted: Wanted) -> Array:
        return self.cache.engine.peek(wanted.keys)

    def meet(
        self, asker: int, ticket: Ticket, wanted: Wanted, position: Position | None, samples: int
    ) -> Array:
        link, own = self.link, _Round()
        with link.changed:
            if position:
                self._note_coming(asker, position)
            earlier = [
                other
                for other in self._rounds
                if other.training == ticket.training and other.number < ticket.number
            ]
            if ticket in self._rounds or len(earlier) < _OPEN_ROUNDS:
                own = self._rounds.setdefault(ticket, own)
            own.lookups[asker] = wanted, position, samples
            if is_last := len(own.lookups) == link.size:
                for each in (*earlier, ticket):
                    del self._rounds[each]
            elif not earlier:  # or some rank has already been waited for in vain
                self._wait_for_others(asker, own)
            if not is_last and len(own.lookups) == link.size:
                link.changed.wait_for(lambda: own.over)
        if is_last:
            try:
                own.rows = self._look_up([own.lookups[rank] for rank in range(link.size)])
            finally:
                with link.changing():
                    own.over = True
        return own.rows[asker] if own.rows else self.peek(asker, wanted)

    def gradient(self, asker: int, name: str, averaging: int) -> tuple[Array, Array]:
        return self.mean(name, averaging).summed()

    def norm(self, asker: int, name: str, averaging: int, order: float) -> float:
        values = torch.from_numpy(self.mean(name, averaging).summed()[1])
        return float(torch.linalg.vector_norm(values, order)) if len(values) else 0.0

    def mean(self, name: str, averaging: int) -> RowGradients:
        latest, mean = self.means[name]
        if latest != averaging:
            raise StateError(
                "this gradient is from an earlier backward pass; clone() it to keep it"
            )
        return mean

    def scan(self, asker: int, first: bool) -> tuple[Array, Array] | None:
        if first:
            self._scans[asker] = self.cache.export_all()
        piece = next(self._scans[asker], None)
        return self.own_share(*piece) if piece else None

    def flush(self, asker: int) -> None:
        self.cache.flush()

    def checkpoint(self, asker: int, folder: Path) -> None:
        """Any number of ranks may ask for the same one."""
        engine, own = self.cache.engine, folder / self.part.name
        with engine.lock():
            found, stores = read_description(own), stores_in(folder)
            if found and found.revision == self.revision:
                return
            if found or any(part.ranks != self.part.ranks for part in stores):
                raise InputError(f"{folder} exists; a checkpoint needs a new folder")
            engine.flush()
            engine.store.revision = self.revision
            engine.checkpoint(own)

    def leave(self, asker: int) -> None:
        with self.link.changing():
            self.left.add(asker)
        self.close_if_unneeded()

    def close_if_unneeded(self) -> None:
        if self.unneeded:
            self.cache.close()

    def _wait_for_others(self, asker: int, own: _Round) -> None:
        """Ranks that use different tables would wait for each other, so all of them go on."""
        link = self.link
        for rank, other in link.meeting.items():
            if rank not in own.lookups and len(other.lookups) < link.size:
                own.missed = other.missed = True
                link.changed.notify_all()
        link.meeting[asker] = own
        try:
            link.changed.wait_for(lambda: own.over or self._is_missed(own), _MEETING_SECONDS)
        finally:
            del link.meeting[asker]

    def _is_missed(self, own: _Round) -> bool:
        """By a rank that has gone on without this lookup."""
        absent = set(range(self.link.size)) - own.lookups.keys()
        gone = absent & (self.left | self.link.lost)
        return own.missed or bool(gone) or any(map(self.link.is_exchanging, absent))

    def _note_coming(self, rank: int, position: Position) -> None:
        loop, known = self._coming.get(rank, (None, {}))
        kept = {at: each for at, each in known.items() if at >= position.batch - _OPEN_ROUNDS}
        self._coming[rank] = position.loop, (kept if loop == position.loop else {}) | position.news

    def _look_up(self, lookups: list[tuple[Wanted, Position | None, int]]) -> list[Array]:
        cache, engine = self.cache, self.cache.engine
        wanted = [each for each, _, _ in lookups]
        positions = [position for _, position, _ in lookups if position]
        own, _, samples = lookups[self.part.rank]
        keys = np.concatenate([each.keys for each in wanted])
        with engine.lock():
            self._leave_step()
            in_loop = len(positions) == len(lookups) and self._follow(positions)
            if not in_loop:
                self.end_loop()
                self._step = Step(engine, self._request(wanted), in_loop=True).__enter__()
            if not (in_loop and all(position.expected for position in positions)):
                cache.record(own.ids or {})
            cache.saw_samples(samples)
            lookup = Lookup(engine, keys, checked_bags(len(keys), None, None, [cache.dim], ["sum"]))
            lookup.release()
        return np.split(lookup.values, np.cumsum([len(each.keys) for each in wanted[:-1]]))

    def _follow(self, positions: list[Position]) -> bool:
        """Enter the step of the batches that the ranks are at, and prefetch the later ones."""
        places, before = [(each.loop, each.batch) for each in positions], self._places
        if places == before:
            return True
        if not (own := self._batch_of(self.part.rank, *places[self.part.rank])):
            return False
        follows = places == [(loop, batch + 1) for loop, batch in before]
        if not (follows and self._loop and next(self._loop, None)):
            self.end_loop()
            reach = positions[self.part.rank].reach
            self._loop = steps(self.cache.engine, self._requests(places), *reach)
            next(self._loop)
        self._places = places
        self.cache.record(own.ids or {})
        return True

    def _requests(self, places: list[tuple[int, int]]) -> Iterator[PinRequest]:
        for ahead in count():
            batches = (self._batch_of(r, loop, at + ahead) for r, (loop, at) in enumerate(places))
            if not (wanted := list(filter(None, batches))):
                return
            yield self._request(wanted)

    def _batch_of(self, rank: int, loop: int, number: int) -> Wanted | None:
        latest, batches = self._coming[rank]
        return batches.get(number) if latest == loop else None

    def _request(self, wanted: Sequence[Wanted]) -> PinRequest:
        """In the order of the global batch: feature by feature, and within each rank by rank."""
        keys, counts, features = (np.concatenate([each[at] for each in wanted]) for at in range(3))
        order = np.argsort(features, kind="stable")
        request = self.cache.engine.request(keys[order])
        request.resolve = partial(_counted, request.resolve, counts[order])
        return request

    def _leave_step(self) -> None:
        step, self._step = self._step, None
        if step:
            step.__exit__()


def _counted(resolve: Any, counts: Array) -> StepLookups:
    """Each key was sent once, and stands for that many lookups."""
    lookups: StepLookups = resolve()
    totals = np.bincount(lookups.inverse, counts, len(lookups.rows))
    return lookups._replace(counts=totals.astype(np.uint32))
