"""Whether a job's tables have to go to drives at all."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sim.config.tiers import Memory
from sim.search.side_by_side import Option
from sim.search.targets import Targets
from sim.trials.simulator import Trial


class InMemory(NamedTuple):
    memory: Memory
    size_bytes: int  # on the fullest rank or host
    price: float | None = None  # if it is for that price that it is better


def in_memory_instead(targets: Targets, best: Trial, options: Sequence[Option]) -> InMemory | None:
    """Where tables that are on drives would fit, or cost less."""
    layout, hardware = best.layout, best.setup.hardware
    if not layout.needs_drives:
        return None
    if options:  # They have been sized in full, and `plainly_cheaper` compares their costs.
        budgets = {"hbm": hardware.hbm_budget, "dram": hardware.dram_budget}
        for trial in (o.trial for o in options if o.trial and not o.trial.layout.needs_drives):
            memory: Memory = "dram" if trial.layout.caches else "hbm"
            if budgets[memory] is not None and targets.met(trial):
                return InMemory(memory, trial.summary.totals[f"{memory}_bytes"])
        return None
    by_rank: Counter[int] = Counter()
    by_host: Counter[int] = Counter()
    for cache in layout.holders:
        size = sum(part.rows * layout.stack.resident_row_bytes(part.shape) for part in cache.parts)
        by_rank[cache.rank] += size
        by_host[hardware.host_of(cache.rank)] += size
    hbm, dram = max(by_rank.values()), max(by_host.values())
    if hbm <= max(
        hardware.hbm_budget or 0, best.summary.totals.hbm_bytes if targets.met(best) else 0
    ):
        return InMemory("hbm", hbm)
    if dram <= (hardware.dram_budget or 0):
        return InMemory("dram", dram)
    if targets.prices and (cost := targets.cost(best)) and hardware.dram_budget is None:
        price = by_host.total() / 2**30 * targets.prices.dram_per_gib
        if price < cost.total - cost.hbm:
            return InMemory("dram", dram, price)
    return None
