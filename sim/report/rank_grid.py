"""What each rank of a job gets, in one table."""

from collections import defaultdict
from itertools import groupby

from sim.report.outline import Grid, grid
from sim.results.runs import Run
from sim.results.summary import RankTotals
from sim.support.units import listing, show_bytes, show_ms, show_number


def rank_grid(run: Run, most: int | None) -> Grid:
    """Ranks that get the same share a line, which has the busiest one's traffic."""
    steps, config = run.totals.steps, run.config
    tables = defaultdict(list)
    for name, rank in (config.table_ranks or {}).items():
        tables[rank].append(name)
    alike: defaultdict[tuple[str, ...], list[RankTotals]] = defaultdict(list)
    for rank in run.ranks:
        hbm, dram = rank.memory["hbm"], rank.memory["dram"]
        names = listing(tables[rank.rank], 3) if config.table_ranks else "a part of each"
        sizes = hbm.get("l1_bytes"), dram.get("l2_bytes"), hbm["hbm_tables_bytes"]
        shown = (show_bytes(size) if size else "-" for size in sizes)
        alike[names or "none", *shown].append(rank)

    def line(gets: tuple[str, ...], ranks: list[RankTotals]) -> dict[str, str]:
        names, l1, l2, whole = gets

        def most_of(name: str) -> float:
            return float(max(getattr(rank, name) for rank in ranks))

        cells = {"Rank": spans([rank.rank for rank in ranks]), "Tables": names, "L1": l1}
        cells |= {"L2": l2} if config.l2_rows else {}
        cells |= {"In HBM": whole} if "hbm" in config.placement.values() else {}
        cells |= {
            "HBM": show_bytes(most_of("hbm_bytes")),
            "DRAM": show_bytes(most_of("dram_bytes")),
        }
        counters = {"Misses": "unique_misses"} | (
            {"Writes": "rows_written"} if config.drives else {}
        )
        cells |= {header: show_number(most_of(name) / steps) for header, name in counters.items()}
        return cells | {"Prefetch": show_ms(most_of("prefetch_duration_ms") / steps)}

    title = "What each rank gets, and does in a step"
    fullest = sorted(alike, key=lambda key: -max(rank.hbm_bytes for rank in alike[key]))[:most]
    if len(fullest) < len(alike):
        title += ": the fullest (--details has all)"
    return grid(title, (line(key, ranks) for key, ranks in alike.items() if key in fullest), 2)


def spans(numbers: list[int]) -> str:
    """Such as 0-3, 7."""
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return listing(("-".join(dict.fromkeys((str(r[0][1]), str(r[-1][1])))) for r in runs), 3)
