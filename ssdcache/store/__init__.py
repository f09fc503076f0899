"""Rows on a drive, in RocksDB."""
