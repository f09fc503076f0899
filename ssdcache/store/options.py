"""From our settings to RocksDB's. Compaction is set up as in FBGEMM, so that wear is comparable."""

import os
from pathlib import Path
from typing import Any

import rocksdict

from ssdcache.store.settings import MIN_WRITE_BUFFER_BYTES, StoreSettings

_OPEN_FILES = 512


def rocksdb_options(settings: StoreSettings, *, statistics: bool) -> rocksdict.Options:
    """One object serves all shards, which makes them share a block cache and their statistics."""
    # Outside raw mode rocksdict would unpickle what it reads.
    options = rocksdict.Options(raw_mode=True)
    # With this on, a database that lost its CURRENT file is silently replaced by an empty one.
    options.create_if_missing(False)
    options.set_keep_log_file_num(2)
    options.set_max_open_files(_OPEN_FILES // settings.shards)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_use_direct_reads(settings.direct_io)
    options.set_use_direct_io_for_flush_and_compaction(settings.direct_io)
    options.set_block_based_table_factory(_table_options(settings))

    per_shard = settings.write_buffer_bytes // settings.shards
    options.set_write_buffer_size(max(per_shard, MIN_WRITE_BUFFER_BYTES))
    options.set_max_write_buffer_number(4)
    options.set_min_write_buffer_number_to_merge(settings._memtables_per_flush)
    options.set_optimize_filters_for_hits(not settings._filters_oldest_run)
    options.set_allow_concurrent_memtable_write(False)
    options.set_memtable_prefix_bloom_ratio(0.05)
    options.set_memtable_whole_key_filtering(True)

    universal = rocksdict.UniversalCompactOptions()
    universal.size_ratio = 10
    universal.min_merge_width = 2
    universal.max_size_amplification_percent = 400
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_universal_compaction_options(universal)
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_level_zero_slowdown_writes_trigger(32)
    options.set_level_zero_stop_writes_trigger(64)
    options.set_max_background_jobs(2 * settings.shards)
    if statistics:
        options.enable_statistics()
    return options


def set_recovery(options: rocksdict.Options, *, logs_checked: bool) -> None:
    """Stopping at the first damage in a log is safe only once its flushed part is known whole.

    The stricter mode accepts a torn last record, but not the zeroes that a power cut can leave.
    """
    modes = rocksdict.DBRecoveryMode
    options.set_wal_recovery_mode(
        modes.point_in_time() if logs_checked else modes.tolerate_corrupted_tail_records()
    )


def read_options(settings: StoreSettings) -> Any:
    options: Any = rocksdict.ReadOptions()  # its stubs are wrong
    options.fill_cache(settings.block_cache_bytes > 0)
    return options


def verifying_options() -> Any:
    options: Any = rocksdict.ReadOptions()
    options.fill_cache(False)
    options.set_readahead_size(2**20)
    return options


def write_options(*, log: bool) -> Any:
    options: Any = rocksdict.WriteOptions()
    options.disable_wal = not log
    # A stalled write would hold the GIL, and freeze every Python thread. This makes it fail.
    options.no_slowdown = True
    return options


def opens_for_direct_io(file: Path) -> bool:
    try:
        os.close(os.open(file, os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    return True


def _table_options(settings: StoreSettings) -> rocksdict.BlockBasedOptions:
    table = rocksdict.BlockBasedOptions()
    table.set_block_size(settings.block_bytes)
    if settings.bloom_bits:
        table.set_bloom_filter(settings.bloom_bits, False)
    if settings.block_cache_bytes:
        table.set_block_cache(rocksdict.Cache(settings.block_cache_bytes))
    else:
        table.disable_cache()
    return table
