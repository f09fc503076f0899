"""The manual's examples run, and its tables name what exists."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import sim
from sim.config.device import find_device
from sim.search.prices import read_prices
from sim.tables import read_tables_file
from tests.support.doc_tables import rewritten_pages
from tests.support.traces import SSDCACHE

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
}


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "sh|python")))
def test_the_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks(page, "sh|python"):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            cli(*shlex.split(line, comments=True)[1:])


@pytest.mark.exhaustive
def test_the_ranking_is_what_its_command_prints(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [generate] = re.findall(r"^ssdcache (generate .*)", PAGES["README.md"], re.MULTILINE)
    cli(*generate.split())
    [(_, shown)] = (each for each in blocks("performance.md", "text") if "compare" in each[1])
    command, table = shown.removeprefix("$ ").split("\n", 1)
    cli(*command.split()[1:])
    assert command in PAGES["README.md"] and table.strip() == cli.out.split("\n\n")[1]
    speeds = re.findall(r"^(.+?)(?: \(baseline\))?  .*? (\S+%)", table, re.MULTILINE)
    quoted = re.findall(r"^\| `(.+)` \| .* \| (\S+%) \|$", PAGES["README.md"], re.MULTILINE)
    assert quoted and [line for line in speeds if line[0] in dict(quoted)] == quoted


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_toml_examples_load(tmp_path):
    for page, load in (
        ("traces.md", partial(read_tables_file, "--tables")),
        ("models.md", find_device),
        ("formats.md", lambda path: read_prices(str(path))),
    ):
        (tmp_path / "example.toml").write_text(blocks(page, "toml")[0][1])
        assert load(tmp_path / "example.toml")


@pytest.mark.exhaustive
def test_a_new_policy_is_one_file_and_one_line(tmp_path):
    for package in ("ssdcache", "sim"):
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    (tmp_path / "ssdcache/planner/policies/own.py").write_text(blocks("extending.md", "py")[0][1])
    registry = tmp_path / "ssdcache/planner/policies/__init__.py"
    registry.write_text(
        registry.read_text().replace('PolicySpec("lru"', 'PolicySpec("own"), PolicySpec("lru"')
    )
    sim.convert(np.array([1, 2, 3, 1, 4, 5, 1]), tmp_path / "cycle.npz", batch_size=1)
    flags = ["--policy", "own", "--cache", "2", "--prefetch", "none", "--warmup", "0", "--json"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    report = subprocess.check_output(
        [*SSDCACHE, "simulate", "cycle.npz", *flags], cwd=tmp_path, env=environment, text=True
    )
    assert json.loads(report)["runs"][0]["totals"]["unique_misses"] == 6


def test_the_tables_of_declarations_are_current():
    stale = [path.name for path, text in rewritten_pages().items() if text != path.read_text()]
    assert not stale, "run `make docs`"


def test_the_functions_show_typed_keywords():
    keywords = inspect.signature(sim.simulate).parameters
    assert keywords["warmup"].default == 1 and keywords["details"].annotation == bool | None


@pytest.mark.exhaustive
def test_mypy_checks_the_keywords(tmp_path):
    (tmp_path / "user.py").write_text(
        "import sim\n"
        "sim.simulate('t.csv', policy=['lru'], cache='5%', warmup=2).runs\n"
        "sim.convert(trace='t.csv', out='t.npz', to='prepared')\n"
        "sim.simulate('t.csv', polcy='lru')\n"
        "sim.tune('t.csv', hit_rate='high')\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "user.py"]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"user.py:(\d): error", found) == ["4", "5"]
