"""Where a table can live. Placement, counting, memory and reports all go by this table."""

from dataclasses import dataclass
from typing import Literal

from sim.options import OPERATIONS

Memory = Literal["hbm", "dram"]


@dataclass(frozen=True)
class Tier:
    name: str
    meaning: str
    memory: Memory | None = None  # which holds the whole table; None for a drive
    operations: tuple[str, ...] = OPERATIONS
    fbgemm_lacks: str = ""

    @property
    def cached(self) -> bool:
        """Its rows pass through L1."""
        return self.memory != "hbm"

    @property
    def on_drive(self) -> bool:
        return self.memory is None

    @property
    def compacted(self) -> bool:
        return self.on_drive and "train" in self.operations


# In the order that breaks ties.
TIERS = {
    tier.name: tier
    for tier in (
        Tier("hbm", "wholly resident, never in the cache; its lookups count as hits", "hbm"),
        Tier("dram", "in host memory, behind L1", "dram"),
        Tier("ssd", "on the drive, behind L1 and L2"),
        Tier(
            "readonly",
            "on the drive, never written, so it needs no room for compaction",
            operations=("infer",),
            fbgemm_lacks="a read-only store",
        ),
    )
}
