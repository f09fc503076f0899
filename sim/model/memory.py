"""Memory by component, for one rank, beside what FBGEMM would allocate for the same setup."""

from collections.abc import Callable

from sim.config.setup import Setup
from sim.config.sizes import L2_OVERHEAD_BYTES, table_rows
from sim.config.tiers import Tier
from sim.traces.trace import Trace
from ssdcache.rows.shape import TAG_BYTES
from ssdcache.store.settings import StoreSettings

# Index and filter blocks, with 4 KiB blocks and 10 bloom bits: about 4 MiB for 2^20 rows of 512 B.
_INDEX_BYTES_PER_BLOCK, _FILTER_BYTES_PER_ROW = 22, 1.25
_SMALLEST_WRITE_BUFFER = 2**18
_FBGEMM_MEMTABLE_BYTES = 2**31

Components = dict[str, int]


def write_buffer_bytes(store_bytes: int) -> int:
    """Real tables dwarf a memtable. One that held a whole small trace would spare the drive."""
    return min(max(store_bytes // 32, _SMALLEST_WRITE_BUFFER), StoreSettings.write_buffer_bytes)


def table_bytes(trace: Trace, setup: Setup, where: Callable[[Tier], bool]) -> int:
    """What the tables of such tiers take, each at its own width."""
    tables = zip(table_rows(trace), setup.table_row_bytes, setup.cache.tiers, strict=True)
    return sum(rows * row_bytes for rows, row_bytes, tier in tables if where(tier))


def stored_rows(trace: Trace, setup: Setup, where: Callable[[Tier], bool]) -> int:
    tables = zip(table_rows(trace), setup.cache.tiers, strict=True)
    return sum(rows for rows, tier in tables if where(tier))


def hbm(trace: Trace, setup: Setup, pad_rows: int) -> Components:
    cache_rows = setup.cache.cache_rows * any(tier.cached for tier in setup.cache.tiers)
    return {
        "l1_bytes": cache_rows * setup.shape.row_bytes,
        "tags_bytes": (cache_rows + pad_rows) * TAG_BYTES,
        "pad_bytes": pad_rows * setup.shape.row_bytes,
        "hbm_tables_bytes": table_bytes(trace, setup, lambda tier: tier.memory == "hbm"),
    }


def dram(trace: Trace, setup: Setup) -> Components:
    on_drive = stored_rows(trace, setup, lambda tier: tier.on_drive)
    blocks = on_drive * min(setup.shape.row_bytes / StoreSettings.block_bytes, 1)
    # One memtable fills while another is flushed.
    memtables = 2 * write_buffer_bytes(on_drive * setup.shape.row_bytes)
    return {
        "l2_bytes": setup.cache.l2_rows * (setup.shape.row_bytes + L2_OVERHEAD_BYTES),
        "dram_tables_bytes": table_bytes(trace, setup, lambda tier: tier.memory == "dram"),
        "memtables_bytes": memtables * setup.cache.writes_to_drive,
        "index_and_filter_bytes": round(
            blocks * _INDEX_BYTES_PER_BLOCK + on_drive * _FILTER_BYTES_PER_ROW
        ),
    }


def fbgemm(setup: Setup, most_lookups: int) -> Components:
    """Its pad has a row for every lookup, and its two eviction buffers are each as large as L1."""
    cache, row_bytes = setup.cache, setup.shape.row_bytes
    return {
        "l1_bytes": cache.cache_rows * row_bytes,
        "tags_bytes": cache.cache_rows * (TAG_BYTES if cache.prefetch.depth else TAG_BYTES - 4),
        "pad_bytes": (cache.prefetch.depth + 1) * most_lookups * row_bytes,
        "eviction_buffers_bytes": 2 * cache.cache_rows * row_bytes,
        "l2_bytes": fbgemm_l2_gib(setup) * 2**30,
        "memtables_bytes": _FBGEMM_MEMTABLE_BYTES,
    }


def fbgemm_l2_gib(setup: Setup) -> int:
    return -(-setup.cache.l2_rows * (setup.shape.row_bytes + L2_OVERHEAD_BYTES) // 2**30)
