import subprocess
import sys

import pytest

CHECK = """
import gc
import runpy

from numba.core.dispatcher import Dispatcher

from sim.cli.main import run


def signatures():
    return {each: each.signatures for each in gc.get_objects() if type(each) in KERNEL}


KERNEL = Dispatcher.__subclasses__()
runpy.run_module("sim.cli.precompile", run_name="__main__")
before = {kernel: own for kernel, own in signatures().items() if own}
assert run(["demo", "--step-time", "0ms"]) == 0
after = signatures()
assert len(before) >= 8 and all(after[kernel] == own for kernel, own in before.items())
"""


@pytest.mark.exhaustive
def test_the_demo_needs_its_kernels_in_no_other_form():
    subprocess.run([sys.executable, "-c", CHECK], check=True, stdout=subprocess.DEVNULL)
