"""Real rows, a real RocksDB and real clocks."""
