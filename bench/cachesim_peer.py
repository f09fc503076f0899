"""libCacheSim, at its best."""

import libcachesim

POLICIES = {
    "lru": "LRU",
    "fifo": "FIFO",
    "clock": "Clock",
    "sieve": "Sieve",
    "s3fifo": "S3FIFO",
    "arc": "ARC",
    "lfu": "LFU",
    "belady": "Belady",
}


def miss_ratio(path, policy, rows):
    parameters = libcachesim.ReaderInitParam(ignore_obj_size=True)
    kind = libcachesim.TraceType.ORACLE_GENERAL_TRACE
    reader = libcachesim.TraceReader(str(path), kind, parameters)
    # A hash table that never has to grow, and is no larger than that takes.
    cache = getattr(libcachesim, POLICIES[policy])(rows, hashpower=rows.bit_length() + 1)
    return cache.process_trace(reader)[0]
