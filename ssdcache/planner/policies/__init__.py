"""The registry of eviction policies. A policy's module is imported when it is first used."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ssdcache.checks import one_of

if TYPE_CHECKING:
    from ssdcache.planner.policies.protocol import Sizes


@dataclass(frozen=True)
class PolicySpec:
    name: str  # also its module, which has `create(sizes)`
    ghosts: bool = False  # it remembers rows that have left, up to its capacity again
    needs_future: bool = False  # it works on a whole trace only
    set_rows: int = 1  # its capacity is a multiple of this

    def capacity(self, cache_rows: int) -> int:
        """`cache_rows` rounded down to whole sets, at least one."""
        return max(cache_rows // self.set_rows, 1) * self.set_rows

    def create(self, sizes: "Sizes") -> Any:
        return import_module(f"{__name__}.{self.name.replace('-', '_')}").create(sizes)


POLICIES = {
    spec.name: spec
    for spec in (
        PolicySpec("fbgemm", set_rows=32),
        PolicySpec("lru"),
        PolicySpec("fifo"),
        PolicySpec("clock"),
        PolicySpec("sieve"),
        PolicySpec("s3fifo", ghosts=True),
        PolicySpec("arc", ghosts=True),
        PolicySpec("lfu"),
        PolicySpec("belady", needs_future=True),
    )
}
# The variant of `lru` behind `--prefetch window:N`.
WINDOW = PolicySpec("window", needs_future=True)
# Only the planner alone can run it: it counts every row for ever, and evicts rows that are in use.
FBGEMM_LFU = PolicySpec("fbgemm-lfu", set_rows=32)
SIMULATED = POLICIES | {FBGEMM_LFU.name: FBGEMM_LFU}


def find_policy(name: str) -> PolicySpec:
    return POLICIES[one_of("policy", name, POLICIES)]
