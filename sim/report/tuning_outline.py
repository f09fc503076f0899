"""The outline of what `tune` found."""

from collections import defaultdict
from typing import Any

from sim.commands.tune.result import Tuning
from sim.commands.tune.torchrec_module import parameter_calls
from sim.report.breakdowns import breakdowns
from sim.report.outline import Code, Facts, Grid, Outline, Section
from sim.report.run_outline import basis_of, result_facts, setup_facts
from sim.report.sweep_outline import placement_grid
from sim.report.trace_outline import trace_facts
from sim.support.units import listing, show_bytes, show_days, show_share
from sim.totals import show

_HEADERS = ["L1 rows", "L2 rows", "HBM", "DRAM", "Row hits", "Speed kept", "Drive life", "Meets"]


def tuning_outline(tuning: Tuning, details: bool) -> Outline:
    run = tuning.recommendation or tuning.closest
    assert run is not None
    margins = [
        (
            name,
            f"{show(name, run.totals[name])} against {show(name, least)}"
            + _margin(name, tuning.margins[name]),
        )
        for name, least in tuning.targets.items()
    ]
    title = "Recommended" if tuning.recommendation else "The closest"
    sections: list[Section] = [
        Facts("", trace_facts(tuning.trace)),
        Facts(title, [*setup_facts(tuning.trace, run), *result_facts(run)]),
        Facts("Margin", margins),
        *breakdowns(run, details),
    ]
    if len(tuning.frontier) > 1:
        sections.append(
            Grid(
                "The smallest L1 for each L2",
                _HEADERS,
                [_cells(point) for point in tuning.frontier],
                0,
            )
        )
    rows = [
        [
            point["change"],
            *_cells(point),
            _saving(point["saves_hbm_bytes"]),
            "no" if point["fbgemm_lacks"] else "yes",
        ]
        for point in tuning.alternatives
    ]
    if rows:
        sections.append(
            Grid(
                "What a change would give", ["Change", *_HEADERS, "HBM saved", "FBGEMM today"], rows
            )
        )
    if tuning.settings:
        sections.append(Code("Settings to paste", _settings(tuning.settings)))
    if details:
        sections.append(placement_grid(tuning.placement_map))
    return Outline(tuning.verdict, sections, run.warnings, basis_of(run))


def _margin(name: str, margin: float | None) -> str:
    if margin is None:
        return ""
    amount = (
        show_days(abs(margin)) if name == "ssd_life_days" else f"{100 * abs(margin):.2f} points"
    )
    return f": {amount} {'to spare' if margin >= 0 else 'short'}"


def _cells(point: dict[str, Any]) -> list[str]:
    return [
        f"{point['cache_rows']:,}",
        f"{point['l2_rows']:,}",
        show_bytes(point["hbm_bytes"]),
        show_bytes(point["dram_bytes"]),
        show_share(point["hit_rate"]),
        show_share(point["offload_efficiency"]),
        show_days(point["ssd_life_days"]),
        "yes" if point["meets"] else "no",
    ]


def _saving(saved: int | None) -> str:
    return "n/a" if saved is None else f"{'-' * (saved < 0)}{show_bytes(abs(saved))}"


def _settings(settings: dict[str, Any]) -> list[str]:
    """Caches with the same tables and settings, on several ranks, are shown once."""
    lines, ranks = [], defaultdict(list)
    for cache in settings["caches"]:
        arguments = ", ".join(f"{name}={value}" for name, value in cache["fbgemm"].items())
        calls = [
            f"{name}({', '.join(own)})" for name, own in parameter_calls(cache["torchrec"]).items()
        ]
        calls.append(f"# or: {settings['fbgemm_class']}(..., {arguments})")
        ranks[listing(cache["tables"], 6), *calls].append(str(cache["rank"]))
    for (tables, *calls), own in ranks.items():
        lines += [f"# Rank {listing(own, 8)}: {tables}"] * (len(settings["caches"]) > 1) + calls
    if sets := [cache["torchrec"].get("cache_sets", 0) for cache in settings["caches"]]:
        lines += [
            f"EmbeddingBagCollectionSharder(fused_params={{'cache_sets': {max(sets)}}})"
        ] * any(sets)
    if settings["fbgemm_lacks"]:
        lines.append(
            f"# FBGEMM cannot do this today. It lacks {', '.join(settings['fbgemm_lacks'])}."
        )
    return [*lines, f"# {settings['note']}"]
