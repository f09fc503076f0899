"""The outline of what `tune` found."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from textwrap import wrap
from typing import Any

from sim.commands.tune.result import TunedSetup, Tuning
from sim.commands.tune.settings import Settings
from sim.commands.tune.torchrec_module import parameter_calls
from sim.config.stacks.stack import CacheSettings
from sim.report.outline import Code, Facts, Grid, Outline, Section
from sim.report.run_outline import basis_of, further_sections, result_facts, setup_facts
from sim.report.sweep_outline import placement_grid
from sim.report.trace_outline import trace_facts
from sim.results.runs import Run
from sim.search.prices import Cost
from sim.support.units import listing, show_bytes, show_days, show_money, show_number, show_share
from sim.totals import show
from sim.wording.tuning import figures_in_words
from ssdcache.store.settings import StoreSettings

_WHOLE_FLAGS = 40  # flags that are cut cannot be typed
_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Device", "device", str),
    ("Drives", "drives", "{:,}".format),
    ("L1 rows", "cache_rows", "{:,}".format),
    ("L2 rows", "l2_rows", "{:,}".format),
    ("HBM", "hbm_bytes", show_bytes),
    ("DRAM", "dram_bytes", show_bytes),
    ("Cost", "cost", show_number),
    ("Hit rate", "hit_rate", show_share),
    ("Speed kept", "offload_efficiency", show_share),
    ("Drive life", "ssd_life_days", show_days),
]


def tuning_outline(tuning: Tuning, details: bool) -> Outline:
    run = tuning.best
    margins = [
        (
            "" if at else "Margin",
            f"{figures_in_words({name: run.cautious(name)})} against {show(name, least)}"
            + _margin(name, tuning.margins[name]),
        )
        for at, (name, least) in enumerate(tuning.targets.items())
    ]
    facts = [*setup_facts(tuning.trace, run), *result_facts(run), *_cost(tuning.cost), *margins]
    sections: list[Section] = [
        Facts("", trace_facts(tuning.trace, brief=not details)),
        Facts("Recommended" if tuning.recommendation else "The closest", facts),
        *further_sections(run, details),
    ]
    if len(points := tuning.trade_off) > 1:
        marks = ["chosen" if point.chosen else "" for point in points]
        sections.append(_grid(trade_off_title(tuning), "", marks, points, run))
    for title, points in (
        ("What would meet it", tuning.remedies),
        ("What a change would give", tuning.alternatives),
    ):
        if points:
            changes = [f"{point.change}{'' if point.meets else ' (misses it)'}" for point in points]
            grid = _grid(title, "Change", changes, points, run)._replace(shortest_text=_WHOLE_FLAGS)
            if any(point.fbgemm_lacks for point in points):
                grid.headers.append("In FBGEMM")
                for row, point in zip(grid.rows, points, strict=True):
                    row.append("no" if point.fbgemm_lacks else "yes")
            sections.append(grid)
    if tuning.settings:
        sections.append(Code("Settings to paste", list(_settings(tuning.settings))))
    if details:
        sections.append(placement_grid(tuning.placement_map))
    return Outline(
        tuning.verdict, sections, tuning.warnings, basis_of([run], details), scope=tuning.scope
    )


def trade_off_title(tuning: Tuning) -> str:
    if tuning.minimize == "cost":
        return "The cheapest setups that meet the target"
    return "The least HBM that meets the target"


def _grid(title: str, header: str, labels: list[str], points: list[TunedSetup], run: Run) -> Grid:
    """Without the columns that are empty, or that only repeat the run's own hardware."""
    columns = [
        (name, key, shown)
        for name, key, shown in _COLUMNS
        if any(getattr(point, key) for point in points)
        and (
            key not in ("device", "drives")
            or any(getattr(p, key) != run.config[key] for p in points)
        )
    ]
    rows = [
        [label, *(shown(getattr(point, key)) for _, key, shown in columns)]
        for label, point in zip(labels, points, strict=True)
    ]
    return Grid(title, [header, *(c[0] for c in columns)], rows, 1 + (columns[0][1] == "device"))


def _cost(cost: Cost | None) -> Iterator[tuple[str, str]]:
    if cost:
        amounts = {
            "HBM": cost.hbm,
            "DRAM": cost.dram,
            "drives": cost.drives,
            "worn-out drives": cost.replacements,
        }
        parts = ", ".join(f"{name} {show_number(n)}" for name, n in amounts.items() if n)
        total = show_money(cost.total, cost.currency)
        yield "Cost", f"{total} over {cost.years:g} years: {parts}"


def _margin(name: str, margin: float | None) -> str:
    if margin is None:
        return ""
    amount = (
        show_days(abs(margin)) if name == "ssd_life_days" else f"{100 * abs(margin):.2f} points"
    )
    return f": {amount} {'to spare' if margin >= 0 else 'short'}"


def _settings(settings: Settings) -> Iterator[str]:
    """Only for software that can run the setup: without what it lacks, it would miss the target."""
    caches = settings.caches
    if caches and settings.resident:
        yield f"# Keep these tables in HBM, out of the cache: {listing(settings.resident)}"
    if settings.library_lacks:
        yield f"# This library cannot do this today. It lacks {', '.join(settings.library_lacks)}."
    elif caches and (library := caches[0].library):
        keywords = ("cache_rows", "l2_rows", "policy", "prefetch")
        own = ", ".join(f"{name}={library[name]!r}" for name in keywords)
        if library["read_threads"] != StoreSettings.read_threads:
            own += f", store=StoreSettings(read_threads={library['read_threads']})"
        yield f"# In EmbeddingCache or a PyTorch module: {own}"
    if settings.fbgemm_lacks:
        yield f"# FBGEMM cannot do this today. It lacks {', '.join(settings.fbgemm_lacks)}."
    elif caches:
        yield from _for_fbgemm(settings.fbgemm_class, caches)
    if caches and not (settings.fbgemm_lacks and caches[0].torchrec):
        yield f"# {settings.note}"


def _for_fbgemm(name_of_class: str, caches: list[CacheSettings]) -> Iterator[str]:
    """Caches with the same tables and settings, on several ranks, are shown once."""
    in_torchrec, ranks = caches[0].torchrec is not None, defaultdict(list)
    if in_torchrec:
        yield "# In TorchRec, among the ParameterConstraints of each table:"
    for cache in caches:
        given = parameter_calls(cache.torchrec or {})
        calls = [f"{name}({', '.join(arguments)})" for name, arguments in given.items()]
        arguments = ", ".join(f"{name}={value}" for name, value in cache.fbgemm.items())
        opening = "# or: " if in_torchrec else "# In FBGEMM: "
        calls += wrap(
            f"{name_of_class}(..., {arguments})",
            96,
            initial_indent=opening,
            subsequent_indent="#     ",
        )
        ranks[listing(cache.tables, 6), *calls].append(str(cache.rank))
    for (tables, *calls), on in ranks.items():
        if len(caches) > 1:
            yield f"# Rank {listing(on, 8)}: {tables}"
        yield from calls
    if sets := max((cache.torchrec or {}).get("cache_sets", 0) for cache in caches):
        yield f"EmbeddingBagCollectionSharder(fused_params={{'cache_sets': {sets}}})"
    if not in_torchrec and caches[0].fbgemm["l2_cache_size"]:
        yield "# FBGEMM takes its L2 in whole GiB, so l2_cache_size is rounded up."
