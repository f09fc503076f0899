"""What a stack decides: how tables become caches, their sizes, their memory and their IO."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np

from sim.config.cache import Cache, Part
from sim.config.device import Device
from sim.config.setup import Hardware, Scheme, Storage, Workload
from sim.config.sizes import TableShape
from sim.options import DEFAULT_LINK
from ssdcache.planner.policies import POLICIES
from ssdcache.store.settings import MAX_READ_THREADS, StoreSettings

Components = dict[str, int]
# The most that universal compaction was measured to hold: old versions of the rows beside the
# latest, and the output of the compaction that merges them all.
PEAK_COPIES = 5.0
_KEY_BYTES = 16  # in a file: a row's key, its sequence number and its share of the filter
# A key with a link or a count, for a row that has left or that a step in view uses.
_ENTRY_BYTES = 12
# A memtable's bloom filter takes a twentieth of it, and each entry a key and a skip list's node.
_MEMTABLE_FILL, _MEMTABLE_ENTRY_BYTES = 0.95, 32


class Peaks(NamedTuple):
    """Of one cache, over all steps."""

    pad_rows: int
    lookups: int
    step_rows: int = 0
    steps: int = 2**62  # of the job, which no view outlasts


class Io(NamedTuple):
    """How one cache's store uses the drives. A limit that is None does not bind."""

    reads_in_flight: int | None = None
    most_drives: int | None = None
    thread_read_us: float = 0  # CPU for a row, already divided among its threads
    thread_write_us: float = 0
    write_amplification: float = 1
    space: float = 1  # copies of each row that is written, at the peak
    memtable_rows: int = 0  # written between two flushes; 0 if reads of those are not modelled


class Overlap(NamedTuple):
    """The part of a step that hides a prefetch, in milliseconds from its start."""

    start_ms: float  # when the prefetch is issued
    end_ms: float | None = None  # when the step waits for it; None leaves that to the next step


@dataclass(frozen=True)
class CacheSettings:
    """The arguments that build one cache, in each software that can be asked for it."""

    rank: int
    tables: list[str]
    fbgemm: dict[str, Any]
    torchrec: dict[str, Any] | None = None
    library: dict[str, Any] | None = None


class Stack(ABC):
    """The software that holds the caches, as one run sets it up."""

    name: str
    basis: str
    """In a sentence: what of it is exact, measured, or only read from source."""
    replay_basis: str | None = None
    """What a replay has of it, and what stands in for the rest; None if it runs as it is."""
    optimizer = "sgd"
    policies: Sequence[str] = tuple(POLICIES)
    load_factor: Decimal | None = None  # its default size, if the heights are declared
    obeys_load_factor = True
    tiers: tuple[str, ...] = ()  # the default first; empty for all
    ignores: tuple[str, ...] = ()
    """The options that mean nothing in it."""
    has_drive = True
    pad_in_hbm = True
    """If not, the forward and backward reach conflict rows across the link."""
    l2_granule_bytes = 0  # L2's size is a multiple of this; 0 if any will do
    depth_setting: Literal["queue_depth", "shards"] = "queue_depth"
    """The setting that puts more reads in flight."""
    most_depth = MAX_READ_THREADS
    fbgemm_class = "SSDTableBatchedEmbeddingBags"
    kernel: str | None = None  # TorchRec's name for it

    def __init__(self, workload: Workload, scheme: Scheme, storage: Storage) -> None:
        self.workload = workload
        self.scheme = scheme
        self.storage = storage

    @abstractmethod
    def row_bytes(self, shape: TableShape) -> int: ...

    def resident_row_bytes(self, shape: TableShape) -> int:
        """Of a table that lies wholly in one memory, with the optimizer's state."""
        return self.row_bytes(shape)

    @abstractmethod
    def cache_key(self, shape: TableShape) -> Hashable:
        """A rank's tables share a cache if this is equal. None for one, alike on all ranks."""

    @abstractmethod
    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        """The size that a load factor gives one of the job's caches."""

    def rows_built(self, rows: int, unit: Sequence[Cache]) -> list[int]:
        """What caches that share one setting get, when that setting aims at `rows`."""
        return [rows and self.scheme.spec.capacity(rows)] * len(unit)

    def most_rows(self, cache: Cache) -> int:
        """The largest that its settings can build."""
        return 2**62

    def l2_row_bytes(self, row_bytes: int) -> int | None:
        """What a row takes in L2; None if there is no L2."""
        return None

    def l2_rows(self, size_bytes: int, row_bytes: int) -> int:
        return size_bytes // (self.l2_row_bytes(row_bytes) or row_bytes)

    def l2_write_back(self) -> str:
        return self.storage.l2_write_back or "dirty"

    def refusals(self, parts: Sequence[Part]) -> Iterator[str]:
        """Why it cannot be simulated. Each completes a sentence that starts with its name."""
        for tier in dict.fromkeys(part.tier.name for part in parts):
            if self.tiers and tier not in self.tiers:
                yield f"has no tier {tier}; it has {' and '.join(self.tiers)}"

    def fbgemm_gaps(self, caches: Sequence[Cache]) -> list[str]:
        """What we can simulate, but FBGEMM cannot do today."""
        prefetch = self.scheme.prefetch
        gaps: dict[str, object] = {
            f"the {self.scheme.policy} policy": self.scheme.policy not in ("fbgemm", "fbgemm-lfu"),
            prefetch.name: prefetch.depth > 1 or not prefetch.only_looks_ahead,
            "an admission filter": self.scheme.admit_after > 1,
            "a warm start": self.scheme.warm_start,
        }
        gaps |= {p.tier.fbgemm_lacks: p.tier.fbgemm_lacks for c in caches for p in c.parts}
        return applying(gaps)

    def own_gaps(self, caches: Sequence[Cache]) -> list[str]:
        """What we can simulate, but its own software cannot do today."""
        return self.fbgemm_gaps(caches)

    def warnings(self, caches: Sequence[Cache]) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def memory(self, cache: Cache, peaks: Peaks) -> dict[str, Components]:
        """Its parts in `hbm` and in `dram`."""

    def all_memory(self, cache: Cache, peaks: Peaks) -> dict[str, Components]:
        """With what the scheme keeps beyond FBGEMM's tags, whichever stack it runs in."""
        memory, spec, prefetch = self.memory(cache, peaks), self.scheme.spec, self.scheme.prefetch
        remembered = max(cache.used_rows - cache.cache_rows, 0)
        if (ghosts := prefetch.ghosts(spec)) is not None:
            remembered = min(remembered, ghosts * cache.cache_rows)
        view = min(prefetch.view, peaks.steps)
        entries = remembered + view * peaks.step_rows
        if kept := entries * _ENTRY_BYTES + cache.cache_rows * spec.extra_bytes:
            memory["hbm"]["bookkeeping_bytes"] = kept
        if coming := view * peaks.lookups * 8:
            memory["dram"]["coming_ids_bytes"] = coming
        return memory

    def resident_memory(self, tables: Cache) -> Components:
        return {"hbm_tables_bytes": tables.table_bytes("hbm")}

    def store_bytes(self, cache: Cache) -> int:
        """A lazy store has only the rows that the job comes to."""
        rows = cache.rows_on_drive
        if self.storage.init == "lazy":
            rows = min(rows, cache.used_rows)
        return (cache.replayed_rows or rows) * cache.row_bytes

    def space_on_drive(self, cache: Cache, io: Io) -> int | None:
        """At its peak, in a compaction. Without heights, only the length of the job can tell."""
        if not (self.has_drive and (cache.job_steps or cache.heights_declared)):
            return None
        grows = cache.job_steps and self.storage.init == "lazy"

        def copies(part: Part) -> float:
            """Rows that are not trained have no old versions, but a compaction copies them."""
            return io.space if part.trained else 2 if part.tier.compacted else 1

        rows = sum(
            (part.used if grows else part.rows) * copies(part)
            for part in cache.parts
            if part.tier.on_drive
        )
        return round(rows * (cache.row_bytes + _KEY_BYTES))

    def io(self, cache: Cache, device: Device) -> Io:
        return Io()

    def link_bandwidth(self, hardware: Hardware) -> int | None:
        """None if it does not bind."""
        return hardware.link or hardware.device.link_bandwidth or DEFAULT_LINK

    def overlap(self, cautious: bool) -> Overlap:
        """At best, or at the cautious end if that is not known."""
        return Overlap(0.0)

    @property
    def overlap_assumed(self) -> bool:
        return self.overlap(cautious=True) != self.overlap(cautious=False)

    def hiding_ms(self, cautious: bool) -> float:
        """Of one step."""
        start_ms, end_ms = self.overlap(cautious)
        return (self.workload.step_time_ms if end_ms is None else end_ms) - start_ms

    def host_state_bytes(self, shape: TableShape) -> int:
        """A row's optimizer state that L1 never holds, and that each update reaches on the host."""
        return 0

    def store_settings(self, store_bytes: int) -> StoreSettings | None:
        """How `replay` sets RocksDB up to behave like its store; None if it has none."""
        return None

    @abstractmethod
    def settings(self, cache: Cache, unit: Sequence[Cache]) -> CacheSettings:
        """`unit` is the caches that share one setting with that one."""


def scheme_bytes(*memories: Components) -> int:
    """The parts that a scheme decides: L1, the rows that overflow it, and its bookkeeping."""
    names = ("l1_bytes", "tags_bytes", "pad_bytes", "bookkeeping_bytes", "lfu_counts_bytes")
    return sum(memory.get(name, 0) for memory in memories for name in names)


def rows_in_memtable(size_bytes: int, row_bytes: int) -> int:
    return int(size_bytes * _MEMTABLE_FILL / (row_bytes + _MEMTABLE_ENTRY_BYTES))


def applying(gaps: Mapping[str, object]) -> list[str]:
    return [gap for gap, applies in gaps.items() if applies]


def by_size(measured: Mapping[float, float], size: float) -> float:
    """Between measurements on a log scale; level below the first, and straight on past the last."""
    sizes, values = np.log2(list(measured)), list(measured.values())
    at = np.log2(max(size, 1e-9))
    beyond = max(at - sizes[-1], 0) * (values[-1] - values[-2]) / (sizes[-1] - sizes[-2])
    return round(float(np.interp(at, sizes, values) + beyond), 2)
