"""The room that we give a store, against the real RocksDB."""

import numpy as np
import pytest

import sim
from ssdcache.store.settings import FbgemmStoreSettings, StoreSettings
from tests.support.store_space import peak_bytes


@pytest.mark.parametrize(
    ("stack", "settings", "gib", "memtables", "dim"),
    [
        ("ssdcache", StoreSettings, 2, 32, 512),
        ("ssdcache", StoreSettings, 2, 32, 16),
        ("torchrec-ssd", FbgemmStoreSettings, 32, 64, 512),
    ],
)
def test_a_store_fits_at_its_peak(tmp_path, stack, settings, gib, memtables, dim):
    """The real store and its memtables are smaller than the declared ones, by the same factor."""
    memtable = 2**17 if dim > 16 else 2**16
    rows, declared = memtables * memtable // (4 * dim), gib * 2**30 // (4 * dim)
    trace = sim.read_trace(np.arange(100), batch_size=10, table_rows=[declared])
    [run] = sim.simulate(trace, stack=stack, dim=dim, cache=64).runs
    allowed = run.caches[0].store_bytes * rows / declared
    small = settings(write_buffer_bytes=memtable, direct_io=False, read_threads=1)
    assert allowed / 2 < peak_bytes(tmp_path, small, rows, dim, 8, in_turn=True) <= allowed
