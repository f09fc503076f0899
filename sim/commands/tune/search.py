"""Finds the smallest L1: first on a sample, which is quick, and then on the trace itself."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from sim.commands.tune.evaluator import Evaluator, Inquiry
from sim.commands.tune.size_grid import SizeGrid
from sim.commands.tune.targets import Targets, Trial, wear_unknown
from sim.config.curves import Curves
from sim.config.setup import Setup
from sim.config.sharding import SubTraces
from sim.config.sweep import Sweep
from sim.counting.executors import local_threads
from sim.counting.running import Executor
from sim.options import Tune
from sim.traces.sampling import thinned

MOST_SIMULATIONS = 12
_RUNGS_IN_A_QUARTER = 11


class Candidate(NamedTuple):
    """What the sample points to."""

    trial: Trial
    lowest: int = 0  # the rung below which a smaller L1 would cost more


class Search:
    def __init__(self, sweep: Sweep, targets: Targets, executor: Executor, options: Tune) -> None:
        self.sweep = sweep
        self.targets = targets
        self.judge = self.scout = Evaluator(sweep.trace, targets, executor, options.progress)
        self.guide = sweep.curves
        if (sample := thinned(sweep.trace)) is not sweep.trace:
            traces = SubTraces(sample)
            self.scout = Evaluator(sweep.trace, targets, local_threads(traces, options))
            self.guide = Curves(traces, sweep.run)
        self._least = options.min_cache
        self._rungs: dict[Hashable, SizeGrid] = {}

    def rungs(self, setup: Setup) -> SizeGrid:
        key = setup.stack, setup.policy, setup.prefetch, setup.tiers, setup.job.hbm_budget
        if key not in self._rungs:
            self._rungs[key] = SizeGrid(self.sweep, self.guide, setup, self._least)
        return self._rungs[key]

    def lead(self, setup: Setup) -> Inquiry[Candidate]:
        """For the scout. Where wear has a price, an L1 above the least may be the cheaper."""
        rungs, targets = self.rungs(setup), self.targets
        trial = yield from self._smallest(setup)
        best, rung = Candidate(trial), rungs.rung_of(trial.setup)
        while (
            targets.minimize == "cost"
            and trial.met
            and (rung := rung + _RUNGS_IN_A_QUARTER) < len(rungs)
        ):
            now, least = targets.cost(trial) or {}, targets.cost(best.trial) or {}
            if not now["replacements"] or now["total"] - now["replacements"] > least["total"]:
                break
            [trial] = yield [rungs.at(setup, rung)]
            if not wear_unknown(trial.setup, trial.run) and targets.order(trial) < targets.order(
                best.trial
            ):
                best = Candidate(trial, rung)
        return best

    def confirmed(
        self, tight: Iterable[Candidate] = (), loose: Iterable[Candidate] = ()
    ) -> list[Trial]:
        """On the trace itself. A loose answer meets the targets, but may be 5% too large."""
        leads = [*((lead, True) for lead in tight), *((lead, False) for lead in loose)]
        if self.scout is self.judge:
            return [lead.trial for lead, _ in leads]
        return self.judge.pursue(self._smallest(lead.trial.setup, lead, t) for lead, t in leads)

    def _smallest(
        self, setup: Setup, lead: Candidate | None = None, tight: bool = True
    ) -> Inquiry[Trial]:
        """The smallest size not known to miss a target, whose next smaller one is; or the largest.

        Each try is where LRU's miss curve, corrected by the last try, puts the answer. It is held
        near enough to the middle that halving could still finish within `MOST_SIMULATIONS`.
        """
        rungs, targets = self.rungs(setup), self.targets
        past_l2 = "hit_rate" not in targets.least

        def rung_with(misses: float) -> int:
            return bisect_left(
                range(len(rungs)), -misses, key=lambda at: -rungs.lru_misses(setup, at, past_l2)
            )

        tried: dict[int, Trial] = {}
        too_small, enough, strain_at_target = -1, len(rungs), 1.0
        if lead is None:
            uses = sum(self.guide.of(cache).uses for cache in setup.caches)
            guess = rung_with(uses * (1 - targets.least.get("hit_rate", 0.5)))
        else:
            too_small, guess = lead.lowest - 1, rungs.rung_of(lead.trial.setup)
            if guess > lead.lowest and lead.trial.met and past_l2:
                strain_at_target = targets.strain(lead.trial)
            guess += guess > lead.lowest and not tight
        while enough - too_small > 1:
            reach = max(
                2 ** max(MOST_SIMULATIONS - 1 - len(tried), 0), (enough - too_small + 1) // 2
            )
            at = min(max(guess, too_small + 1, enough - reach), enough - 1, too_small + reach)
            # A lead is often right, and then both of these are needed.
            batch = [at, at - 1] if lead and tight and at - 1 > too_small else [at]
            trials = yield [rungs.at(setup, rung) for rung in batch]
            for at, trial in zip(batch, trials, strict=True):
                tried[at] = trial
                if targets.short(trial.run):
                    too_small = at
                    break
                enough = at
            strain = max(targets.strain(trial) / max(strain_at_target, 1e-9), 1e-9)
            guess = rung_with(rungs.lru_misses(setup, at, past_l2) / strain)
            if not tight and trial.met and guess >= enough - 2:
                break
            guess += not tight
        found, below = tried[min(enough, len(rungs) - 1)], tried.get(too_small)
        # Where the first size that is enough fails for being too large, the one below came closer.
        return found if found.met or not below else min(found, below, key=targets.order)
