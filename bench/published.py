"""The manual's measured figures. `make bench-publish` runs this to put the last run's there.

A figure is the last cells of a table's row, and is known by that row's first cell.
"""

import json
import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The ambitions end the last.
PAGES = ROOT / "docs" / "validation.md", ROOT / "docs" / "performance.md"
RESULTS = Path("build", "bench.json")
MACHINE, LONG_MACHINE = "`make bench`", "`make bench-long`"
# The share of a published ratio that a run must reach. The page gives the reasons.
_SAME_MACHINE, _OTHER_MACHINE = 2 / 3, 1 / 3
_AMBITIONS = "\n## Ambitions\n"


def text():
    return "".join(page.read_text() for page in PAGES)


def figures(page):
    return _rows(page.partition(_AMBITIONS)[0])


def ambitions(page):
    return _rows(page.partition(_AMBITIONS)[2])


def least_ratio(page, what, machine):
    """0 where the page has no ratio yet."""
    rows = figures(page)
    share = _SAME_MACHINE if rows[MACHINE][-1] == machine else _OTHER_MACHINE
    return 0 if rows[what][-1] == "not measured" else share * float(rows[what][-1])


def rewritten(page, results):
    rows = figures(page)
    for what in results.keys() & rows.keys():
        old, cells = [what, *rows[what]], results[what]
        new = [*old[: -len(cells)], *cells]
        page = page.replace(*(f"\n| {' | '.join(row)} |\n" for row in (old, new)), 1)
    return page


def this_machine():
    """Virtual machines give several generations of processors one name."""
    info = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name, family, model = (info.get(key, "?") for key in ("model name", "cpu family", "model"))
    return f"{len(os.sched_getaffinity(0))} cores of {name}, family {family}, model {model}"


def _rows(text):
    lines = re.findall(r"^\| (.*) \|\n(?!\|-)", text, re.MULTILINE)
    return {what: cells for what, *cells in (line.split(" | ") for line in lines)}


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text(), json.loads(RESULTS.read_text())))
