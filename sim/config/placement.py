"""Placement rules: a score for each tier, operation and range of table sizes."""

import math
from collections.abc import Collection, Iterable
from itertools import groupby, product
from typing import Any, NamedTuple

from sortedcontainers import SortedDict

from sim.config.tiers import TIERS
from sim.options import OPERATIONS
from sim.support.units import parse_bytes
from ssdcache.checks import one_of
from ssdcache.errors import InputError

_DEFAULT_SCORE = 10.0
_SYNTAX = "write TIER[:OPERATIONS][:RANGES]:SCORE, such as hbm:0-1MiB:inf"


class Rule(NamedTuple):
    text: str  # as `--place` takes it
    tier: str
    operations: tuple[str, ...]
    ranges: tuple[tuple[int, int | None], ...]  # of a table's bytes
    score: float


def keeping_in_hbm(kept: Collection[int], sizes: Iterable[int]) -> Rule:
    """The rule for the tables whose sizes are `kept`, and for no others of these `sizes`."""
    ranges = []
    for at, (keep, group) in enumerate(groupby(sorted(set(sizes)), kept.__contains__)):
        own = list(group)
        if keep:
            ranges.append(f"{own[0] if at else 0}B-{own[-1] + 1}B")
    return parse_rule(f"hbm:{','.join(ranges)}:inf")


class Scores:
    def __init__(self, rules: Iterable[Rule], default: str = "ssd") -> None:
        """Before any rule, only the tier `default` has a score."""
        self.rules = tuple(rules)
        # Each maps a size to the score that holds from there up to the next size.
        self._steps = {
            (tier.name, operation): SortedDict({0: _DEFAULT_SCORE * (tier.name == default)})
            for tier in TIERS.values()
            for operation in tier.operations
        }
        for rule in self.rules:
            for operation, (start, stop) in product(rule.operations, rule.ranges):
                _assign(self._steps[rule.tier, operation], start, stop, rule.score)

    def ranked(self, operation: str, size: int) -> list[tuple[str, float]]:
        """The tiers that may hold such a table, with their scores, the best first."""
        scores = [
            (tier, _score_at(steps, size))
            for (tier, supported), steps in self._steps.items()
            if supported == operation
        ]
        return sorted((entry for entry in scores if entry[1] > 0), key=lambda entry: -entry[1])

    def resolved(self) -> list[dict[str, Any]]:
        """The whole map. An infinite score is the text `inf`, since JSON has no such number."""
        ranges: list[dict[str, Any]] = []
        for operation in OPERATIONS:
            for start in sorted({size for steps in self._steps.values() for size in steps}):
                ranked = self.ranked(operation, start)
                tiers = {tier: "inf" if score == math.inf else score for tier, score in ranked}
                if start and ranges[-1]["tiers"] == tiers:
                    continue
                if start:
                    ranges[-1]["to_bytes"] = start
                ranges.append(
                    {"operation": operation, "from_bytes": start, "to_bytes": None, "tiers": tiers}
                )
        return ranges


def parse_rule(text: str) -> Rule:
    try:
        return _rule(text)
    except InputError as error:
        raise InputError(f"--place {text!r}: {error}") from error


def _rule(text: str) -> Rule:
    parts = [part.strip() for part in text.split(":")]
    if not 2 <= len(parts) <= 4 or not all(parts):
        raise InputError(_SYNTAX)
    tier, middle = one_of("tier", parts[0], TIERS), parts[1:-1]
    operations = TIERS[tier].operations
    if middle and middle[0][0].isalpha():
        operations = tuple(
            one_of("operation", name, OPERATIONS) for name in middle.pop(0).split(",")
        )
        if refused := set(operations) - set(TIERS[tier].operations):
            raise InputError(f"{tier} does not support {refused.pop()}")
    if len(middle) > 1:
        raise InputError(_SYNTAX)
    ranges = tuple(map(_range, middle[0].split(","))) if middle else ((0, None),)
    return Rule(text, tier, operations, ranges, _score(parts[-1]))


def _score_at(steps: Any, size: int) -> float:
    return float(steps.peekitem(steps.bisect_right(size) - 1)[1])


def _assign(steps: Any, start: int, stop: int | None, score: float) -> None:
    if stop is not None:
        steps[stop] = _score_at(steps, stop)
    for size in list(steps.irange(start, stop, inclusive=(True, False))):
        del steps[size]
    steps[start] = score


def _range(text: str) -> tuple[int, int | None]:
    low, dash, high = (part.strip() for part in text.partition("-"))
    if not dash:
        raise InputError(f"{text!r} is not a range such as 0-1MiB or 1GiB-inf")
    start = parse_bytes("a range's start", low)
    stop = None if high.lower() in ("", "inf") else parse_bytes("a range's end", high)
    if stop is not None and stop <= start:
        raise InputError(f"the range {text} is empty")
    return start, stop


def _score(text: str) -> float:
    try:
        score = float(text)
    except ValueError:
        score = math.nan
    if not score >= 0:
        raise InputError(f"the score must be a number from 0, or inf, not {text!r}; {_SYNTAX}")
    return score
