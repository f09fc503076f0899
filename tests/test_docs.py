"""The manual's examples run, and its tables name what exists."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import sim
from sim.config.device import find_device
from sim.traces.tables import read_tables_file
from ssdcache.stats.metrics import METRICS
from tests.support.traces import SSDCACHE

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
}


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "sh|python")))
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(page, "sh|python"):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            cli(*shlex.split(line, comments=True)[1:])


def test_the_toml_examples_load(tmp_path):
    for page, load in (("traces.md", read_tables_file), ("models.md", find_device)):
        (tmp_path / "example.toml").write_text(blocks(page, "toml")[0][1])
        assert load(tmp_path / "example.toml")


def test_a_new_policy_is_one_file_and_one_line(tmp_path):
    for package in ("ssdcache", "sim"):
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    (tmp_path / "ssdcache/planner/policies/lifo.py").write_text(blocks("extending.md", "py")[0][1])
    registry = tmp_path / "ssdcache/planner/policies/__init__.py"
    registry.write_text(
        registry.read_text().replace('PolicySpec("lru"),', 'PolicySpec("lru"), PolicySpec("lifo"),')
    )
    sim.convert(np.array([1, 2, 3, 1, 2, 3]), tmp_path / "cycle.npz", batch_size=1)
    flags = ["--policy", "lifo", "--cache", "2", "--prefetch", "none", "--warmup", "0"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    report = subprocess.check_output(
        [*SSDCACHE, "simulate", "cycle.npz", *flags], cwd=tmp_path, env=environment, text=True
    )
    assert "5 in 6 steps" in report


def test_every_metric_and_total_is_documented():
    page = PAGES["metrics.md"]
    for metric in METRICS.values():
        assert re.search(
            rf"^\| `{metric.name}` \|.*\| {re.escape(metric.meaning)} \|$", page, re.MULTILINE
        )
    [run] = sim.replay(np.arange(10), step_time="0ms").runs
    names = {re.sub("_(p99|low|high)$", "", name) for name in run.totals} - {"steps"}
    assert [name for name in names if f"`{name}`" not in page] == []
