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
import pytest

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
TOY_POLICY = """
from typing import NamedTuple
from ssdcache.planner.policies.protocol import policy
{}
@policy
class Toy(NamedTuple):
    size: int

    def remembers(self, row):
        return ANSWER
"""
ASKING = """
import sys
from importlib import import_module
from ssdcache.jit.decorators import kernel
import ssdcache.planner.planner

@kernel
def ask(policy):
    return policy.remembers(0)

for name in sys.argv[1:]:
    hits = len(ask.stats.cache_hits)
    answer = ask(import_module(f"ssdcache.planner.policies.{name}").Toy(0))
    print(answer, "loaded" if len(ask.stats.cache_hits) > hits else "compiled", sep=":")
"""


@pytest.fixture
def in_a_copy(tmp_path):
    """Runs Python on a copy of the library in `tmp_path`, with a disk cache of its own."""
    shutil.copytree(
        Path(ssdcache.__file__).parent,
        tmp_path / "ssdcache",
        ignore=shutil.ignore_patterns("__pycache__"),
    )

    def run(*arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        ).split()

    return run


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_kernel_loads_from_disk_until_a_helper_in_another_file_changes(in_a_copy, tmp_path):
    value, loaded = in_a_copy("-c", PROBE)
    edit(tmp_path / "ssdcache/planner/policies/lru.py", "2 * AHEAD", "3 * AHEAD")
    assert loaded == "0" and in_a_copy("-c", PROBE) == [value, "1"]
    edit(tmp_path / "ssdcache/jit/hashing.py", "np.uint64(33)", "np.uint64(3)")
    assert in_a_copy("-c", PROBE)[0] != value


def test_an_edit_to_a_policy_recompiles_only_it_and_those_built_on_it(in_a_copy, tmp_path):
    policies = tmp_path / "ssdcache/planner/policies"
    toys = {
        "base": "ANSWER = 1",
        "built_on": "from ssdcache.planner.policies import (\n    base,\n)\nANSWER = base.ANSWER",
        "built_on_that": "from .built_on import ANSWER",
        "apart": "ANSWER = 5",
    }
    for name, line in toys.items():
        (policies / f"{name}.py").write_text(TOY_POLICY.format(line))
    (tmp_path / "asking.py").write_text(ASKING)
    assert in_a_copy("asking.py", *toys) == ["1:compiled"] * 3 + ["5:compiled"]
    edit(policies / "base.py", "ANSWER = 1", "ANSWER = 20")
    edit(policies / "fifo.py", "self.queue.rewind()", "pass")
    assert in_a_copy("asking.py", *toys) == ["20:compiled"] * 3 + ["5:loaded"]
    (policies / "base.py").unlink()
    assert in_a_copy("asking.py", "apart") == ["5:loaded"]


@pytest.mark.exhaustive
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
