"""This library: one cache for each rank, with the optimizer's state in its rows."""

from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal

from sim.config.cache import WAYS, Cache, Part
from sim.config.device import Device
from sim.config.setup import Hardware
from sim.config.sizes import TableShape
from sim.config.stacks.stack import (
    PEAK_COPIES,
    CacheSettings,
    Components,
    Io,
    Peaks,
    Stack,
    applying,
    by_size,
    rows_in_memtable,
)
from ssdcache.planner.policies import FBGEMM_LFU
from ssdcache.rows.shape import ELEMENT_BYTES, TAG_BYTES
from ssdcache.store.settings import MAX_READ_THREADS, StoreSettings

# Two links, a hash chain and the key for each row of an LRU in host memory.
_L2_OVERHEAD_BYTES = 32
# Index and filter blocks, with 4 KiB blocks and 10 bloom bits: about 4 MiB for 2^20 rows of 512 B.
_INDEX_BYTES_PER_BLOCK, _FILTER_BYTES_PER_ROW = 22, 1.25
_SMALLEST_WRITE_BUFFER = 2**18
# Measured with uniform keys, by the store's size in memtables.
_AMPLIFICATION = {32.0: 3.1, 256.0: 5.0, 2048.0: 9.1}


class Ssdcache(Stack):
    name = "ssdcache"
    basis = "Memory is computed, and write amplification is assumed from tests of the store."
    ignores = ("io_uring", "backward_time")

    def row_bytes(self, shape: TableShape) -> int:
        return shape.bytes_with_state(self.workload.optimizer)

    def cache_key(self, shape: TableShape) -> Hashable:
        return None

    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        return max(int(factor * sum(each.height for each in job) / len(job)), 1)

    def l2_row_bytes(self, row_bytes: int) -> int:
        return row_bytes + _L2_OVERHEAD_BYTES

    def l2_rows(self, size_bytes: int, row_bytes: int) -> int:
        """`--l2` counts the rows alone, as `--cache` does."""
        return size_bytes // row_bytes

    def refusals(self, parts: Sequence[Part]) -> Iterator[str]:
        yield from super().refusals(parts)
        if self.scheme.policy == FBGEMM_LFU.name:
            yield f"has no policy {self.scheme.policy}, which is that of --stack torchrec-uvm"
        for dtype in sorted({part.shape.dtype for part in parts} - ELEMENT_BYTES.keys()):
            yield f"has no {dtype} rows; it holds {', '.join(ELEMENT_BYTES)}"

    def fbgemm_gaps(self, caches: Sequence[Cache]) -> list[str]:
        mixed = len({part.tier.memory for cache in caches for part in cache.parts}) > 1
        gaps = {"one L1 for tables in DRAM and on the drive": mixed}
        return super().fbgemm_gaps(caches) + applying(gaps)

    def own_gaps(self, caches: Sequence[Cache]) -> list[str]:
        scheme, depth = self.scheme, self.storage.queue_depth or 0
        return applying(
            {
                f"the {scheme.policy} policy": scheme.knows_future,
                f"a prefetcher that is spelled {scheme.prefetch.name}": not scheme.prefetch.spelled,
                "an admission filter": scheme.admit_after > 1,
                "a warm start": scheme.warm_start,
                "tables in DRAM behind L1": any(cache.table_bytes("dram") for cache in caches),
                f"more than {MAX_READ_THREADS:,} reads in flight": depth > MAX_READ_THREADS,
            }
        )

    def warnings(self, caches: Sequence[Cache]) -> Iterator[str]:
        if self.storage.shards > 1 and not any(cache.replayed_rows for cache in caches):
            yield (
                "--shards changes no prediction for ssdcache, whose shards share its reader "
                "threads."
            )

    def memory(self, cache: Cache, peaks: Peaks) -> dict[str, Components]:
        rows, size, on_drive = cache.cache_rows, cache.row_bytes, cache.rows_on_drive
        blocks = on_drive * min(size / StoreSettings.block_bytes, 1)
        return {
            "hbm": {
                "l1_bytes": rows * size,
                "tags_bytes": (rows + peaks.pad_rows) * TAG_BYTES,
                "pad_bytes": peaks.pad_rows * size,
            },
            "dram": {
                "l2_bytes": cache.l2_bytes,
                "dram_tables_bytes": cache.table_bytes("dram"),
                # One memtable fills while another is flushed.
                "memtables_bytes": 2 * _write_buffer_bytes(on_drive * size) * cache.writes_to_drive,
                "index_and_filter_bytes": round(
                    blocks * _INDEX_BYTES_PER_BLOCK + on_drive * _FILTER_BYTES_PER_ROW
                ),
            },
        }

    def io(self, cache: Cache, device: Device) -> Io:
        """A profile says what it says. A class of drive knows nothing of threads and stores."""
        size = self.store_bytes(cache)
        settings = self.store_settings(size)
        own_depth = settings.read_threads if device.is_class or device.serial_read_us else None
        amplification = by_size(_AMPLIFICATION, size / settings.write_buffer_bytes)
        # A log does not show the amplification, so that stays what it is for a class.
        if not device.is_class and (device.write_amplification or not device.measured):
            # Calibration measures a small store, and a larger one writes more.
            outgrown = device.calibrated and amplification > min(_AMPLIFICATION.values())
            amplification = max(device.write_amplification or 1, amplification * outgrown)
        return Io(
            reads_in_flight=self.storage.queue_depth or own_depth,
            write_amplification=amplification,
            space=PEAK_COPIES,
            # They spare few reads, and counting them is slower, so only a calibration is worth it.
            memtable_rows=rows_in_memtable(settings.write_buffer_bytes, cache.row_bytes)
            if device.row_bytes
            else 0,
        )

    def link_bandwidth(self, hardware: Hardware) -> int | None:
        """A profile describes the library on its host, where rows cross no link unless it says."""
        named = hardware.link or hardware.device.link_bandwidth
        return super().link_bandwidth(hardware) if hardware.device.is_class else named

    def store_settings(self, store_bytes: int) -> StoreSettings:
        storage = self.storage
        return StoreSettings(
            shards=storage.shards,
            read_threads=storage.read_threads or StoreSettings.read_threads,
            write_buffer_bytes=storage.write_buffer_bytes or _write_buffer_bytes(store_bytes),
        )

    def settings(self, cache: Cache, unit: Sequence[Cache]) -> CacheSettings:
        """FBGEMM's are rounded up, so that its cache is still large enough."""
        return CacheSettings(
            cache.rank,
            cache.table_names(),
            fbgemm={
                "cache_sets": -(-cache.cache_rows // WAYS),
                "l2_cache_size": -(-cache.l2_bytes // 2**30),
                "prefetch_pipeline": self.scheme.depth > 0,
                "ssd_cache_location": "EmbeddingLocation.DEVICE",
            },
            library={
                "cache_rows": cache.cache_rows,
                "l2_rows": cache.l2_rows,
                "policy": self.scheme.policy,
                "prefetch": self.scheme.prefetch.name,
                "lookahead": self.scheme.depth,
                "read_threads": self.storage.queue_depth or StoreSettings.read_threads,
            },
        )


def _write_buffer_bytes(store_bytes: int) -> int:
    """Real tables dwarf a memtable. One that held a whole small trace would spare the drive."""
    return min(max(store_bytes // 32, _SMALLEST_WRITE_BUFFER), StoreSettings.write_buffer_bytes)


STACK = Ssdcache
