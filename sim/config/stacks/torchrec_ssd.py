"""TorchRec's `key_value` kernel: FBGEMM's SSD embedding, each cache with its own L2 and RocksDB."""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from sim.config.cache import WAYS, Cache, Part
from sim.config.device import LOGGED, Device
from sim.config.stacks.stack import (
    PEAK_COPIES,
    CacheSettings,
    Components,
    Io,
    Peaks,
    applying,
    by_size,
    rows_in_memtable,
)
from sim.config.stacks.torchrec import MEMTABLES_BYTES, TRAINED_DTYPES, TorchRec
from ssdcache.planner.policies import FBGEMM_LFU
from ssdcache.store.settings import MAX_READ_THREADS, MAX_SHARDS, FbgemmStoreSettings, StoreSettings

_OPTIMIZERS = ("rowwise_adagrad", "partial_rowwise_adam", "adam")
# Measured on FBGEMM's own store. With io_uring RocksDB still waits for each file in turn.
_READS_IN_FLIGHT_WITH_IO_URING = 5
_READ_CPU_US, _WRITE_CPU_US = 4.2, 5.1
_INDEX_AND_FILTER_BYTES = 4
# With uniform keys, by the store's size in memtables: 1, 2, 16, 128 and 1,024 GiB.
_AMPLIFICATION = {2.0: 0.86, 4.0: 1.3, 32.0: 2.7, 256.0: 4.3, 2048.0: 7.6}
# By the same measure. In a store of one flush, each of its sorted runs can be a whole copy.
_COPIES = {2.0: 10.0, 6.0: PEAK_COPIES, 32.0: PEAK_COPIES}


def reads_in_flight(shards: int, io_uring: bool | None) -> int:
    return shards * (1 if io_uring is False else _READS_IN_FLIGHT_WITH_IO_URING)


class TorchRecSsd(TorchRec):
    name = "torchrec-ssd"
    basis = (
        "The L1 is exact, and the store was measured on FBGEMM's. Memory, L2 and timing follow "
        "its source, untested."
    )
    replay_basis = (
        "No code of FBGEMM's ran. The caches and RocksDB's settings are as it would have them, "
        "but the store is this library's, with threads in place of io_uring, and there is no GPU."
    )
    optimizer = "rowwise_adagrad"
    tiers = ("ssd", "hbm")
    obeys_load_factor = False
    l2_granule_bytes = 2**30
    depth_setting = "shards"
    most_depth = MAX_SHARDS
    kernel = "key_value"

    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        return max(int(float(factor) * cache.height / WAYS), 1) * WAYS

    def l2_row_bytes(self, row_bytes: int) -> int:
        """CacheLib adds a key and a header, and rounds up to a size class."""
        size = 72
        while size < row_bytes + 8 + 32:
            size = -(-(size * 5 // 4) // 8) * 8
        return size

    def l2_write_back(self) -> str:
        return "all"

    def refusals(self, parts: Sequence[Part]) -> Iterator[str]:
        yield from super().refusals(parts)
        if self.workload.optimizer not in _OPTIMIZERS:
            takes = ", ".join(_OPTIMIZERS)
            yield (
                f"cannot run {self.workload.optimizer}: FBGEMM's SSD class takes "
                f"{takes}. Train with one of those and give it as --optimizer, or use "
                "--stack torchrec-uvm"
            )
        for dtype in sorted({part.shape.dtype for part in parts} - set(TRAINED_DTYPES)):
            yield f"has no {dtype} rows: FBGEMM's SSD class takes fp32 and fp16"
        if self.scheme.policy == FBGEMM_LFU.name:
            yield f"has no policy {self.scheme.policy}: only FBGEMM's UVM cache has LFU"
        if self.storage.l2_write_back == "dirty":
            yield "has no --l2-write-back dirty: its L2 keeps no dirty bit, and writes every victim"

    def fbgemm_gaps(self, caches: Sequence[Cache]) -> list[str]:
        fractional = any(cache.l2_bytes % self.l2_granule_bytes for cache in caches)
        return super().fbgemm_gaps(caches) + applying({"an L2 that is not whole GiB": fractional})

    def warnings(self, caches: Sequence[Cache]) -> Iterator[str]:
        yield from super().warnings(caches)
        if self.storage.queue_depth and self.storage.io_uring is not None:
            yield "--queue-depth sets the reads in flight, so --io-uring changes nothing."

    def memory(self, cache: Cache, peaks: Peaks) -> dict[str, Components]:
        rows, size = cache.cache_rows, cache.row_bytes
        # Adam also counts each row's updates here.
        counters = 4 * cache.rows * (self.workload.optimizer == "adam")
        return {
            "hbm": {
                "l1_bytes": rows * size,
                "tags_bytes": rows * self.tag_bytes(),
                "optimizer_state_bytes": sum(self.state_bytes(cache)) + counters,
            },
            "dram": {
                "pad_bytes": (self.scheme.depth + 1) * peaks.lookups * size,
                "eviction_buffers_bytes": 2 * rows * (size + 8 + 4),
                "l2_bytes": cache.l2_bytes,
                "memtables_bytes": MEMTABLES_BYTES * (cache.writes_to_drive or cache.l2_rows > 0),
                "index_and_filter_bytes": self.store_bytes(cache) // size * _INDEX_AND_FILTER_BYTES,
            },
        }

    def io(self, cache: Cache, device: Device) -> Io:
        shards, size = self.storage.shards, self.store_bytes(cache)
        memtable = self.store_settings(size).write_buffer_bytes
        # What calibration measured is the amplification of our store, not of FBGEMM's.
        stated = None if device.calibrated else device.write_amplification
        held = rows_in_memtable(2 * memtable, cache.row_bytes)
        return Io(
            reads_in_flight=self._reads_in_flight(),
            most_drives=shards,
            thread_read_us=_READ_CPU_US / shards,
            thread_write_us=_WRITE_CPU_US / shards,
            write_amplification=stated or by_size(_AMPLIFICATION, size / memtable),
            space=by_size(_COPIES, size / memtable),
            # A rate from a job's log already has the reads that memtables served.
            memtable_rows=0 if device.basis == LOGGED else held,
        )

    def store_settings(self, store_bytes: int) -> StoreSettings:
        """rocksdict has no io_uring, so threads stand in for its reads in flight."""
        return FbgemmStoreSettings(
            shards=self.storage.shards,
            read_threads=min(self._reads_in_flight(), MAX_READ_THREADS),
            write_buffer_bytes=self.storage.write_buffer_bytes or MEMTABLES_BYTES // 4,
        )

    def settings(self, cache: Cache, unit: Sequence[Cache]) -> CacheSettings:
        """TorchRec's `cache_sets` is the same for all caches, so each is capped at its size."""
        mebibytes = cache.cache_rows * cache.row_bytes / 2**20
        shared = {
            "cache_sets": cache.cache_rows // WAYS,
            "l2_cache_size": cache.l2_bytes // 2**30,
            "ssd_rocksdb_shards": self.storage.shards,
            "prefetch_pipeline": self.scheme.depth > 0,
        }
        cap = int(mebibytes) if mebibytes.is_integer() else mebibytes
        return CacheSettings(
            cache.rank,
            cache.table_names(),
            fbgemm=shared | {"ssd_cache_location": "EmbeddingLocation.DEVICE"},
            torchrec=shared | {"max_l1_cache_size": cap},
        )

    def _reads_in_flight(self) -> int:
        storage = self.storage
        usual = reads_in_flight(storage.shards, storage.io_uring)
        return storage.read_threads or storage.queue_depth or usual


STACK = TorchRecSsd
