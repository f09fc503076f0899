import json
import os
import shutil
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.exhaustive import EXHAUSTIVE

ROOT = Path(__file__).parent.parent
# Set before numba is imported. Checked kernels get a disk cache of their own, since numba would
# not tell them from unchecked ones.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / "build" / "checked-kernels")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)  # after `-k`, so that a case which is asked for by name runs
def pytest_collection_modifyitems(config, items):
    if EXHAUSTIVE:
        return
    kept, left_out, cases = [], [], defaultdict(count)
    for item in items:
        marker = item.get_closest_marker("exhaustive")
        every = marker.kwargs.get("every") if marker else 1
        (kept if every and next(cases[item.function]) % every == 0 else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        assert not os.environ.get("CI"), "CI must have the public data sets in ../shared/data"
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def program():
    """Finds a system program. Only CI, which installs them, insists."""

    def find(name):
        if not shutil.which(name) and not os.environ.get("CI"):
            pytest.skip(f"{name} is not installed")
        assert shutil.which(name), f"CI must install {name}"
        return shutil.which(name)

    return find


@pytest.fixture
def idle_machine(monkeypatch):
    """A replay blames nothing on a busy machine, and the other tests keep this one busy."""
    monkeypatch.setattr("sim.support.others_cpu._BUSY_CORES", float("inf"))


class Cli:
    """Runs the command line in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        from sim.cli.main import run

        code = run([str(argument) for argument in arguments])
        self.out, self.err = self._capsys.readouterr()
        assert code == status, self.err
        return " ".join(self.out.split())

    def json(self, *arguments, status=0):
        self(*arguments, "--json", status=status)
        return json.loads(self.out, parse_constant=pytest.fail)

    def refused(self, *arguments):
        """The message of a command that exits 2, having printed nothing else."""
        assert self(*arguments, status=2) == ""
        assert len(self.err.splitlines()) == 1
        return self.err


@pytest.fixture
def cli(capsys):
    return Cli(capsys)
