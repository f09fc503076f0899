"""Searches the drives and the L2 that may go with an L1."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sim.config.device import Device
from sim.config.setup import Change, Setup
from sim.config.stacks.stack import Stack
from sim.layout.checks import MAX_CACHE_ROWS
from sim.layout.layout import Layout
from sim.search.evaluator import Inquiry
from sim.search.levers import least
from sim.search.sizing import Candidate, SizeSearch
from sim.search.targets import Targets
from sim.support.units import Size, in_bytes, in_rows
from sim.trials.simulator import Trial

_L2_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)
# Without --drives: the most that are considered when they are what is minimised, and shown if not.
_MOST_CHOSEN, _SHOWN = 16, (2, 4)
_MOST_ROWS = 9


class Allowance(NamedTuple):
    """The drives that a recommendation may have."""

    devices: list[Device]
    drives: int | None  # None leaves it to the targets
    targets: Targets

    def most_drives(self, layout: Layout) -> int:
        if not layout.needs_drives:
            return 0
        chosen = 1 if self.targets.minimize == "hbm" else _MOST_CHOSEN
        return self.drives or max(layout.drives_for_store(), chosen)

    def allows(self, trial: Trial) -> bool:
        return trial.setup.hardware.drives <= self.most_drives(trial.layout)

    def drive_counts(self, layout: Layout) -> Iterator[int]:
        """Those to try. The last may be more than it allows, to show what they would save."""
        most = self.most_drives(layout)
        drives = min(max(layout.drives_for_store(), 1), most)
        if self.targets.only_hit_rate:
            most = drives
        while drives < most:
            yield drives
            drives += max(drives // 8, 1)
        yield most
        if most == 1 and not (self.drives or self.targets.only_hit_rate):
            yield from _SHOWN


def survey(search: SizeSearch, allowance: Allowance, start: Setup) -> list[Candidate]:
    """A candidate for each device, L2 and number of drives that is worth having."""
    layout = search.layouts.of(start)
    series = search.on_sample.pursue(
        _with_ever_more_drives(search, allowance, start.changed(l2=l2, device=device))
        for device in (allowance.devices if layout.needs_drives else [start.hardware.device])
        for l2 in _l2_sizes(search.targets, layout)
    )
    return [candidate for candidates in series for candidate in candidates]


def trade_off(targets: Targets, trials: Sequence[Trial], always: Trial) -> list[Trial]:
    """Those that meet the targets, and that no other with the same device beats in everything."""

    def needs(trial: Trial) -> tuple[int, int, int]:
        totals = trial.summary.totals
        return trial.setup.hardware.drives, totals.dram_bytes, totals.hbm_bytes

    kept: dict[Device, list[Trial]] = {trial.setup.hardware.device: [] for trial in trials}
    for trial in sorted([always, *(t for t in trials if t is not always)], key=needs):
        own, (_, dram, hbm) = kept.setdefault(trial.setup.hardware.device, []), needs(trial)
        beaten = any(needs(other)[1] <= dram and needs(other)[2] <= 1.03 * hbm for other in own)
        if targets.met(trial) and (trial is always or not beaten):
            own.append(trial)
    most = max(_MOST_ROWS // len(kept), 3)
    return [
        trial
        for own in kept.values()
        for shown in [{round(at * (len(own) - 1) / (most - 1)) for at in range(most)}]
        for at, trial in enumerate(own)
        if at in shown or trial is always
    ]


def trimmed(search: SizeSearch, best: Trial) -> Trial:
    """With L1 found, give back the L2 and the drives that it does not need."""
    targets, stack = search.targets, best.layout.stack

    def lower(too_few: int, enough: int, at: Callable[[int], Change]) -> None:
        def is_no_worse(amount: int) -> bool:
            nonlocal best
            trial = search.exact.trial(best.setup.changed(**at(amount)))
            best = min(trial, best, key=targets.order)
            return best is trial

        least(too_few, enough, is_no_worse, within=50)

    units = int(best.setup.l2.amount) // (stack.l2_granule_bytes or 1)
    lower(-1, units, lambda units: Change(l2=l2_size(stack, units)))
    lower(0, best.setup.hardware.drives, lambda count: Change(drives=count))
    grid = search.grid(best.setup)
    for index in reversed(range(0 if targets.minimize == "cost" else grid.index_of(best.setup.l1))):
        trial = search.exact.trial(best.setup.changed(l1=grid.size(index)))
        if not targets.met(trial):
            break
        best = trial
    return best


def l2_size(stack: Stack, units: int) -> Size:
    """L2 is searched in the steps that the stack's setting has: whole GiB, or else rows."""
    return in_bytes(units * stack.l2_granule_bytes) if stack.l2_granule_bytes else in_rows(units)


def l2_units(layout: Layout, budget: int | None) -> int:
    """As many as hold all the job's rows, or fit the budget."""
    row_bytes = layout.stack.l2_row_bytes(layout.widest.row_bytes)
    if row_bytes is None:
        return 0
    unit = layout.stack.l2_granule_bytes or row_bytes
    enough = layout.most_on_a_rank(lambda cache: -(-cache.used_rows * row_bytes // unit))
    narrowest = min((layout.stack.l2_row_bytes(c.row_bytes) or 0 for c in layout.caches), default=0)
    enough = min(enough, MAX_CACHE_ROWS * narrowest // unit)
    if budget is None:
        return enough
    room = max(budget - layout.least_memory("dram"), 0)
    return min(room // layout.hardware.ranks_per_host // unit, enough)


def _l2_sizes(targets: Targets, layout: Layout) -> list[Size]:
    """L2 spares the drive, but changes nothing about L1's hit rate."""
    budget = layout.hardware.dram_budget
    helps = targets.minimize == "cost" or (budget is not None and not targets.only_hit_rate)
    most = l2_units(layout, budget) if helps and layout.needs_drives else 0
    return [l2_size(layout.stack, n) for n in sorted({int(most * share) for share in _L2_SHARES})]


def _with_ever_more_drives(
    search: SizeSearch, allowance: Allowance, setup: Setup
) -> Inquiry[list[Candidate]]:
    found: list[Candidate] = []
    met = search.targets.met
    for drives in allowance.drive_counts(search.layouts.of(setup)):
        more, before = setup.changed(drives=drives), found[-1].trial if found else None
        if before and search.layouts.of(more).drives_in_use == before.layout.drives_in_use:
            break
        found.append((yield from search.candidate(more)))
        trial = found[-1].trial
        no_gain = before and met(before) and before.setup.l1 == trial.setup.l1
        if met(trial) and (no_gain or search.grid(setup).index_of(trial.setup.l1) == 0):
            break
    return found
