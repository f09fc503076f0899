"""Compares the runs of a sweep like with like: those that differ in one setting alone."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from sim.config.setup import Setup
from sim.model.ranking import KEEPS_UP, cost, is_ideal, misses_a_step, step_ms
from sim.results import Run

Pairs = Sequence[tuple[Setup, Run]]
# By their keys in a run's config. That a larger L1 or a longer step does better is no news.
_CONTESTED = ("stack", "policy", "prefetch", "l2_rows", "device", "drives")
# What only some stacks have: each stack takes part with its best.
_OF_A_STACK = ("l2_rows", "device", "drives")


def comparisons(pairs: Pairs) -> list[dict[str, Any]]:
    """docs/metrics.md describes an entry."""
    return [
        _contest(setting, {number: pairs[number] for number in numbers})
        for setting in _CONTESTED
        for numbers in _alike_but_for(pairs, setting)
    ]


def knees(pairs: Pairs) -> list[dict[str, Any]]:
    """The shallowest lookahead that comes within 0.01 of the best efficiency."""
    found = []
    for numbers in _alike_but_for(pairs, "prefetch"):
        by_depth = {
            setup.prefetch.depth: number
            for number in numbers
            if (setup := pairs[number][0]).prefetch.only_looks_ahead and setup.step_time_ms
        }
        if len(by_depth) > 1:
            speeds = {depth: pairs[n][1].totals.offload_efficiency for depth, n in by_depth.items()}
            enough = max(speeds.values()) - (1 - KEEPS_UP)
            depth = min(depth for depth, speed in speeds.items() if speed >= enough)
            found.append({"run": by_depth[depth], "depth": depth, "depths": sorted(by_depth)})
    return found


def _alike_but_for(pairs: Pairs, setting: str) -> Iterator[list[int]]:
    groups: defaultdict[Hashable, dict[int, Hashable]] = defaultdict(dict)
    for number, (setup, run) in enumerate(pairs):
        if not run.error:
            asked = _asked(setup)
            free = _OF_A_STACK if setting == "stack" else ()
            own = asked.pop(setting)
            groups[tuple(value for name, value in asked.items() if name not in free)][number] = own
    return (list(group) for group in groups.values() if len(set(group.values())) > 1)


def _asked(setup: Setup) -> dict[str, Hashable]:
    """Sizes count as they were given, not as they were rounded. Defaults count as alike."""
    given = setup.run.given()
    return {
        "stack": setup.stack.name,
        "policy": setup.policy,
        "prefetch": "prefetch" in given and setup.prefetch.name,
        "l1": bool(given.keys() & {"cache", "load_factor"}) and setup.l1,
        "l2_rows": setup.l2,
        "device": setup.device.name,
        "drives": setup.drives,
        "step_time_ms": setup.step_time_ms,
    }


def _contest(setting: str, group: dict[int, tuple[Setup, Run]]) -> dict[str, Any]:
    by_misses = setting == "policy"
    measure, tolerance = (misses_a_step, 1) if by_misses else (step_ms, KEEPS_UP)
    runs = {number: run for number, (_, run) in group.items()}
    # A policy that knows the future is a bound, and wins only where it has a single rival.
    real = {number: run for number, run in runs.items() if not (by_misses and is_ideal(run))}
    values = {number: measure(run) for number, run in (real if len(real) > 1 else runs).items()}
    enough = min(values.values()) / tolerance
    best = min(
        (number for number, value in values.items() if value <= enough),
        key=lambda number: (group[number][0].prefetch.depth, *cost(runs[number])),
    )
    good = {_asked(group[n][0])[setting] for n, value in values.items() if value <= enough}
    beaten = [n for n in values if _asked(group[n][0])[setting] not in good]
    first = [n for n in beaten if runs[n].config[setting] == runs[beaten[0]].config[setting]]
    against = min(first, key=values.__getitem__, default=None)
    return {
        "setting": setting,
        "by": "misses" if by_misses else "step time",
        "runs": list(runs),
        "best": best,
        "against": against,
        "gain": 0.0 if against is None else 1 - values[best] / values[against],
    }
