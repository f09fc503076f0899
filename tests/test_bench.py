"""`make bench` fails when a ratio has clearly fallen, and only then. Nothing is timed here."""

import json
import os
import re
import subprocess
import sys

import pytest

from bench import published

PAGE = published.text()
WHAT = "A prepared trace, `fbgemm`"
RATIO = float(published.figures(PAGE)[WHAT][-1])


@pytest.mark.parametrize(("share", "status"), [(0.7, 0), (0.3, 1)])
def test_a_run_fails_only_well_below_the_published_ratio(tmp_path, share, status):
    (tmp_path / "test_it.py").write_text(
        f"def test_it(compare): compare({WHAT!r}, 2, {2 * share * RATIO})"
    )
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "bench.conftest"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(published.ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, "FELL" in ran.stdout) == (status, bool(status))
    assert "1 passed" in ran.stdout and "Ambitions" in ran.stdout
    page = published.rewritten(PAGE, json.loads((tmp_path / published.RESULTS).read_text()))
    ours, _, ratio = published.figures(page)[WHAT]
    assert ours == "2.00 s" and float(ratio) == pytest.approx(share * RATIO, rel=0.01)
    assert published.ambitions(page) == published.ambitions(PAGE)


def test_the_check_is_closer_on_the_machine_that_was_published():
    page = published.rewritten(PAGE, {published.MACHINE: ["ours"], WHAT: ["6"]})
    assert [published.least_ratio(page, WHAT, each) for each in ("ours", "another")] == [4, 2]


def test_each_figure_has_one_row_and_each_ambition_a_figure():
    rows, _, _ = PAGE.partition("\n## Ambitions\n")
    names = re.findall(r"^\| (.*?) \|.*\n(?!\|-)", rows, re.MULTILINE)
    assert len(names) == len(set(names)) and set(published.ambitions(PAGE)) < set(names)
