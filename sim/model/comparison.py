"""Compares the runs of a sweep like with like: those that differ in one setting alone."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

from sim.config.setup import Setup
from sim.config.stacks import find_stack
from sim.model.ranking import KEEPS_UP, is_optimum, misses_a_step, outlay, speed_kept, step_ms
from sim.results.runs import Comparison, Knee, Run
from sim.results.summary import Figures
from sim.support.ratios import ratio

# That a larger L1, a longer step or another job does better is no news.
_CONTESTED = (
    *("stack", "policy", "prefetch", "l2", "device", "drives", "admit_after", "sharding"),
    *("shards", "queue_depth", "io_uring", "l2_write_back", "init"),
)
_CONFIG_KEYS = {"l2": "l2_rows"}


class Rivals:
    def __init__(
        self, setups: Sequence[Setup], runs: Sequence[Run], given: Collection[str]
    ) -> None:
        """`given` names the options that were not left to their defaults."""
        self._runs = runs
        self._prefetches = [setup.scheme.prefetch for setup in setups]
        # Sizes count as they were given, not as they were rounded. Defaults count as alike.
        alike = {
            "tiers": True,
            "prefetch": "prefetch" not in given,
            "l1": not {"cache", "load_factor"} & {*given},
        }
        self._settings = {
            number: {k: None if alike.get(k) else v for k, v in setup.settings().items()}
            for number, setup in enumerate(setups)
            if not runs[number].error
        }
        # Of what only some stacks have, each stack takes part with its best.
        ignored = (name for setup in setups for name in find_stack(setup.stack).ignores)
        self._of_a_stack = {"l2", "device", "drives", *ignored}

    def with_distances(self) -> list[Run]:
        """The runs, each with its excess of misses over `belady`."""
        runs = list(self._runs)
        for numbers in self._groups("policy"):
            optima = {
                self._prefetches[n]: runs[n].totals.unique_misses
                for n in numbers
                if is_optimum(runs[n])
            }
            for n in numbers:
                optimum = optima.get(self._prefetches[n])
                if (times := ratio(runs[n].totals.unique_misses, optimum)) is not None:
                    totals = Figures({**runs[n].totals, "misses_over_belady": times - 1})
                    runs[n] = replace(runs[n], totals=totals)
        return runs

    def comparisons(self) -> list[Comparison]:
        return [
            self._contest(setting, numbers)
            for setting in _CONTESTED
            for numbers in self._differing_in(setting)
        ]

    def knees(self) -> list[Knee]:
        """The shallowest lookahead that comes within 0.01 of the best efficiency."""
        found, runs = [], self._runs
        for numbers in self._differing_in("prefetch"):
            by_depth = {
                self._prefetches[n].depth: n
                for n in numbers
                if self._prefetches[n].only_looks_ahead and runs[n].config.step_time_ms
            }
            if len(by_depth) > 1:
                speeds = {depth: speed_kept(runs[n]) for depth, n in by_depth.items()}
                enough = max(speeds.values()) - (1 - KEEPS_UP)
                depth = min(depth for depth, speed in speeds.items() if speed >= enough)
                found.append(Knee(run=by_depth[depth], depth=depth, depths=sorted(by_depth)))
        return found

    def _groups(self, setting: str) -> list[list[int]]:
        free = {setting, *(self._of_a_stack if setting == "stack" else ())}
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, settings in self._settings.items():
            groups[tuple(v for name, v in settings.items() if name not in free)].append(number)
        return list(groups.values())

    def _differing_in(self, setting: str) -> Iterator[list[int]]:
        def differ(numbers: Collection[int]) -> bool:
            return len({self._settings[number][setting] for number in numbers}) > 1

        return filter(differ, self._groups(setting) if differ(self._settings) else [])

    def _contest(self, setting: str, numbers: list[int]) -> Comparison:
        runs, key, by_misses = self._runs, _CONFIG_KEYS.get(setting, setting), setting == "policy"
        measure, tolerance = (misses_a_step, 1) if by_misses else (step_ms, KEEPS_UP)
        # A policy that knows the future is a bound, and wins only where it has a single rival.
        real = [n for n in numbers if not (by_misses and is_optimum(runs[n]))]
        values = {n: measure(runs[n]) for n in (real if len(real) > 1 else numbers)}
        good = [n for n, value in values.items() if value <= min(values.values()) / tolerance]
        # Of those that are as fast at best, some may be slower at the cautious end.
        enough = 0 if by_misses else KEEPS_UP * max(speed_kept(runs[n]) for n in good)
        sure = [n for n in good if speed_kept(runs[n]) >= enough]
        best = min(
            sure, key=lambda n: (self._prefetches[n].depth, *outlay(runs[n], runs[n].config.drives))
        )
        unbeaten = {self._settings[n][setting] for n in good}
        beaten = [n for n in values if self._settings[n][setting] not in unbeaten]
        first = [n for n in beaten if runs[n].config[key] == runs[beaten[0]].config[key]]
        against = min(first, key=values.__getitem__, default=None)
        return Comparison(
            setting=key,
            by="misses" if by_misses else "step time",
            runs=numbers,
            best=best,
            against=against,
            gain=0.0 if against is None else 1 - values[best] / values[against],
        )
