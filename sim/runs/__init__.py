"""One configuration of the cache on one trace: its setup, its counters and its summary."""
