"""The most that a real store's files take of its drive while it is trained."""

import json
import re
import time

import numpy as np

from ssdcache.rows.shape import RowShape
from ssdcache.store.store import Store


def peak_bytes(folder, settings, rows, dim, rewrites, in_turn=False):
    """Keys are uniform, or each comes once in every pass. Compaction is given time to keep up."""
    shape, random = RowShape(dim, "fp32", "sgd"), np.random.default_rng(0)
    batch = settings.write_buffer_bytes // shape.row_bytes // 2
    store = Store(folder, shape, 0, settings, False, log=False)
    [shard] = store.generation.shards
    store.load([(np.arange(rows), np.ones((rows, dim), np.float32))])
    loaded = {int(file.stem): file.stat().st_size for file in shard.folder.glob("*.sst")}
    busy = "mem-table-flush-pending", "num-running-flushes", "num-running-compactions"
    order = random.permutation(rows)
    for start in range(0, rewrites * rows, batch):
        turn = order.take(range(start, start + batch), mode="wrap")
        keys = np.unique(turn if in_turn else random.integers(0, rows, batch))
        store.write(keys, np.ones((len(keys), dim), np.float32))
        while any(map(shard.gauge, busy)):
            time.sleep(0.0005)
    store.close()
    return _peak(loaded, (folder / "shard-0" / "LOG").read_text())


def _peak(files, log):
    """RocksDB logs each file that it finishes or deletes. Polling the folder would miss peaks."""
    peak = 0
    for event in map(json.loads, re.findall(r"EVENT_LOG_v1 (.*table_file_.*)", log)):
        if event["event"] == "table_file_creation":
            files[event["file_number"]] = event["file_size"]
        else:
            files.pop(event["file_number"], None)
        peak = max(peak, sum(files.values()))
    return peak
