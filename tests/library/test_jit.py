"""The disk cache of compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ssdcache

PROBE = """
import numpy as np
from ssdcache.rows import codec
from ssdcache.rows.shape import RowShape
print(codec.initial_rows(RowShape(1), 0, np.arange(1)).item())
print(len(codec._draw_weights.stats.cache_hits))
"""


def test_a_kernel_loads_from_disk_until_a_helper_in_another_file_changes(tmp_path):
    shutil.copytree(
        Path(ssdcache.__file__).parent,
        tmp_path / "ssdcache",
        ignore=shutil.ignore_patterns("__pycache__"),
    )

    def probe():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
        return subprocess.check_output(
            [sys.executable, "-c", PROBE], cwd=tmp_path, env=environment, text=True
        ).split()

    value, loaded = probe()
    assert loaded == "0" and probe() == [value, "1"]
    helper = tmp_path / "ssdcache" / "jit" / "hashing.py"
    helper.write_text(helper.read_text().replace("np.uint64(33)", "np.uint64(3)"))
    assert probe()[0] != value
