"""Puts each table on its best tier that the budgets leave room in."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sim.config.placement import Scores
from sim.config.tiers import TIERS, Memory, Tier
from ssdcache.errors import InputError


class Budget(NamedTuple):
    """One kind of memory, of which each rank or host has its own."""

    holders: Sequence[int]  # by table: the one that would hold it
    room: Mapping[int, float]  # by holder: the bytes of tables that fit beside its caches


def place_tables(
    scores: Scores,
    names: Sequence[str],
    sizes: Sequence[int],
    trained: Sequence[bool],
    budgets: Mapping[Memory, Budget],
) -> tuple[Tier, ...]:
    """Each table's tier. Where a budget runs out, its largest table falls back to its next tier."""
    choices = [
        [TIERS[tier] for tier, _ in scores.ranked("train" if is_trained else "infer", size)]
        for size, is_trained in zip(sizes, trained, strict=True)
    ]
    rules = " ".join(f"--place {rule.text!r}" for rule in scores.rules)
    used: Counter[tuple[Memory, int]] = Counter()
    # Heaps, with the tables that have a fallback first, and of those the largest.
    held: defaultdict[tuple[Memory, int], list[tuple[bool, int, int]]] = defaultdict(list)

    def admit(table: int) -> None:
        if not choices[table]:
            raise InputError(f"{rules} leaves table {names[table]!r} with no tier")
        if (memory := choices[table][0].memory) and memory in budgets:
            where = memory, budgets[memory].holders[table]
            used[where] += sizes[table]
            heapq.heappush(held[where], (len(choices[table]) == 1, -sizes[table], table))

    def crowded(where: tuple[Memory, int]) -> bool:
        return bool(held[where]) and used[where] > budgets[where[0]].room[where[1]]

    for table in range(len(names)):
        admit(table)
    while overfull := [
        where
        for memory in budgets
        for where in sorted(held)
        if where[0] == memory and crowded(where)
    ]:
        for where in overfull:
            while crowded(where):
                stuck, _, table = heapq.heappop(held[where])
                if stuck:
                    raise InputError(
                        f"{rules} leaves table {names[table]!r} with no tier: "
                        f"it is over the budget of {where[0]}, and has no fallback"
                    )
                used[where] -= sizes[table]
                del choices[table][0]
                admit(table)
    return tuple(tiers[0] for tiers in choices)
