"""Searches the drives, the L2 and the settings that cost nothing, which may go with an L1."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from sim.config.device import Device
from sim.config.setup import Change, Setup
from sim.config.stacks.stack import Stack
from sim.layout.layout import Layout
from sim.model.ranking import speed_kept
from sim.search.evaluator import Search
from sim.search.levers import Lever, depth_lever, least
from sim.search.sizing import Candidate, SizeSearch
from sim.search.targets import Targets
from sim.support.units import Size, in_bytes, in_rows
from sim.trials.simulator import Trial

_L2_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 1)
# Without --drives: the most that are considered, and how many are shown though they do not pay.
_MOST_DRIVES, _DRIVES_SHOWN = 16, 4
# Each of these is a thread in every cache, so more of them are not free.
_MOST_FREE = {"shards": 32, "queue_depth": 128}
_NO_SLOWER = 0.001  # of efficiency
_MOST_ROWS = 5


class Allowance(NamedTuple):
    """What a recommendation may choose, beside its sizes."""

    devices: list[Device]
    drives: int | None  # None leaves it to the targets
    given: Collection[str]  # the options that it must leave as they are

    def most_drives(self, layout: Layout) -> int:
        if not layout.needs_drives:
            return 0
        return self.drives or max(layout.drives_for_store(), _MOST_DRIVES)

    def free_lever(self, layout: Layout) -> Lever | None:
        """The setting that puts more reads in flight, if it is left to the search."""
        name = layout.stack.depth_setting
        if name in self.given or not layout.needs_drives:
            return None
        lever, most = depth_lever(layout), _MOST_FREE[name]
        if name == "shards":  # each lies on one drive
            most = max(most, self.most_drives(layout))
        else:  # the option overrides the drive's own limit
            most = min(most, int(layout.hardware.device.queue_depth or most))
        return lever._replace(most=min(most, lever.most)) if 0 < lever.now < most else None


def survey(search: SizeSearch, allowance: Allowance, start: Setup) -> list[Candidate]:
    """A candidate for each device, L2 and number of drives that is worth having."""
    layout = search.layouts.of(start)
    series = search.on_sample.run(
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

    def bought(trial: Trial) -> tuple[Device, int, Size]:
        return trial.setup.hardware.device, trial.setup.hardware.drives, trial.setup.l2

    kept: dict[Device, list[Trial]] = {trial.setup.hardware.device: [] for trial in trials}
    # The setup that `always` was finished from would only repeat it.
    others = (t for t in trials if bought(t) != bought(always))
    for trial in sorted([always, *others], key=needs):
        own, (_, dram, hbm) = kept.setdefault(trial.setup.hardware.device, []), needs(trial)
        beaten = any(needs(o)[1] <= 1.1 * dram and needs(o)[2] <= 1.03 * hbm for o in own)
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


def with_fewest_threads(
    search: SizeSearch, allowance: Allowance, best: Trial, start: Setup
) -> Trial:
    """The search raised the free setting from that of `start`. Doubling finds how much it needs."""
    storage = start.storage
    plain = best.setup.changed(shards=storage.shards, queue_depth=storage.queue_depth)
    if not (lever := allowance.free_lever(search.layouts.of(plain))):
        return best
    speed, amount = speed_kept(best.summary), lever.now
    matters = "offload_efficiency" in search.targets.least
    while amount < lever.most:
        trial = search.exact.trial(
            plain.changed(**lever.at(amount)) if amount > lever.now else plain
        )
        slower = matters and speed_kept(trial.summary) < speed - _NO_SLOWER
        idle = trial.layout.drives_in_use < best.layout.drives_in_use
        if search.targets.order(trial) <= search.targets.order(best) and not (slower or idle):
            return trial
        amount *= 2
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
    if budget is None:
        return enough
    room = max(budget - layout.least_memory("dram"), 0)
    by_host = Counter(map(layout.hardware.host_of, {cache.rank for cache in layout.caches}))
    return min(room // max(by_host.values(), default=1) // unit, enough)


def _l2_sizes(targets: Targets, layout: Layout) -> list[Size]:
    """L2 spares the drive, but changes nothing about L1's hit rate."""
    budget = layout.hardware.dram_budget
    helps = targets.minimize == "cost" or (budget is not None and not targets.only_hit_rate)
    most = l2_units(layout, budget) if helps and layout.needs_drives else 0
    return [l2_size(layout.stack, n) for n in sorted({int(most * share) for share in _L2_SHARES})]


def _with_ever_more_drives(
    search: SizeSearch, allowance: Allowance, setup: Setup
) -> Search[list[Candidate]]:
    targets, grid, layout = search.targets, search.grid(setup), search.layouts.of(setup)
    if lever := allowance.free_lever(layout):
        setup = setup.changed(**lever.at(lever.most))
    most, hardware = allowance.most_drives(layout), setup.hardware
    drives = min(max(layout.drives_for_store(), 1), most)
    least_hbm = hardware.ranks * grid.layout_at(setup, grid.rows[0]).least_memory("hbm")
    found: list[Candidate] = []

    def may_pay() -> bool:
        if targets.minimize != "hbm" or drives <= _DRIVES_SHOWN:
            return True
        at_best = targets.hbm_and_drives(least_hbm, replace(hardware, drives=drives))
        return (False, 0, 0, at_best) < min(targets.order(each.trial) for each in found)

    while not found or may_pay():
        more, before = setup.changed(drives=drives), found[-1].trial if found else None
        if before and search.layouts.of(more).drives_in_use == before.layout.drives_in_use:
            break
        found.append((yield from search.candidate(more)))
        trial = found[-1].trial
        no_gain = before and targets.met(before) and before.setup.l1 == trial.setup.l1
        at_floor = grid.index_of(trial.setup.l1) == 0
        if drives == most or (targets.met(trial) and (no_gain or at_floor)):
            break
        if targets.short(trial).keys() == {"hit_rate"}:  # which no drive raises
            break
        drives = min(drives + max(drives // 3, 1), most)
    return found
