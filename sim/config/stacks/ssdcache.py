"""This library: one cache for each rank, with the optimizer's state in its rows."""

import math
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from sim.config.cache import Cache, Part
from sim.config.device import Device
from sim.config.sharing import WAYS
from sim.config.sizes import TableShape
from sim.config.stacks.stack import Choices, Components, Io, Peaks, Stack, by_size
from sim.config.stacks.torchrec import MEMTABLES_BYTES, tag_bytes
from ssdcache.rows.shape import ELEMENT_BYTES, TAG_BYTES
from ssdcache.store.settings import StoreSettings

# Two links, a hash chain and the key for each row of an LRU in host memory.
_L2_OVERHEAD_BYTES = 32
# Index and filter blocks, with 4 KiB blocks and 10 bloom bits: about 4 MiB for 2^20 rows of 512 B.
_INDEX_BYTES_PER_BLOCK, _FILTER_BYTES_PER_ROW = 22, 1.25
_SMALLEST_WRITE_BUFFER = 2**18
# Measured with uniform keys, by the store's size in memtables.
_AMPLIFICATION = {32.0: 3.1, 256.0: 5.0, 2048.0: 9.1}
# Compaction rewrites a store, so it needs as much room again.
_SPACE = 2


class Ssdcache(Stack):
    name = "ssdcache"
    basis = "Memory is computed, and write amplification is assumed from tests of the store."
    ignores = ("io_uring", "backward_time")

    def row_bytes(self, shape: TableShape, optimizer: str) -> int:
        return shape.bytes_with_state(optimizer)

    def cache_key(self, shape: TableShape, choices: Choices) -> Hashable:
        return None

    def rows_at(self, factor: Decimal, cache: Cache, job: Sequence[Cache]) -> int:
        return max(int(factor * sum(each.height for each in job) / len(job)), 1)

    def l2_row_bytes(self, row_bytes: int) -> int:
        return row_bytes + _L2_OVERHEAD_BYTES

    def l2_rows(self, size_bytes: int, row_bytes: int) -> int:
        """`--l2` counts the rows alone, as `--cache` does."""
        return size_bytes // row_bytes

    def refusals(self, parts: Sequence[Part], choices: Choices) -> Iterator[str]:
        if choices.policy not in self.policies:
            yield f"has no policy {choices.policy}, which is that of --stack torchrec-uvm"
        for dtype in sorted({part.shape.dtype for part in parts} - ELEMENT_BYTES.keys()):
            yield f"has no {dtype} rows; it holds {', '.join(ELEMENT_BYTES)}"

    def gaps(self, caches: Sequence[Cache], choices: Choices) -> list[str]:
        mixed = len({part.tier.memory for cache in caches for part in cache.parts}) > 1
        return (
            super().gaps(caches, choices) + ["one L1 for tables in DRAM and on the drive"] * mixed
        )

    def warnings(self, caches: Sequence[Cache], choices: Choices) -> Iterator[str]:
        if choices.run.shards > 1 and choices.store.size_bytes is None:
            yield (
                "--shards changes no prediction for ssdcache, whose shards share its reader "
                "threads."
            )

    def memory(self, cache: Cache, choices: Choices, peaks: Peaks) -> dict[str, Components]:
        rows, size, on_drive = cache.cache_rows, cache.row_bytes, cache.rows_on_drive
        blocks = on_drive * min(size / StoreSettings.block_bytes, 1)
        depth = choices.prefetch.depth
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
            # What FBGEMM's SSD class would allocate for this one cache, in either memory.
            "fbgemm": {
                "l1_bytes": rows * size,
                "tags_bytes": rows * tag_bytes(choices),
                "pad_bytes": (depth + 1) * peaks.lookups * size,
                "eviction_buffers_bytes": 2 * rows * size,
                "l2_bytes": -(-cache.l2_bytes // 2**30) * 2**30,
                "memtables_bytes": MEMTABLES_BYTES,
            },
        }

    def io(self, cache: Cache, choices: Choices, device: Device) -> Io:
        """A profile says what it says. A class of drive knows nothing of threads and stores."""
        size = choices.store_bytes(cache)
        settings = self.store_settings(choices, size)
        own_depth = settings.read_threads if device.is_class or device.serial_read_us else None
        amplification = by_size(_AMPLIFICATION, size / settings.write_buffer_bytes)
        return Io(
            reads_in_flight=choices.run.queue_depth or own_depth,
            write_amplification=amplification
            if device.is_class
            else device.write_amplification or 1,
            space=_SPACE,
        )

    def store_settings(self, choices: Choices, store_bytes: int) -> StoreSettings:
        tuning = choices.store
        return StoreSettings(
            shards=choices.run.shards,
            read_threads=tuning.read_threads or StoreSettings.read_threads,
            write_buffer_bytes=tuning.write_buffer_bytes or _write_buffer_bytes(store_bytes),
        )

    def settings(self, cache: Cache, unit: Sequence[Cache], choices: Choices) -> dict[str, Any]:
        """For one FBGEMM cache. Each is rounded up, so that the cache is still large enough."""
        sets, l2_gib = -(-cache.cache_rows // WAYS), -(-cache.l2_bytes // 2**30)
        pipelined, load_factor = choices.prefetch.depth > 0, None
        heights = [each.height for each in unit if each.height]
        if cache.trace.declared_rows is not None and heights:
            # One factor serves all ranks, so the one with the fewest rows sets it.
            exact = (sets * WAYS + 0.5) / min(heights)
            scale = 10 ** (5 - math.floor(math.log10(exact)))
            load_factor = min(math.ceil(exact * scale) / scale, 1.0)
        shared = {"cache_sets": sets, "l2_cache_size": l2_gib, "prefetch_pipeline": pipelined}
        return {
            "fbgemm": shared | {"ssd_cache_location": "EmbeddingLocation.DEVICE"},
            "torchrec": shared
            | {
                "load_factor": load_factor,  # which only UVM tables obey
                "max_l1_cache_size": -(-sets * WAYS * cache.shape.weight_bytes // 2**20),
            },
        }


def _write_buffer_bytes(store_bytes: int) -> int:
    """Real tables dwarf a memtable. One that held a whole small trace would spare the drive."""
    return min(max(store_bytes // 32, _SMALLEST_WRITE_BUFFER), StoreSettings.write_buffer_bytes)


STACK = Ssdcache()
