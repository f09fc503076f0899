"""The outline of what `tune` found."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from textwrap import wrap
from typing import Any

from sim.commands.tune.result import Tuning
from sim.commands.tune.targets import SPOKEN, cautious
from sim.commands.tune.torchrec_module import parameter_calls
from sim.config.stacks import find_stack
from sim.model.ranking import is_ideal
from sim.report.outline import Code, Facts, Grid, Outline, Section
from sim.report.run_outline import basis_of, further_sections, result_facts, setup_facts
from sim.report.sweep_outline import placement_grid
from sim.report.trace_outline import trace_facts
from sim.results import Run
from sim.support.units import listing, show_bytes, show_days, show_money, show_number, show_share
from sim.totals import show

_Point = dict[str, Any]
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
    run = tuning.recommendation or tuning.closest
    assert run is not None
    margins = [
        (
            "" if at else "Margin",
            f"{SPOKEN[name]} {show(name, cautious(run, name))} against {show(name, least)}"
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
        marks = ["chosen" * point["chosen"] for point in points]
        sections.append(_grid(trade_off_title(tuning), "", marks, points, run))
    for title, points in (
        ("What would meet it", tuning.remedies),
        ("What a change would give", tuning.alternatives),
    ):
        if points:
            changes = [point["change"] + " (misses it)" * (not point["meets"]) for point in points]
            grid = _grid(title, "Change", changes, points, run)
            if any(point["fbgemm_lacks"] for point in points):
                grid.headers.append("In FBGEMM")
                for row, point in zip(grid.rows, points, strict=True):
                    row.append("no" if point["fbgemm_lacks"] else "yes")
            sections.append(grid)
    if tuning.settings:
        sections.append(Code("Settings to paste", _settings(tuning.settings, run)))
    if details:
        sections.append(placement_grid(tuning.placement_map))
    return Outline(
        tuning.verdict, sections, tuning.warnings, basis_of([run], details), scope=tuning._scope
    )


def trade_off_title(tuning: Tuning) -> str:
    if tuning.minimize == "cost":
        return "The cheapest setups that meet the target"
    return "The least HBM that meets the target"


def _grid(title: str, header: str, labels: list[str], points: list[_Point], run: Run) -> Grid:
    """Without the columns that are empty, or that only repeat the run's own hardware."""
    columns = [
        (name, key, shown)
        for name, key, shown in _COLUMNS
        if any(point[key] for point in points)
        and (key not in ("device", "drives") or any(p[key] != run.config[key] for p in points))
    ]
    rows = [
        [label, *(shown(point[key]) for _, key, shown in columns)]
        for label, point in zip(labels, points, strict=True)
    ]
    return Grid(title, [header, *(c[0] for c in columns)], rows, 1 + (columns[0][1] == "device"))


def _cost(cost: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    if cost:
        names = {
            "hbm": "HBM",
            "dram": "DRAM",
            "drives": "drives",
            "replacements": "worn-out drives",
        }
        parts = ", ".join(
            f"{name} {show_number(cost[key])}" for key, name in names.items() if cost[key]
        )
        total = show_money(cost["total"], cost["currency"])
        yield "Cost", f"{total} over {cost['years']:g} years: {parts}"


def _margin(name: str, margin: float | None) -> str:
    if margin is None:
        return ""
    amount = (
        show_days(abs(margin)) if name == "ssd_life_days" else f"{100 * abs(margin):.2f} points"
    )
    return f": {amount} {'to spare' if margin >= 0 else 'short'}"


def _settings(settings: dict[str, Any], run: Run) -> list[str]:
    """Caches with the same tables and settings, on several ranks, are shown once."""
    config, lines, ranks = run.config, [], defaultdict(list)
    if config.cache_rows and not find_stack(config.stack).kernel and not is_ideal(run):
        own = f"cache_rows={config.cache_rows}, l2_rows={config.l2_rows}, policy={config.policy!r}"
        lines.append(f"# In EmbeddingCache or a PyTorch module: {own}")
    lines += ["# In TorchRec, among the ParameterConstraints of each table:"] * bool(
        config.cache_rows
    )
    for cache in settings["caches"]:
        arguments = ", ".join(f"{name}={value}" for name, value in cache["fbgemm"].items())
        calls = [
            f"{n}({', '.join(given)})" for n, given in parameter_calls(cache["torchrec"]).items()
        ]
        call = f"{settings['fbgemm_class']}(..., {arguments})"
        calls += wrap(call, 96, initial_indent="# or: ", subsequent_indent="#     ")
        ranks[listing(cache["tables"], 6), *calls].append(str(cache["rank"]))
    for (tables, *calls), on in ranks.items():
        lines += [f"# Rank {listing(on, 8)}: {tables}"] * (len(settings["caches"]) > 1) + calls
    if sets := [cache["torchrec"].get("cache_sets", 0) for cache in settings["caches"]]:
        lines += [
            f"EmbeddingBagCollectionSharder(fused_params={{'cache_sets': {max(sets)}}})"
        ] * any(sets)
    if config.l2_rows and not find_stack(config.stack).kernel:
        lines.append("# FBGEMM takes its L2 in whole GiB, so l2_cache_size is rounded up.")
    if settings["fbgemm_lacks"]:
        lines.append(
            f"# FBGEMM cannot do this today. It lacks {', '.join(settings['fbgemm_lacks'])}."
        )
    return [*lines, f"# {settings['note']}"]
