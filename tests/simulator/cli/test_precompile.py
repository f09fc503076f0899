import os
import subprocess
import sys

import pytest

from sim.cli.demo import prepared_demo
from sim.cli.precompile import rows_are_compiled
from sim.support.progress import silent

CHECK = """
import gc
import runpy

from numba.core.dispatcher import Dispatcher

from sim.cli.main import run


def signatures():
    return {each: each.signatures for each in gc.get_objects() if type(each) in KERNEL}


KERNEL = Dispatcher.__subclasses__()
runpy.run_module("sim.cli.precompile", run_name="__main__")["rows_are_compiled"]()
before = {kernel: own for kernel, own in signatures().items() if own}
assert run(["demo", "--step-time", "0ms"]) == 0
after = signatures()
assert len(before) >= 8 and all(after[kernel] == own for kernel, own in before.items())
"""


@pytest.mark.exhaustive
def test_the_demo_needs_its_kernels_in_no_other_form():
    subprocess.run([sys.executable, "-c", CHECK], check=True, stdout=subprocess.DEVNULL)


def test_a_new_process_knows_whether_the_kernels_are_on_disk(tmp_path):
    ask = "from sim.cli.precompile import rows_are_compiled; print(rows_are_compiled())"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    answers = [subprocess.check_output([sys.executable, "-c", ask], env=env) for _ in range(2)]
    assert answers == [b"False\n", b"True\n"]


def test_a_compiled_demo_starts_no_process_and_simulates_nothing_more(monkeypatch):
    rows_are_compiled()
    monkeypatch.setattr("sim.cli.demo.Popen", None)
    monkeypatch.setattr("sim.api.simulate", None)
    assert prepared_demo(None, silent).steps == 120
