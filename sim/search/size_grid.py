"""The sizes of L1 that a search may try."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from typing import Literal

from sim.config.cache import WAYS, Cache
from sim.config.estimable import smallest_sampled
from sim.config.setup import Setup
from sim.layout.arrangement import useful_rows
from sim.layout.layout import Layout
from sim.layout.layouts import Layouts
from sim.support.units import Size, in_bytes, in_rows

# Why there is no smaller size: it must hold the steps in flight, suit the sample, or was asked for.
Floor = Literal["steps", "sample", "asked"]


class SizeGrid:
    """For one stack, scheme, placement and budget. Each size is 2% or a set below the next.

    Sizes are in rows as wide as the narrowest cache's. The lowest holds the steps in flight, even
    if that is over the budget.
    """

    def __init__(self, layouts: Layouts, setup: Setup, least: Size | None) -> None:
        self._layouts = layouts
        self._misses: dict[Hashable, int] = {}
        layout, spec, set_rows = layouts.of(setup), setup.scheme.spec, setup.scheme.spec.set_rows
        self.row_bytes = narrowest = min((cache.row_bytes for cache in layout.caches), default=1)
        self._in_bytes = layout.widths_differ
        self._curves = [
            layouts.parts.curve(cache, layout.scored_from, on_sample=True)
            for cache in layout.caches
        ]
        self.uses = sum(curve.uses for curve in self._curves)
        self.all_rows = layout.most_on_a_rank(lambda c: c.used_rows * c.row_bytes) // narrowest
        largest = layout.most_on_a_rank(lambda c: useful_rows(layout.stack, c) * c.row_bytes)
        largest //= narrowest

        def first(most: int, holds: Callable[[Layout], bool]) -> int:
            sizes = range(set_rows, most + 1, set_rows)
            too_small = bisect_left(sizes, True, key=lambda n: holds(self.layout_at(setup, n)))
            return set_rows * (1 + too_small)

        self.floor: Floor = "asked" if least else "steps"
        if least:
            floor = spec.capacity(least.rows(narrowest, layouts.trace.distinct_rows) + set_rows - 1)
        else:
            floor = first(2 * largest, lambda each: self.holds_steps_in_flight(each, each.caches))
        if layout.caches and (sampled := smallest_sampled(layouts.trace.rate)):
            enough = first(
                sampled * layout.widest.row_bytes,
                lambda each: sum(cache.cache_rows for cache in each.caches) >= sampled,
            )
            if enough > floor:
                floor, self.floor = enough, "sample"
        if (budget := setup.hardware.hbm_budget) is not None:
            too_large = first(largest, lambda each: each.least_memory("hbm") > budget)
            largest = min(largest, too_large - set_rows)
        rows, self.rows = spec.capacity(largest), [floor]
        while rows > floor:
            self.rows.insert(1, rows)
            rows = min(rows * 98 // 100, rows - set_rows) // set_rows * set_rows

    def __len__(self) -> int:
        return len(self.rows)

    def size(self, index: int) -> Size:
        return self.size_of(self.rows[index])

    def rows_of(self, l1: Size) -> int:
        return l1.rows(self.row_bytes, 0)

    def index_of(self, l1: Size) -> int:
        return min(bisect_left(self.rows, self.rows_of(l1)), len(self) - 1)

    def layout_at(self, setup: Setup, rows: int) -> Layout:
        return self._layouts.of(setup.changed(l1=self.size_of(rows)))

    def lru_misses(self, setup: Setup, index: int, past_l2: bool) -> int:
        if (key := (index, past_l2 and setup.l2)) not in self._misses:
            self._misses[key] = self.lru_misses_of(self.layout_at(setup, self.rows[index]), past_l2)
        return self._misses[key]

    def lru_misses_of(self, layout: Layout, past_l2: bool = False) -> int:
        return sum(
            curve.misses(cache.cache_rows + (cache.l2_rows if past_l2 else 0))
            for cache, curve in zip(layout.caches, self._curves, strict=True)
        )

    def size_of(self, rows: int) -> Size:
        return in_bytes(rows * self.row_bytes) if self._in_bytes else in_rows(rows)

    def holds_steps_in_flight(self, layout: Layout, caches: Iterable[Cache]) -> bool:
        """Or they are as large as their tables let them be."""
        stack, in_flight = layout.stack, self._layouts.parts.rows_in_flight
        return all(
            cache.cache_rows
            >= min(in_flight(cache, stack.scheme.depth), useful_rows(stack, cache) // WAYS * WAYS)
            for cache in caches
        )
