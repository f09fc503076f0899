"""Which tables cost less wholly in HBM than they do in a cache."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from sim.config.cache import Cache
from sim.config.placement import keeping_in_hbm
from sim.config.setup import Setup
from sim.config.stacks.stack import Peaks
from sim.config.tiers import TIERS
from sim.layout.layouts import Layouts


def with_resident_tables(
    layouts: Layouts, setup: Setup, only_declared: bool, slack: float = 0
) -> Setup | None:
    """With those in HBM that take less of it there than at this L1; None if there are none.

    A resident table needs no reads, writes or store, so further ones may add a share `slack` of
    the fullest rank's HBM to each rank. The setup gains the rule that would place them so.
    """
    layout, sizes = layouts.of(setup), layouts.table_bytes(setup)
    stack, tables = layout.stack, layouts.trace.tables
    # A rule cannot tell tables of one size apart. For each size, what it would add on each rank.
    added: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for cache in layout.caches:
        for part, rows in zip(cache.parts, _rows_by_part(layouts, cache), strict=True):
            alone = replace(cache, parts=(part,), cache_rows=rows)
            resident = replace(alone, parts=(part._replace(tier=TIERS["hbm"]),))
            added[sizes[part.span.table]][cache.rank] += sum(
                stack.resident_memory(resident).values()
            ) - sum(stack.memory(alone, Peaks(0, 0))["hbm"].values())
    if only_declared:  # Any other table may be far larger than the trace shows.
        for table, size in zip(tables, sizes, strict=True):
            if not table.height_declared:
                added.pop(size, None)
    room, spent, kept = slack * layout.least_memory("hbm"), Counter[int](), set()
    for size, by_rank in sorted(added.items(), key=lambda each: max(each[1].values())):
        if all(spent[rank] + more < room or more < 0 for rank, more in by_rank.items()):
            spent += by_rank
            kept.add(size)
    if not kept:
        return None
    tiers = (TIERS["hbm"] if s in kept else t for s, t in zip(sizes, setup.tiers, strict=True))
    return replace(setup, place=(*setup.place, keeping_in_hbm(kept, sizes)), tiers=tuple(tiers))


def _rows_by_part(layouts: Layouts, cache: Cache) -> list[int]:
    """A cache is taken to hold the rows that most steps use, and then those still to come."""
    trace = layouts.parts.of(cache.spans, cache.job_steps)
    uses, rows = trace.uses(), round(cache.cache_rows * trace.rate)
    fewest = np.partition(uses, -rows)[-rows] if 0 < rows < len(uses) else 0
    above, tied = trace.by_table(uses > fewest), trace.by_table(uses == fewest)
    by_table = (above + tied * min((rows - above.sum()) / max(tied.sum(), 1), 1)) / trace.rate
    held = by_table[[part.span.table for part in cache.parts]]
    to_come = np.array([max(part.used - part.recorded, 0) for part in cache.parts])
    held += to_come * min(max(cache.cache_rows - held.sum(), 0) / max(to_come.sum(), 1), 1)
    return list(map(round, held * cache.cache_rows / max(held.sum(), 1)))
