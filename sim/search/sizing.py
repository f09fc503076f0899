"""Finds the smallest L1: first on a sample, which is quick, and then on the trace itself."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

from sim.config.setup import Setup
from sim.search.evaluator import Evaluator, Search
from sim.search.size_grid import SizeGrid
from sim.search.targets import Targets, over_budget, wear_unknown
from sim.support.progress import Progress
from sim.support.units import Size
from sim.trials.simulator import Simulator, Trial
from ssdcache.errors import InputError

_GUIDED_TRIES = 4
_SIZES_IN_A_QUARTER = 11


class Candidate(NamedTuple):
    """What the sample points to."""

    trial: Trial
    lowest: int = 0  # the index of the size below which a smaller L1 would cost more


class SizeSearch:
    def __init__(
        self, simulator: Simulator, targets: Targets, least: Size | None, progress: Progress
    ) -> None:
        self.simulator, self.layouts = simulator, simulator.layouts
        self.targets = targets
        self.exact = self.on_sample = Evaluator(simulator, progress)
        if self.layouts.parts.sample is not self.layouts.parts:
            self.on_sample = Evaluator(simulator, progress, on_sample=True)
        self._least = least
        self._grids: dict[Hashable, SizeGrid] = {}

    def grid(self, setup: Setup) -> SizeGrid:
        tables = setup.stack, setup.sharding, setup.hardware.ranks, setup.tiers
        if (key := (tables, setup.scheme, setup.hardware.hbm_budget)) not in self._grids:
            self._grids[key] = SizeGrid(self.layouts, setup, self._least)
        return self._grids[key]

    def candidate(self, setup: Setup) -> Search[Candidate]:
        """To be run `on_sample`. Where wear has a price, an L1 above the least may be cheaper."""
        grid, targets = self.grid(setup), self.targets
        trial = yield from self._smallest(setup)
        best = Candidate(trial)
        for at in range(grid.index_of(trial.setup.l1), len(grid), _SIZES_IN_A_QUARTER)[1:]:
            now, least = targets.minimized_cost(trial), targets.minimized_cost(best.trial)
            if not (now and least and now.replacements and targets.met(trial)):
                break
            if now.total - now.replacements > least.total:
                break
            [trial] = yield [setup.changed(l1=grid.size(at))]
            if not wear_unknown(trial) and targets.order(trial) < targets.order(best.trial):
                best = Candidate(trial, at)
        return best

    def confirmed(self, candidates: Iterable[Candidate], tight: bool) -> list[Trial]:
        """On the trace itself. Unless `tight`, one meets the targets but may be 5% too large."""
        if self.on_sample is self.exact:
            return [candidate.trial for candidate in candidates]
        return self.exact.run(self._smallest(c.trial.setup, c, tight) for c in candidates)

    def least_that_meets(self, setup: Setup) -> Trial | None:
        """With the smallest L1 that meets the targets, if one does."""
        with suppress(InputError):  # a size that this machine has no memory for
            [candidate] = self.on_sample.run([self.candidate(setup)])
            if self.targets.met(candidate.trial):
                [trial] = self.confirmed([candidate], tight=True)
                return trial if self.targets.met(trial) else None
        return None

    def _smallest(
        self, setup: Setup, candidate: Candidate | None = None, tight: bool = True
    ) -> Search[Trial]:
        """The smallest size not known to miss a target, whose next smaller one is; or the largest.

        Each try is where LRU's miss curve, corrected by the last try, puts the answer. If a few
        have not found it, they stride ever further until they pass it, and then halve.
        """
        grid, targets = self.grid(setup), self.targets
        past_l2 = "hit_rate" not in targets.least

        def index_with(misses: float) -> int:
            return bisect_left(
                range(len(grid)), -misses, key=lambda at: -grid.lru_misses(setup, at, past_l2)
            )

        tried: dict[int, Trial] = {}
        too_small, enough, excess_at_target = -1, len(grid), 1.0
        if candidate is None:
            guess = index_with(grid.uses * (1 - targets.least.get("hit_rate", 0.5)))
        else:
            too_small, guess = candidate.lowest - 1, grid.index_of(candidate.trial.setup.l1)
            met = guess > candidate.lowest and targets.met(candidate.trial) and past_l2
            # For wear the estimate is exact, and the least size that is met lies just below 1.
            if met and not 0.97 < (excess := targets.miss_excess(candidate.trial)) <= 1:
                excess_at_target = excess
            guess += guess > candidate.lowest and not tight
        while enough - too_small > 1:
            if (stride := 2 ** (len(tried) - _GUIDED_TRIES)) >= 1:
                middle, went_down = (too_small + enough) // 2, enough == next(reversed(tried))
                guess = (
                    max(enough - stride, middle) if went_down else min(too_small + stride, middle)
                )
            at = min(max(guess, too_small + 1), enough - 1)
            [trial] = yield [setup.changed(l1=grid.size(at))]
            tried[at] = trial
            too_small, enough = (at, enough) if targets.short(trial) else (too_small, at)
            excess = max(targets.miss_excess(trial) / max(excess_at_target, 1e-9), 1e-9)
            guess = index_with(grid.lru_misses(setup, at, past_l2) / excess)
            if not tight and targets.met(trial) and guess >= enough - 2:
                break
            guess += not tight
        if enough == len(grid):
            return (yield from self._within_budget(tried[too_small]))
        found, below = tried[enough], tried.get(too_small)
        # Where the first size that is enough fails for being too large, the one below came closer.
        return found if targets.met(found) or not below else min(found, below, key=targets.order)

    def _within_budget(self, largest: Trial) -> Search[Trial]:
        """The grid cannot foresee the pad, so its largest sizes may be over the HBM budget."""
        grid, trial, back = self.grid(largest.setup), largest, 1
        while "hbm" in over_budget(trial) and back < len(grid):
            [trial] = yield [largest.setup.changed(l1=grid.size(len(grid) - 1 - back))]
            back *= 2
        return largest if "hbm" in over_budget(trial) else trial
