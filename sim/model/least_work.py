"""The rows that a cache must move under any scheme, and how early it can move them."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from sim.config.cache import Cache, Part, Span
from sim.counting.fewest import fewest_misses
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.support.scratch import pieces, scratch_zeros
from ssdcache.arrays import Array

ALL_ROWS = 2**40


class Work(NamedTuple):
    """Running sums over the scored steps."""

    due: Array  # before each of them can start
    possible: Array  # by the end of the step before it, since what comes early needs memory
    warming: float = 0  # before them, if the warm-up is one step on an empty cache


class Needs(NamedTuple):
    """Of one cache, in rows."""

    entering: Work  # across the link
    leaving: Work
    asked: Work  # of the store
    read: Work  # from the drive
    first_read: Work  # another bound on those, which memtables do not loosen
    written: Work
    planning_ms: Work


class LeastWork:
    def __init__(self, parts: TraceParts, layout: Layout) -> None:
        self._parts, self._layout, self._stack = parts, layout, layout.stack
        self._first, self._scored = layout.stack.scheme.warm_start, layout.scored_from
        self._steps = layout.steps - layout.scored_from
        self._nothing = Work(*np.broadcast_to(0.0, (2, self._steps)))
        self._fetched = cache(self._fetching)

    def of(self, own: Cache, memtable_rows: int, l1_rows: int, with_pad: int) -> Needs:
        def spans(counts: Callable[[Part], bool]) -> tuple[Span, ...]:
            return tuple(part.span for part in own.parts if part.tier.on_drive and counts(part))

        stack, held = self._stack, with_pad + own.l2_rows
        writes_clean = bool(own.l2_rows) and stack.l2_write_back() == "all"
        stored, written = spans(lambda _: True), spans(lambda part: part.trained or writes_clean)
        pinned = self._fetched(own.spans, with_pad)
        entering = pinned if stack.pad_in_hbm else self._fetched(own.spans, l1_rows, bypass=True)
        spared = held + (memtable_rows if written else 0)
        first_read = self._nothing
        if self._layout.spares_unwritten:
            read = self._fetched(written, spared, "later")
        else:
            read = self._fetched(stored, spared)
            if spared > held and not writes_clean:  # a row then reaches a memtable only by its use
                first_read = self._fetched(stored, held, "first")
        return Needs(
            entering=entering,
            leaving=self._evicting(entering),
            asked=self._fetched(stored, held),
            read=read,
            first_read=first_read,
            written=self._evicting(self._fetched(written, held)),
            planning_ms=self._planning(own, pinned),
        )

    def _fetching(
        self,
        spans: tuple[Span, ...],
        capacity: int,
        uses: Literal["all", "first", "later"] = "all",
        bypass: bool = False,
    ) -> Work:
        """`uses` are those of a row for which a miss counts."""
        if not spans:
            return self._nothing
        trace, scored = self._parts.of(spans, self._layout.steps), self._scored
        # Counting from the last step of the warm-up leaves open what else the cache has by then.
        start = max(scored - 1, self._first)
        misses = fewest_misses(trace, capacity, start, bypass)
        if uses != "all":
            first_uses = fewest_misses(trace, ALL_ROWS, self._first)[start - self._first :]
            misses = first_uses if uses == "first" else np.subtract(misses, first_uses, out=misses)
        sums, possible = scratch_zeros(self._steps + 1, float), scratch_zeros(self._steps, float)
        np.add(sums[1:], misses[scored - start :], out=sums[1:]).cumsum(out=sums[1:])
        for part in pieces(0, self._steps):
            before = np.arange(part.start, part.stop) + scored - 1
            in_use = 0 if bypass else trace.starts[before + 1] - trace.starts[before.clip(start)]
            possible[part] = sums[part] + np.maximum(capacity - in_use, 0)
        return Work(sums[1:], possible, 0 if bypass else misses[0])

    def _evicting(self, fetched: Work) -> Work:
        """Each row that comes in puts one out, but a step does not wait for its own victims."""
        if fetched is self._nothing:
            return fetched
        due, possible = scratch_zeros(2 * self._steps, float).reshape(2, -1)
        np.subtract(fetched.due[:-1], fetched.possible[0], out=due[1:])
        np.subtract(fetched.possible, fetched.possible[0], out=possible)
        return Work(due.clip(0, out=due), possible.clip(0, out=possible))

    def _planning(self, own: Cache, pinned: Work) -> Work:
        """A step can be planned early only if its rows fit."""
        device, scored = self._layout.hardware.device, self._scored
        if not (device.host_step_us or device.host_row_us):
            return self._nothing
        starts = self._parts.of(own.spans, self._layout.steps).starts

        def of_steps(count: Array) -> Array:
            rows = starts[scored + count] - starts[scored]
            return np.asarray((device.host_step_us * count + device.host_row_us * rows) / 1e3)

        due, possible = scratch_zeros(2 * self._steps, float).reshape(2, -1)
        for part in pieces(0, self._steps):
            due[part] = of_steps(np.arange(part.start, part.stop) + 1)
            possible[part] = of_steps(np.searchsorted(pinned.due, pinned.possible[part], "right"))
        return Work(due, possible)
