"""What a stack decides: how tables become caches, their sizes, their memory and their IO."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from sim.config.cache import Cache, Part
from sim.config.device import Device
from sim.config.prefetchers import Prefetch
from sim.config.sizes import TableShape
from sim.options import JobOptions, RunOptions
from ssdcache.planner.policies import POLICIES, PolicySpec
from ssdcache.store.settings import MAX_READ_THREADS, StoreSettings

Components = dict[str, int]


@dataclass(frozen=True)
class StoreTuning:
    """What a replay's own store has in place of the stack's."""

    size_bytes: int | None = None
    write_buffer_bytes: int | None = None
    read_threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What a stack may look at. The options that are no list are in `run` and `job`."""

    run: RunOptions
    job: JobOptions
    policy: str
    prefetch: Prefetch
    optimizer: str
    ranks: int
    ranks_per_host: int
    store: StoreTuning = StoreTuning()

    @property
    def spec(self) -> PolicySpec:
        return self.prefetch.policy_spec(self.policy)

    def store_bytes(self, cache: Cache) -> int:
        """A lazy store has only the rows that the job comes to."""
        rows = cache.rows_on_drive
        if self.run.init == "lazy":
            rows = min(rows, cache.used_rows)
        return self.store.size_bytes or rows * cache.row_bytes


class Peaks(NamedTuple):
    """Of one cache, over all steps."""

    pad_rows: int
    lookups: int


class Io(NamedTuple):
    """How one cache's store uses the drives. A limit that is None does not bind."""

    reads_in_flight: int | None = None
    most_drives: int | None = None
    thread_read_us: float = 0  # CPU for a row, already divided among its threads
    thread_write_us: float = 0
    write_amplification: float = 1
    space: float = 1  # drive bytes for each byte of rows that are written
    memtable_rows: int = 0  # written between two flushes; 0 if reads of those are not modelled


class Stack(ABC):
    name: str
    basis: str
    """In a sentence: what of it is exact, measured, or only read from source."""
    optimizer = "sgd"
    policies: Sequence[str] = tuple(POLICIES)
    load_factor: Decimal | None = None  # its default size, if the heights are declared
    tiers: tuple[str, ...] = ()  # the default first; empty for all
    ignores: tuple[str, ...] = ()
    """The options that mean nothing in it."""
    has_drive = True
    pad_in_hbm = True
    """If not, the forward and backward reach conflict rows across the link."""
    waits_in_backward = False
    """Each embedding backward waits for the next step's prefetch."""
    l2_granule_bytes = 0  # L2's size is a multiple of this; 0 if any will do
    depth_option = "queue_depth", MAX_READ_THREADS
    """The option that puts more reads in flight, and the most that it can be."""
    fbgemm_class = "SSDTableBatchedEmbeddingBags"
    kernel: str | None = None  # TorchRec's name for it

    def __reduce__(self) -> str:
        return "STACK"

    @abstractmethod
    def row_bytes(self, shape: TableShape, optimizer: str) -> int: ...

    def resident_row_bytes(self, shape: TableShape, optimizer: str) -> int:
        """Of a table that lies wholly in one memory, with the optimizer's state."""
        return self.row_bytes(shape, optimizer)

    @abstractmethod
    def cache_key(self, shape: TableShape, choices: Choices) -> Hashable:
        """A rank's tables share a cache if this is equal. None for one, alike on all ranks."""

    @abstractmethod
    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        """The size that a load factor gives one of the job's caches."""

    def rows_built(self, rows: int, unit: Sequence[Cache], choices: Choices) -> list[int]:
        """What caches that share one setting get, when that setting aims at `rows`."""
        return [rows and choices.spec.capacity(rows)] * len(unit)

    def most_rows(self, cache: Cache) -> int:
        """The largest that its settings can build."""
        return 2**62

    def l2_row_bytes(self, row_bytes: int) -> int | None:
        """What a row takes in L2; None if there is no L2."""
        return None

    def l2_rows(self, size_bytes: int, row_bytes: int) -> int:
        return size_bytes // (self.l2_row_bytes(row_bytes) or row_bytes)

    def l2_write_back(self, choices: Choices) -> str:
        return choices.run.l2_write_back or "dirty"

    @abstractmethod
    def refusals(self, parts: Sequence[Part], choices: Choices) -> Iterator[str]:
        """Why it cannot run that. Each completes a sentence that starts with its name."""

    def gaps(self, caches: Sequence[Cache], choices: Choices) -> list[str]:
        """What we can simulate, but FBGEMM cannot do today."""
        prefetch = choices.prefetch
        gaps = {
            f"the {choices.policy} policy": not choices.policy.startswith("fbgemm"),
            prefetch.name: prefetch.depth > 1 or not prefetch.only_looks_ahead,
            "an admission filter": choices.run.admit_after > 1,
            "a warm start": choices.run.warm_start,
        }
        return [gap for gap, applies in gaps.items() if applies]

    def warnings(self, caches: Sequence[Cache], choices: Choices) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def memory(self, cache: Cache, choices: Choices, peaks: Peaks) -> dict[str, Components]:
        """Its parts in `hbm` and in `dram`."""

    def resident_memory(self, tables: Cache, choices: Choices) -> Components:
        return {"hbm_tables_bytes": tables.table_bytes("hbm")}

    def io(self, cache: Cache, choices: Choices, device: Device) -> Io:
        return Io()

    def store_settings(self, choices: Choices, store_bytes: int) -> StoreSettings | None:
        """How `replay` sets RocksDB up to behave like its store; None if it has none."""
        return None

    @abstractmethod
    def settings(self, cache: Cache, unit: Sequence[Cache], choices: Choices) -> dict[str, Any]:
        """The arguments that build that cache: `fbgemm` for its class, and `torchrec`."""


def by_size(measured: Mapping[float, float], size: float) -> float:
    """Between measurements on a log scale; level below the first, and straight on past the last."""
    sizes, values = np.log2(list(measured)), list(measured.values())
    at = np.log2(max(size, 1e-9))
    beyond = max(at - sizes[-1], 0) * (values[-1] - values[-2]) / (sizes[-1] - sizes[-2])
    return round(float(np.interp(at, sizes, values) + beyond), 2)
