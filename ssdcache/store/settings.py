"""How the store is tuned."""

from dataclasses import dataclass
from typing import ClassVar

from ssdcache.checks import switch, whole_number

MIN_WRITE_BUFFER_BYTES = 2**16
MAX_SHARDS = 256
MAX_READ_THREADS = 1024
_LIMITS = {
    "shards": (1, MAX_SHARDS),
    "read_threads": (1, MAX_READ_THREADS),
    "write_buffer_bytes": (MIN_WRITE_BUFFER_BYTES, 2**63 - 1),
    "block_cache_bytes": (0, 2**63 - 1),
    "block_bytes": (1, 2**30),
    "bloom_bits": (0, 64),
}


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """None of these changes what is stored, so they may differ each time a store is opened."""

    shards: int = 1
    """Separate databases, which flush and compact in parallel. Fixed when a store is created."""

    read_threads: int = 32
    """Reads in flight. Threads are the only way that rocksdict has to queue reads on a drive."""

    direct_io: bool = True
    """Bypass the page cache, where the file system allows it."""

    write_buffer_bytes: int = 64 * 2**20
    """One memtable, divided among the shards. Up to four exist while flushes catch up."""

    block_cache_bytes: int = 0
    """None by default, as in FBGEMM: the same memory holds more rows as L1."""

    block_bytes: int = 4096
    """What one read fetches. Smaller blocks waste less bandwidth, and need a larger index."""

    bloom_bits: int = 10
    """Bits a key for the filters that spare reads of files which lack it. 0 turns them off."""

    # How a subclass may differ, to stand in for another program's store.
    _memtables_per_flush: ClassVar[int] = 1
    _filters_oldest_run: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, limits in _LIMITS.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), *limits))
        object.__setattr__(self, "direct_io", switch("direct_io", self.direct_io))


class FbgemmStoreSettings(StoreSettings):
    _memtables_per_flush = 2
    _filters_oldest_run = False
