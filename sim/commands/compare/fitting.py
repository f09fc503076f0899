"""Gives each scheme the largest L1 with which it takes no more memory than the baseline."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from typing import NamedTuple

from sim.config.cache import Span
from sim.config.setup import Scheme, Setup
from sim.config.stacks.stack import Components, Peaks, scheme_bytes
from sim.layout.layout import Layout
from sim.support.progress import Progress
from sim.support.units import Size
from sim.trials.simulator import Failure, Simulator, Trial

_FACTOR_STEP = Decimal("1e-6")
# Overflow grows as L1 shrinks, so a second try aims a little below the limit.
_MARGIN = 0.003
_MOST_TRIES = 7
_Memory = dict[str, Components]


class _Try(NamedTuple):
    size: int
    excess: int
    slope: float  # the bytes that a smaller size saves


class Fitter:
    """Sizes are counts of a `_unit`, in the form in which the baseline's was given."""

    def __init__(self, simulator: Simulator, baseline: Trial) -> None:
        self.baseline = baseline
        self._simulator, self._layouts = simulator, simulator.layouts
        self._limits = _taken(baseline)
        self._unit = _FACTOR_STEP if baseline.setup.l1.unit == "factor" else Decimal(1)
        room = 2 * self._limits[0] / max(baseline.layout.l1_bytes, 1)
        self._sizes = range(1, int(room * float(baseline.setup.l1.amount / self._unit)) + 2)
        self._largest_step = cache(self._peaks)

    def run(
        self, schemes: Sequence[Scheme], progress: Progress
    ) -> tuple[list[Trial | Failure], dict[Scheme, int]]:
        """Their outcomes in order, and the memory that was taken by each one that does not fit."""
        sizes = {scheme: self.largest(scheme) for scheme in schemes}
        too_large = {s: self._expected(self._layout(s, 1))[1] for s in schemes if not sizes[s]}
        outcomes: dict[Scheme, Trial | Failure] = {}
        before: dict[Scheme, _Try] = {}
        for _ in range(_MOST_TRIES):
            if not (sizes := {scheme: size for scheme, size in sizes.items() if size}):
                break
            trials = self._simulator.run([self._setup(*each) for each in sizes.items()], progress)
            for (scheme, size), trial in zip(list(sizes.items()), trials, strict=True):
                if isinstance(trial, Failure) or (excess := self._excess(_taken(trial))) <= 0:
                    outcomes[scheme], sizes[scheme] = trial, 0
                    continue
                too_large[scheme] = trial.summary.totals.scheme_bytes
                slope = trial.layout.l1_bytes / size
                if last := before.get(scheme):  # whole sets make it jump, so it may seem flat
                    slope = max((last.excess - excess) / (last.size - size), last.slope / 4)
                before[scheme] = _Try(size, excess, slope)
                cut = (excess + _MARGIN * self._limits[0]) / slope
                sizes[scheme] = max(size - int(cut) - 1, size // 4)
        ran = [outcomes[scheme] for scheme in schemes if scheme in outcomes]
        return ran, {s: too_large[s] for s in schemes if s not in outcomes}

    def longest(self, scheme_of: Callable[[int], Scheme]) -> Scheme:
        """Of schemes that hold the rows of so many steps, the last whose L1 has room for them."""

        def overflows(steps: int) -> bool:
            layout = self._layout(scheme := scheme_of(steps), max(self.largest(scheme), 1))
            rows = partial(self._layouts.parts.rows_in_flight, depth=scheme.depth)
            return layout.most_on_a_rank(lambda own: rows(own) * own.row_bytes) > layout.l1_bytes

        most, steps = self.baseline.layout.steps, 2
        while steps <= most and not overflows(steps):  # each try is a pass over the trace
            steps *= 2
        longer = range(steps // 2 + 1, min(steps, most + 1))
        return scheme_of(steps // 2 + bisect_left(longer, True, key=overflows))

    def largest(self, scheme: Scheme) -> int:
        """As far as is known before a run; 0 if none fits."""

        def too_large(size: int) -> bool:
            return self._excess(self._expected(self._layout(scheme, size))) > 0

        return bisect_left(self._sizes, True, key=too_large)

    def _expected(self, layout: Layout) -> tuple[int, int]:
        """With no overflow but what the steps in flight force."""
        memories = []
        for own in layout.caches:
            in_flight = self._layouts.parts.rows_in_flight(own, layout.stack.scheme.depth)
            peaks = Peaks(max(in_flight - own.cache_rows, 0), *self._largest_step(own.spans))
            memories.append((own.rank, layout.stack.all_memory(own, peaks)))
        return _fullest(memories)

    def _peaks(self, spans: tuple[Span, ...]) -> tuple[int, int]:
        trace = self._layouts.parts.of(spans, self.baseline.layout.steps)
        return int(trace.step_lookups().max()), trace.most_pinned(0)

    def _excess(self, taken: tuple[int, int]) -> int:
        return max(own - limit for own, limit in zip(taken, self._limits, strict=True))

    def _setup(self, scheme: Scheme, size: int) -> Setup:
        setup = self.baseline.setup
        return replace(setup, scheme=scheme, l1=Size(size * self._unit, setup.l1.unit))

    def _layout(self, scheme: Scheme, size: int) -> Layout:
        return self._layouts.of(self._setup(scheme, size))


def _taken(trial: Trial) -> tuple[int, int]:
    return _fullest(enumerate(rank.memory for rank in trial.summary.ranks))


def _fullest(by_rank: Iterable[tuple[int, _Memory]]) -> tuple[int, int]:
    """In HBM, and in all. A smaller pad in host memory must not buy a larger L1."""
    in_hbm: Counter[int] = Counter()
    in_all: Counter[int] = Counter()
    for rank, memory in by_rank:
        in_hbm[rank] += scheme_bytes(memory["hbm"])
        in_all[rank] += scheme_bytes(*memory.values())
    return max(in_hbm.values(), default=0), max(in_all.values(), default=0)
