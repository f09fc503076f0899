"""What the live cache is measured against. All get the same store settings as it does."""

import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import rocksdict

from ssdcache.store.options import read_options, rocksdb_options

DIM = 128


def preloaded(folder, keys, settings):
    options = rocksdb_options(settings, statistics=True)
    options.create_if_missing(True)
    db = rocksdict.Rdict(str(folder), options)
    writer = rocksdict.SstFileWriter(options)
    writer.open(str(folder / "load.sst"))
    row = bytes(4 * DIM)
    for key in as_bytes(np.sort(keys)):
        writer[key] = row
    writer.finish()
    moving = rocksdict.IngestExternalFileOptions()
    moving.set_move_files(True)
    db.ingest_external_file([str(folder / "load.sst")], moving)
    without_log = rocksdict.WriteOptions()
    without_log.disable_wal = True
    db.set_write_options(without_log)
    db.set_read_options(read_options(settings))
    return db, without_log


def as_bytes(keys):
    return keys.astype(">i8").view("V8").tolist()


def obvious(folder, steps, cache_rows, settings):
    """`np.unique`, an `OrderedDict`, and one rocksdict call for each row."""
    db, _ = preloaded(folder, np.unique(np.concatenate(steps)), settings)
    gradients = np.full((len(steps[0]), DIM), 1e-3, np.float32)
    cache = OrderedDict()
    started = time.perf_counter()
    for keys in steps:
        distinct, inverse = np.unique(keys, return_inverse=True)
        wanted = distinct.tolist()
        for key in wanted:
            if key in cache:
                cache.move_to_end(key)
        for key in wanted:
            if key not in cache:
                cache[key] = np.frombuffer(db[key.to_bytes(8, "big")], np.float32).copy()
                if len(cache) > cache_rows:
                    victim, row = cache.popitem(last=False)
                    db[victim.to_bytes(8, "big")] = row.tobytes()
        rows = np.stack([cache[key] for key in wanted])
        assert len(rows[inverse]) == len(keys)
        np.subtract.at(rows, inverse, 0.01 * gradients)
        for key, row in zip(wanted, rows, strict=True):
            cache[key][:] = row
    for key, row in cache.items():
        db[key.to_bytes(8, "big")] = row.tobytes()
    db.flush()
    elapsed = time.perf_counter() - started
    db.close()
    return elapsed


def lru_traffic(steps, cache_rows):
    """The sorted keys that each step reads and writes, then those that the closing flush writes."""
    cache, traffic = OrderedDict(), []
    for keys in steps:
        wanted = list(dict.fromkeys(keys.tolist()))
        reads = [key for key in wanted if key not in cache]
        for key in wanted:
            cache[key] = None
            cache.move_to_end(key)
        writes = [cache.popitem(last=False)[0] for _ in range(len(cache) - cache_rows)]
        traffic.append((np.sort(np.array(reads, np.int64)), np.sort(np.array(writes, np.int64))))
    return [*traffic, (np.zeros(0, np.int64), np.sort(list(cache)))]


def get(db, keys):
    return len(np.frombuffer(b"".join(db.get(as_bytes(keys))), np.float32)) // DIM


def read_us_per_row(db, steps, threads):
    """Each step's distinct keys are sorted beforehand, and shared among the threads."""
    shares = [np.array_split(np.unique(keys), threads) for keys in steps]
    with ThreadPoolExecutor(threads) as readers:
        started = time.perf_counter()
        rows = sum(sum(readers.map(partial(get, db), chunks)) for chunks in shares)
        return 1e6 * (time.perf_counter() - started) / rows


def limit(folder, traffic, settings):
    """Only the reads, the writes and the flush: batched, sorted, and from and to numpy."""
    db, without_log = preloaded(
        folder, np.unique(np.concatenate([reads for reads, _ in traffic])), settings
    )
    rows = np.ones((max(len(writes) for _, writes in traffic), DIM), np.float32)

    started = time.perf_counter()
    with ThreadPoolExecutor(settings.read_threads) as readers:
        for reads, writes in traffic:
            chunks = [reads[at : at + 1024] for at in range(0, len(reads), 1024)]
            assert sum(readers.map(partial(get, db), chunks)) == len(reads)
            for at in range(0, len(writes), 1024):
                keys, batch = writes[at : at + 1024], rocksdict.WriteBatch(raw_mode=True)
                values = rows[at : at + len(keys)].view(f"V{4 * DIM}").ravel().tolist()
                for key, value in zip(as_bytes(keys), values, strict=True):
                    batch.put(key, value)
                db.write(batch, without_log)
    db.flush()
    elapsed = time.perf_counter() - started
    db.close()
    return elapsed
