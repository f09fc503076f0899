"""The manual's tables that follow from declarations. `make docs` runs this to rewrite them."""

import re
from pathlib import Path

from sim.config.tiers import TIERS
from sim.totals import TOTALS
from ssdcache.stats.metrics import METRICS

DOCS = Path(__file__).parents[2] / "docs"
_KINDS = {"plan": "exact", "shape": "exact", "clock": "time", "rocksdb": "RocksDB"}
_TABLES = {
    "| Name | Kind | Meaning |": [
        (f"`{m.name}`", _KINDS.get(m.source, m.source) + ", gauge" * m.gauge, m.meaning)
        for m in METRICS.values()
    ],
    "| Total | Meaning |": [
        (f"`{t.name}`", t.meaning) for t in TOTALS.values() if t.scope != "replay"
    ],
    "| Total of a replay | Meaning |": [
        (f"`{t.name}`", t.meaning) for t in TOTALS.values() if t.scope == "replay"
    ],
    "| Tier | Meaning | Supports |": [
        (f"`{tier.name}`", tier.meaning, ", ".join(tier.operations)) for tier in TIERS.values()
    ],
}


def rewritten_pages():
    pages = {path: path.read_text() for path in DOCS.glob("*.md")}
    for header, rows in _TABLES.items():
        [path] = [path for path, text in pages.items() if f"\n{header}\n" in text]
        body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        table = re.search(rf"\n{re.escape(header)}\n.*\n((?:\|.*\n)*)", pages[path])
        pages[path] = pages[path][: table.start(1)] + body + pages[path][table.end(1) :]
    return pages


if __name__ == "__main__":
    for path, text in rewritten_pages().items():
        path.write_text(text)
