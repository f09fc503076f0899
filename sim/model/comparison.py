"""Compares the runs of a sweep like with like: those that differ in one setting alone."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

from sim.config.setup import Setup
from sim.config.stacks import find_stack
from sim.model.ranking import (
    KEEPS_UP,
    as_fast,
    fastest,
    is_optimum,
    misses_a_step,
    outlay,
    speed_kept,
    step_ms,
    traffic,
)
from sim.results.runs import Comparison, Knee, Run
from sim.support.ratios import ratio
from ssdcache.planner.policies import TTL

# That a larger L1, a longer step or another job does better is no news.
_COMPARED = (
    *("stack", "policy", "prefetch", "l2", "device", "drives", "admit_after", "sharding"),
    *("shards", "queue_depth", "io_uring", "l2_write_back", "init"),
)
_CONFIG_KEYS = {"l2": "l2_rows"}
_MEASURES = {"misses": misses_a_step, "step time": step_ms, "reads and writes": traffic}
# These cost no hardware, so they go as in `ranked`. A win is told by the first measure to show it.
_OF_SCHEMES = {
    "policy": ["misses", "step time", "reads and writes"],
    "prefetch": ["step time", "reads and writes"],
    "admit_after": ["step time", "reads and writes"],
}


class Comparer:
    def __init__(
        self, setups: Sequence[Setup], runs: Sequence[Run], given: Collection[str]
    ) -> None:
        """`given` names the options that were not left to their defaults."""
        self._runs = runs
        self._prefetches = [setup.scheme.prefetch for setup in setups]
        # Sizes count as they were given, not as they were rounded. Defaults count as alike.
        alike = {
            "tiers": True,
            "policy": "policy" not in given,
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
                    runs[n] = runs[n].with_totals(misses_over_belady=times - 1)
        return runs

    def comparisons(self) -> list[Comparison]:
        return [
            self._comparison(setting, numbers)
            for setting in _COMPARED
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
        policies = dict.fromkeys(settings["policy"] for settings in self._settings.values())
        for number, settings in self._settings.items():
            # BagPipe takes no policy, so it meets the other prefetchers with each of theirs.
            meets_all = setting == "prefetch" and settings["policy"] == TTL.name
            for policy in policies if meets_all else [settings["policy"]]:
                own = settings | {"policy": policy}
                groups[tuple(v for name, v in own.items() if name not in free)].append(number)
        return list(groups.values())

    def _differing_in(self, setting: str) -> Iterator[list[int]]:
        def differ(numbers: Collection[int]) -> bool:
            return len({self._settings[number][setting] for number in numbers}) > 1

        return filter(differ, self._groups(setting) if differ(self._settings) else [])

    def _comparison(self, setting: str, numbers: list[int]) -> Comparison:
        runs, key = self._runs, _CONFIG_KEYS.get(setting, setting)
        # A scheme that knows the future is a bound, and wins only where it has a single rival.
        real = [n for n in numbers if not (setting in _OF_SCHEMES and is_optimum(runs[n]))]
        rivals = real if len(real) > 1 else numbers
        leaders = fastest([runs[n] for n in rivals])
        level = [n for n in rivals if runs[n] in leaders]
        cost = {n: traffic(runs[n]) if setting in _OF_SCHEMES else 0 for n in level}
        # A deeper lookahead takes more memory, which the last 1% of the traffic is not worth.
        best = min(
            (n for n in level if KEEPS_UP * cost[n] <= min(cost.values())),
            key=lambda n: (
                self._prefetches[n].depth,
                cost[n],
                outlay(runs[n], runs[n].config.drives),
            ),
        )
        for by in (measures := _OF_SCHEMES.get(setting, ["step time"])):
            values = {n: _MEASURES[by](runs[n]) for n in rivals}
            good = [n for n in rivals if values[n] <= values[best]]
            if by == "step time":
                good = [n for n in rivals if as_fast(runs[n], runs[best])]
            unbeaten = {self._settings[n][setting] for n in good}
            if beaten := [n for n in rivals if self._settings[n][setting] not in unbeaten]:
                first = [n for n in beaten if runs[n].config[key] == runs[beaten[0]].config[key]]
                against = min(first, key=values.__getitem__)
                gain = 1 - values[best] / values[against]
                return Comparison(
                    setting=key, by=by, runs=numbers, best=best, against=against, gain=gain
                )
        return Comparison(
            setting=key, by=measures[0], runs=numbers, best=best, against=None, gain=0.0
        )
