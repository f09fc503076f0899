"""The disk cache of compiled kernels, and numba code beside ours."""

import os
import shutil
import subprocess
import sys
import weakref
from collections import namedtuple
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

import sim
import ssdcache
from ssdcache.jit.decorators import kernel
from ssdcache.jit.methods import inline_methods
from ssdcache.planner.plan import new_row_list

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


def test_a_disk_cache_that_fails_only_costs_time(tmp_path):
    def probe(prelude=""):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", prelude + PROBE]
        return subprocess.check_output(command, env=environment, text=True).split()

    full = probe("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))")
    assert not list(tmp_path.rglob("*.nbc")) and probe() == full
    [code] = tmp_path.rglob("*.nbc")
    os.truncate(code, 100)
    assert probe() == full


def test_other_numba_code_keeps_its_own_named_tuples():
    sim.simulate(np.arange(9), policy="lru")
    box = namedtuple("Box", "size hit")(1, 2.0)
    assert numba.njit(lambda box: box.size + box.hit)(box) == 3


def test_two_classes_may_give_a_name_different_meanings():
    @inline_methods
    class Tank(NamedTuple):
        level: np.ndarray
        size: int

        def fill(self, value):
            self.level[0] = value + self.size

    sim.simulate(np.arange(9), policy="fbgemm")  # it has `fill` too, and its queues have `size()`
    tank = Tank(np.zeros(1), 2)
    numba.njit(lambda tank: tank.fill(5))(tank)
    assert tank.level[0] == 7


def test_a_view_from_a_method_costs_no_reference_counting(tmp_path, monkeypatch):
    # Code that is loaded from the disk cannot be inspected.
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    @kernel
    def total(rows):
        found = 0
        for row in rows.listed():
            found += row
        return found

    rows = new_row_list(4)
    rows.items[:], rows.length[0]["value"] = 7, 3
    assert total(rows) == 21
    assert "NRT_" not in total.inspect_llvm(total.signatures[0])


def test_a_view_that_other_numba_code_takes_keeps_its_array_alive():
    rows = new_row_list(4)
    items = weakref.ref(rows.items)
    view = numba.njit(lambda rows: rows.listed())(rows)
    del rows
    assert items() is not None
    del view
    assert items() is None
