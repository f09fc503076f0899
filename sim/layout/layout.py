"""A job's caches, sized and on their ranks. It is plain values, and can be sent to a worker."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from sim.config.cache import Cache
from sim.config.device import LOGGED
from sim.config.setup import Hardware
from sim.config.stacks.stack import Io, Peaks, Stack
from sim.config.tiers import Memory
from sim.support.ratios import ratio


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    stack: Stack
    hardware: Hardware
    caches: tuple[Cache, ...]
    resident: tuple[Cache, ...]  # the tables in HBM, for each rank that has some
    units: list[list[int]]  # the numbers of the caches that share one setting
    steps: int  # of the trace, as far as the job has them
    scored_from: int  # among those

    @property
    def holders(self) -> tuple[Cache, ...]:
        """Between them they have every table."""
        return self.caches + self.resident

    @property
    def widest(self) -> Cache:
        return max(self.caches or self.resident, key=lambda cache: cache.row_bytes)

    @property
    def widths_differ(self) -> bool:
        """Then a count of rows does not say how large a cache is."""
        return len({cache.row_bytes for cache in self.caches}) > 1

    @property
    def cache_rows(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.cache_rows)

    @property
    def l1_bytes(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.cache_rows * cache.row_bytes)

    @property
    def l2_rows(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.l2_rows)

    @property
    def l2_bytes(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.l2_bytes)

    @property
    def forecasts(self) -> bool:
        return (self.widest.job_steps or 0) > self.steps

    @property
    def needs_drives(self) -> bool:
        return self.stack.has_drive and any(p.tier.on_drive for c in self.caches for p in c.parts)

    @property
    def spares_unwritten(self) -> bool:
        """A lazy store reads no row that was never written. A rate from a log has that in it."""
        return self.stack.storage.init == "lazy" and self.hardware.device.basis != LOGGED

    @cached_property
    def ios(self) -> list[Io]:
        """By cache."""
        return [self.stack.io(cache, self.hardware.device) for cache in self.caches]

    @property
    def drives_in_use(self) -> int:
        """On the host whose caches reach the fewest: a shard of FBGEMM's lies on one drive."""
        drives = self.hardware.drives
        return min([drives, *self.by_host(io.most_drives or drives for io in self.ios)])

    def by_rank(self, amount: Callable[[Cache], int]) -> Counter[int]:
        sums: Counter[int] = Counter()
        for cache in self.caches:
            sums[cache.rank] += amount(cache)
        return sums

    def by_host(self, by_cache: Iterable[int]) -> list[int]:
        """A sum for each host that has a cache."""
        sums: Counter[int] = Counter()
        for cache, amount in zip(self.caches, by_cache, strict=True):
            sums[self.hardware.host_of(cache.rank)] += amount
        return list(sums.values())

    def most_on_a_rank(self, amount: Callable[[Cache], int]) -> int:
        return max(self.by_rank(amount).values(), default=0)

    def drives_for_store(self, growth: float = 1) -> int:
        """On the fullest host, if the stores are so many times as large; 0 if that is not known."""
        spaces = map(self.stack.space_on_drive, self.caches, self.ios)
        fullest = max(self.by_host(space or 0 for space in spaces), default=0) * growth
        return math.ceil(ratio(fullest, self.hardware.device.capacity) or 0)

    def least_memory(self, kind: Memory) -> int:
        """Of the fullest rank's HBM or host's DRAM, without what only a simulation can tell."""
        used: Counter[int] = Counter()
        for cache in self.caches:
            holder = cache.rank if kind == "hbm" else self.hardware.host_of(cache.rank)
            used[holder] += sum(self.stack.all_memory(cache, Peaks(0, 0))[kind].values())
        for tables in self.resident if kind == "hbm" else ():
            used[tables.rank] += sum(self.stack.resident_memory(tables).values())
        return max(used.values(), default=0)
