"""The shared workloads, the tables that a run ends with, and the one reason for which it fails."""

import json
from pathlib import Path

import pytest
from rich.console import Console
from rich.table import Table

import sim
from bench import published
from bench.measuring import figure

_PAGE, _MACHINE = published.text(), published.this_machine()
_results = {}
_ratios = {}  # against outside peers: each with the least that passes


@pytest.fixture
def report(request):
    """Takes the first cell of a row in the manual, and then its last cells."""

    def add(what, *cells):
        assert what in published.figures(_PAGE), f"the manual needs a row {what!r}"
        is_long = request.node.get_closest_marker("long")
        _results[published.LONG_MACHINE if is_long else published.MACHINE] = [_MACHINE]
        _results[what] = list(cells)

    return add


@pytest.fixture
def compare(report):
    """Reports our time and an outside peer's. The run fails if their ratio has clearly fallen."""

    def add(what, ours, peer, unit="s"):
        report(what, figure(ours, unit), figure(peer, unit), figure(peer / ours))
        _ratios[what] = peer / ours, published.least_ratio(_PAGE, what, _MACHINE)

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
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


def pytest_sessionfinish(session):
    if _results:
        path = session.config.rootpath / published.RESULTS
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(_results, indent=1))
    if any(ratio < least for ratio, least in _ratios.values()):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    rows = published.figures(_PAGE)
    measured = Table("What", "Measured", "Published", "Fails below", "", box=None)
    for what, cells in _results.items():
        ratio, least = _ratios.get(what, (0, 0))
        check = figure(least) if least else "", "FELL" if ratio < least else ""
        measured.add_row(what, "; ".join(cells), rows[what][-1], *check)
    hoped = Table("Ambitions, which fail no run", "Measured", "Ambition", box=None)
    for what, [ambition] in published.ambitions(_PAGE).items():
        if what in _results:
            hoped.add_row(what, _results[what][-1], ambition)
    console = Console(width=180, color_system=None, markup=False)
    with console.capture() as captured:
        console.print(measured, "", hoped)
    terminalreporter.write(captured.get())
