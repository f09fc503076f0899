"""The outline of what `tune` found."""

from typing import Any

from sim.commands.tune.result import Tuning
from sim.report.breakdowns import breakdowns
from sim.report.outline import Code, Facts, Grid, Outline, Section
from sim.report.run_outline import basis_of, result_facts, setup_facts
from sim.report.sweep_outline import placement_grid
from sim.report.trace_outline import trace_facts
from sim.support.units import show_bytes, show_days, show_share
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
    def arguments(owner: str, *names: str) -> str:
        return ", ".join(
            f"{name}={settings[owner][name]}" for name in names if settings[owner][name] is not None
        )

    lines = [
        f"SSDTableBatchedEmbeddingBags(..., {arguments('fbgemm', *settings['fbgemm'])})",
        f"CacheParams({arguments('torchrec', 'load_factor', 'prefetch_pipeline')})",
        f"KeyValueParams({arguments('torchrec', 'max_l1_cache_size', 'l2_cache_size')})",
    ]
    if settings["torchrec"]["load_factor"] is None:
        lines.append("# TorchRec's load_factor needs the tables' heights: give --table-rows.")
    if settings["fbgemm_lacks"]:
        lines.append(
            f"# FBGEMM cannot do this today. It lacks {', '.join(settings['fbgemm_lacks'])}."
        )
    return lines
