"""The shared workloads, and the one table that a benchmark run ends with.

A benchmark reports a figure and its target. The run fails if a target is missed by more than noise.
"""

import subprocess
from pathlib import Path

import pytest
from rich.console import Console
from rich.table import Table

import sim

ROOT = Path(__file__).parents[1]
RELEASE = "474260f"
# Two runs of one ratio of times differ by about this much on a shared virtual machine.
NOISE = 0.15
_ROWS = []


@pytest.fixture
def report():
    def add(what, ours, peer, ratio, *, at_least=None, at_most=None, unit="s", noise=NOISE):
        target, met = "", ""
        if at_least is not None or at_most is not None:
            target = f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}"
            shortfall = 1 - ratio / at_least if at_least is not None else ratio / at_most - 1
            met = "yes" if shortfall <= 0 else "within noise" if shortfall <= noise else "MISSED"
        ours, peer = ("" if value is None else f"{value:,.4g} {unit}" for value in (ours, peer))
        _ROWS.append([what, ours, peer, "" if ratio is None else f"{ratio:.3g}", target, met])

    return add


@pytest.fixture(scope="session")
def big_parquet(tmp_path_factory):
    """MLPerf's 26 heights, Zipf 1.05, 100 steps of 8,192 samples."""
    path = tmp_path_factory.mktemp("workload") / "dlrm.parquet"
    sim.generate(path, steps=100, batch_size=8192)
    return path


@pytest.fixture(scope="session")
def big_trace(big_parquet):
    return sim.read_trace(big_parquet)


@pytest.fixture(scope="session")
def big_stream(big_trace, tmp_path_factory):
    """The same, deduplicated step by step, as an oracleGeneral file: libCacheSim's best case."""
    path = tmp_path_factory.mktemp("stream") / "trace.oracleGeneral"
    sim.convert(big_trace, path, to="oracle-general")
    return path


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The first release's source, from this clone's history."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder


def pytest_sessionfinish(session):
    if any(row[-1] == "MISSED" for row in _ROWS):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    table = Table("What", "Ours", "Peer or limit", "Ratio", "Target", "Met", box=None)
    for row in _ROWS:
        table.add_row(*row)
    console = Console(width=160, color_system=None, markup=False)
    with console.capture() as captured:
        console.print(table)
    terminalreporter.write(captured.get())
