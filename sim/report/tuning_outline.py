"""The outline of what `tune` found."""

from collections.abc import Callable, Iterator
from typing import Any

from sim.commands.command_line import WHOLE_TRACE
from sim.commands.tune.result import Offloading, TunedSetup, Tuning
from sim.report.outline import Code, Fact, Facts, Grid, Outline, Section, grid
from sim.report.rank_grid import rank_grid
from sim.report.run_outline import basis_of, further_sections, result_facts, setup_facts
from sim.report.settings_lines import settings_lines
from sim.report.sweep_outline import placement_grid
from sim.report.trace_outline import trace_facts
from sim.results.runs import Run
from sim.search.prices import GPU_BYTES, Cost
from sim.support.units import counted, show_bytes, show_days, show_money, show_number, show_share
from sim.totals import show
from sim.wording.tuning import figures_in_words

_WHOLE_FLAGS = 40  # flags that are cut cannot be typed
_MOST_RANK_LINES = 16
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "device": ("Device", str),
    "drives": ("Drives", "{:,}".format),
    "l1_bytes": ("L1", show_bytes),
    "l2_bytes": ("L2", show_bytes),
    "hbm_bytes": ("HBM", show_bytes),
    "dram_bytes": ("DRAM", show_bytes),
    "cost": ("Hardware", show_number),
    "hit_rate": ("Hit rate", show_share),
    "offload_efficiency_low": ("Speed kept", show_share),
    "ssd_life_days_low": ("Drive life", show_days),
}


def tuning_outline(tuning: Tuning, details: bool, exported: bool) -> Outline:
    run = tuning.best
    by_rank = len(run.caches) > 1 or len(run.ranks) > 1
    setup = (f for f in setup_facts(tuning.trace, run) if not (by_rank and f[0] in ("L1", "L2")))
    facts = [*setup, *result_facts(run), *_cost(tuning), *_margins(tuning)]
    sections: list[Section] = [Facts("", trace_facts(tuning.trace, brief=not details))]
    if tuning.side_by_side:
        sections += _side_by_side(tuning)
    sections.append(Facts("Recommended" if tuning.recommendation else "The closest", facts))
    if by_rank:
        sections.append(rank_grid(run, None if details else _MOST_RANK_LINES))
    sections += further_sections(run, details)
    if len(points := tuning.trade_off) > 1:
        marks = ["chosen" if point.chosen else "" for point in points]
        sections.append(_grid(trade_off_title(tuning), "", marks, points, run))
    for title, points in (
        ("What would meet it", tuning.remedies),
        ("What a change would give", tuning.alternatives),
    ):
        if points:
            changes = [f"{point.change}{'' if point.meets else ' (misses it)'}" for point in points]
            table = _grid(title, "Change", changes, points, run)
            if any(point.fbgemm_lacks for point in points):
                table.headers.append("In FBGEMM")
                for row, point in zip(table.rows, points, strict=True):
                    row.append("no" if point.fbgemm_lacks else "yes")
            sections.append(table._replace(shortest_text=_WHOLE_FLAGS))
    if tuning.settings and tuning.settings.caches and (details or not exported):
        sections.append(Code("Settings to paste", list(settings_lines(tuning.settings, details))))
    if command := tuning.replay_command:
        title = "To measure it, with --store-dir on your drive"
        if command.split()[2] == WHOLE_TRACE:
            title += f", and the whole trace and its flags for {WHOLE_TRACE}"
        sections.append(Code(title, [command, *_of_a_cold_start(tuning)]))
    if details and run.config.place:
        sections.append(placement_grid(tuning.placement_map))
    return Outline(
        tuning.verdict, sections, tuning.warnings, basis_of([run], details), scope=tuning.scope
    )


def _of_a_cold_start(tuning: Tuning) -> Iterator[str]:
    """A start too brief for the verdict to mention may still be all that a replay runs."""
    if start := tuning.slow_start:
        yield (
            f"# Caches start empty, so expect {figures_in_words(start.figures)} "
            f"in the first {counted(start.steps, 'step')}."
        )


def trade_off_title(tuning: Tuning) -> str:
    if tuning.minimize == "cost":
        return "The cheapest setups that meet the target"
    return "The least HBM that meets the target"


def _grid(title: str, header: str, labels: list[str], points: list[TunedSetup], run: Run) -> Grid:
    """Without the columns that are empty, or that only repeat the run's own hardware."""
    columns = [
        (name, key, shown)
        for key, (name, shown) in _COLUMNS.items()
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


def _side_by_side(tuning: Tuning) -> Iterator[Section]:
    config, notes = tuning.best.config, []

    def line(option: Offloading, setup: TunedSetup) -> dict[str, str]:
        if setup.optimizer != config.optimizer:
            notes.append((option.name, f"is sized for {setup.optimizer}, its default optimizer"))
        cells = {
            "Tables": option.name,
            "": _mark(setup),
            "HBM": show_bytes(setup.hbm_bytes),
            "DRAM": show_bytes(setup.dram_bytes),
            "Drives": f"{setup.drives:,}",
            "Speed kept": show_share(setup.offload_efficiency_low),
        }
        if cost := option.cost:
            amounts = {"Hardware": cost.total, "Stalls": cost.stalls, "Cost": cost.with_stalls}
            cells |= {name: _money(amount, cost) for name, amount in amounts.items()}
        return cells

    lines = [line(option, option.setup) for option in tuning.side_by_side if option.setup]
    yield grid("Side by side: the fullest rank's HBM, and a host's DRAM and drives", lines, 2)
    notes += [
        (option.name, option.refusal.removeprefix(f"{option.name} "))
        for option in tuning.side_by_side
        if option.refusal
    ]
    if notes:
        yield Facts("", notes)


def _mark(setup: TunedSetup) -> str:
    if setup.chosen:
        return "chosen" if setup.meets else "closest"
    return "too large" if not setup.fits else "" if setup.meets else "misses it"


def _cost(tuning: Tuning) -> Iterator[Fact]:
    if not ((cost := tuning.cost) and (prices := tuning.prices)):
        return
    parts = ", ".join(
        f"{name} {shown}"
        for name, n in cost_parts(cost).items()
        if (shown := _money(n, cost)) != "0"
    )
    yield (
        "Cost",
        f"{show_money(cost.with_stalls, cost.currency)} over {cost.years:g} years: {parts}",
    )
    each = {"a GiB of HBM": prices.hbm_per_gib, "a GiB of DRAM": prices.dram_per_gib}
    setups = [*tuning.trade_off, *(option.setup for option in tuning.side_by_side if option.setup)]
    each |= {f"a {s.device} drive": prices.of_drive(s.device) for s in setups if s.drives}
    gpu = f"a GPU, as {show_bytes(GPU_BYTES)} of HBM" if prices.gpu is None else "a GPU"
    each[gpu] = prices.of_gpu
    listed = ", ".join(f"{show_number(price)} for {what}" for what, price in each.items())
    yield "Prices", f"{'assumed' if prices.assumed else 'yours'}: {listed}"


def _money(amount: float, of: Cost) -> str:
    """No finer than the total that it is part of."""
    return show_number(round(amount) if of.total >= 100 else amount)


def cost_parts(cost: Cost) -> dict[str, float]:
    return {
        "HBM": cost.hbm,
        "DRAM": cost.dram,
        "drives": cost.drives,
        "worn-out drives": cost.replacements,
        "GPU time lost to stalls": cost.stalls,
    }


def _margins(tuning: Tuning) -> Iterator[Fact]:
    for at, (name, least) in enumerate(tuning.targets.items()):
        margin = tuning.margins[name]
        reached = figures_in_words({name: None if margin is None else least + margin})
        yield (
            "" if at else "Margin",
            f"{reached} against {show(name, least)}{_margin(name, margin)}",
        )
    if any(map(tuning.best.range_of, tuning.targets)):
        yield "", "these are the cautious ends of their ranges"


def _margin(name: str, margin: float | None) -> str:
    if margin is None:
        return ""
    amount = (
        show_days(abs(margin)) if name == "ssd_life_days" else f"{100 * abs(margin):.2f} points"
    )
    return f": {amount} {'to spare' if margin >= 0 else 'short'}"
