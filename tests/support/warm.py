"""Importing this starts numba, but not RocksDB, so that processes forked from here start fast."""

import numpy as np

from ssdcache.rows.codec import initial_rows
from ssdcache.rows.shape import RowShape
from tests.support import faults  # noqa: F401

initial_rows(RowShape(1), 0, np.arange(1))
