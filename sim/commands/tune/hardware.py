"""Searches the drives and the L2 that may go with an L1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sim.commands.tune.evaluator import Inquiry
from sim.commands.tune.search import Candidate, Search
from sim.commands.tune.targets import Trial
from sim.config.setup import Setup
from sim.support.units import Size, in_bytes, in_rows

_L2_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)
# Without --drives: the most that are considered when they are what is minimised, and shown if not.
_MOST_CHOSEN, _SHOWN = 16, (2, 4)
_MOST_ROWS = 9


def most_drives(search: Search, setup: Setup) -> int:
    if "drives" in setup.run.given() or not setup.needs_drives:
        return max(setup.run.drives) * setup.needs_drives
    return max(setup.drives_for_store(), 1 if search.targets.minimize == "hbm" else _MOST_CHOSEN)


def is_allowed(search: Search, trial: Trial) -> bool:
    return trial.setup.drives <= most_drives(search, trial.setup)


def survey(search: Search, start: Setup) -> list[Candidate]:
    """A lead for each device, L2 and number of drives that is worth having."""
    devices = search.sweep.devices if start.needs_drives else [start.device]
    series = search.scout.pursue(
        _with_ever_more_drives(search, search.sweep.changed(start, l2=l2, device=device))
        for device in devices
        for l2 in _l2_sizes(search, start)
    )
    return [lead for leads in series for lead in leads]


def trade_off(trials: Sequence[Trial], always: Trial) -> list[Trial]:
    """Those that meet the targets, and that no other with the same device beats in everything."""

    def needs(trial: Trial) -> tuple[int, int, int]:
        return trial.setup.drives, trial.run.totals.dram_bytes, trial.run.totals.hbm_bytes

    kept: dict[str, list[Trial]] = {trial.setup.device.name: [] for trial in trials}
    for trial in sorted([always, *(t for t in trials if t is not always)], key=needs):
        own, (_, dram, hbm) = kept.setdefault(trial.setup.device.name, []), needs(trial)
        beaten = any(needs(other)[1] <= dram and needs(other)[2] <= 1.03 * hbm for other in own)
        if trial.met and (trial is always or not beaten):
            own.append(trial)
    most = max(_MOST_ROWS // len(kept), 3)
    return [
        trial
        for own in kept.values()
        for shown in [{round(at * (len(own) - 1) / (most - 1)) for at in range(most)}]
        for at, trial in enumerate(own)
        if at in shown or trial is always
    ]


def trimmed(search: Search, best: Trial) -> Trial:
    """With L1 found, give back the L2 and the drives that it does not need."""
    order, granule = search.targets.order, best.setup.stack.l2_granule_bytes or 1

    def less(best: Trial, enough: int, too_few: int, vary: Callable[[Setup, int], Setup]) -> Trial:
        while enough - too_few > max(enough // 50, 1):
            middle = (enough + too_few) // 2
            trial = search.judge.trial(vary(best.setup, middle))
            better = order(trial) <= order(best)
            best, enough, too_few = (trial, middle, too_few) if better else (best, enough, middle)
        return best

    def with_l2(setup: Setup, units: int) -> Setup:
        return search.sweep.changed(setup, l2=l2_size(setup, units))

    best = less(best, int(best.setup.l2.amount) // granule, -1, with_l2)
    best = less(best, best.setup.drives, 0, lambda setup, drives: replace(setup, drives=drives))
    rungs = search.rungs(best.setup)
    for rung in reversed(range(rungs.rung_of(best.setup) * (search.targets.minimize != "cost"))):
        trial = search.judge.trial(rungs.at(best.setup, rung))
        if not trial.met:
            break
        best = trial
    return best


def l2_size(setup: Setup, units: int) -> Size:
    """L2 is searched in the steps that the stack's setting has: whole GiB, or else rows."""
    granule = setup.stack.l2_granule_bytes
    return in_bytes(units * granule) if granule else in_rows(units)


def l2_units(setup: Setup, budget: int | None) -> int:
    """As many as hold all the job's rows, or fit the budget."""
    row_bytes = setup.stack.l2_row_bytes(setup.widest.row_bytes)
    if row_bytes is None:
        return 0
    unit = setup.stack.l2_granule_bytes or row_bytes
    enough = setup.most_on_a_rank(lambda cache: -(-cache.used_rows * row_bytes // unit))
    if budget is None:
        return enough
    return min(max(budget - setup.least_memory("dram"), 0) // setup.ranks_per_host // unit, enough)


def _l2_sizes(search: Search, setup: Setup) -> list[Size]:
    """L2 spares the drive, but changes nothing about L1's hit rate."""
    budget, targets = setup.job.dram_budget, search.targets
    helps = setup.needs_drives and (
        targets.minimize == "cost" or (budget is not None and not targets.only_hit_rate)
    )
    units = {int(l2_units(setup, budget) * share * helps) for share in _L2_SHARES}
    return [l2_size(setup, count) for count in sorted(units)]


def _with_ever_more_drives(search: Search, setup: Setup) -> Inquiry[list[Candidate]]:
    leads: list[Candidate] = []
    for drives in _drive_counts(search, setup):
        more = replace(setup, drives=drives)
        if leads and more.drives_in_use == leads[-1].trial.setup.drives_in_use:
            break
        leads.append(lead := (yield from search.lead(more)))
        trial, before = lead.trial, leads[max(len(leads) - 2, 0)].trial
        at_floor = search.rungs(setup).rung_of(trial.setup) == 0
        if trial.met and (
            at_floor or (len(leads) > 1 and before.met and before.setup.l1 == trial.setup.l1)
        ):
            break
    return leads


def _drive_counts(search: Search, setup: Setup) -> Iterator[int]:
    most = most_drives(search, setup)
    drives = min(max(setup.drives_for_store(), 1), most)
    if search.targets.only_hit_rate:
        most = drives
    while drives < most:
        yield drives
        drives += max(drives // 8, 1)
    yield most
    if most == 1 and "drives" not in setup.run.given() and not search.targets.only_hit_rate:
        yield from _SHOWN
