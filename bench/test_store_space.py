"""The peak size of a real store, which sets the room that `simulate` gives one."""

import pytest

from ssdcache.store.settings import FbgemmStoreSettings, StoreSettings
from tests.support.store_space import peak_bytes

pytestmark = pytest.mark.long
DIM = 1024  # so wide that keys take next to no room
MEMTABLES = (12, 24, 32, 48, 64, 96, 180, 256)


@pytest.mark.parametrize(
    ("what", "settings"),
    [("With our settings", StoreSettings), ("With FBGEMM's settings", FbgemmStoreSettings)],
)
def test_peak_size(report, tmp_path_factory, what, settings):
    def copies(memtables, in_turn):
        memtable = max(2**17, 2**23 // memtables)
        rows = memtables * memtable // (4 * DIM)
        small = settings(write_buffer_bytes=memtable, direct_io=False, read_threads=1)
        folder = tmp_path_factory.mktemp("store")
        return peak_bytes(folder, small, rows, DIM, 14, in_turn) / (rows * 4 * DIM)

    found = ([copies(each, in_turn) for each in MEMTABLES] for in_turn in (False, True))
    report(what, *(f"{min(each):.1f} to {max(each):.1f}" for each in found))
