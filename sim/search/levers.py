"""The settings that can be raised to meet a target, and the least of them that would.

`simulate` and `tune` both go by these, so that neither gives up where the other finds a cure.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from sim.config.setup import Change, Setup
from sim.layout.checks import check_all_but_sizes
from sim.layout.layout import Layout
from sim.traces.trace import Trace
from ssdcache.errors import InputError
from ssdcache.planner.prefetchers import Prefetch, lookahead

MOST_DRIVES = 256


class Lever(NamedTuple):
    now: int
    most: int
    at: Callable[[int], Change]


def least(too_few: int, enough: int, suffices: Callable[[int], bool], within: int = 0) -> int:
    """By halving, to one part in `within` if that is given."""
    while enough - too_few > max(enough // within if within else 0, 1):
        middle = (enough + too_few) // 2
        too_few, enough = (too_few, middle) if suffices(middle) else (middle, enough)
    return enough


def least_change(levers: Sequence[Lever], suffices: Callable[[Change], bool]) -> Change | None:
    """All are raised to their most. Then each in turn, the dearest first, is lowered again."""
    amounts = [lever.most for lever in levers]

    def suffices_with(number: int, amount: int) -> bool:
        return suffices(_change(levers, [*amounts[:number], amount, *amounts[number + 1 :]]))

    if not (levers and suffices(utmost(levers))):
        return None
    for number, lever in enumerate(levers):
        enough = partial(suffices_with, number)
        # The answer is most often near what there is, so that is doubled before any halving.
        too_few, amount = lever.now - 1, lever.now
        while amount < lever.most and not enough(amount):
            too_few, amount = amount, min(max(2 * amount, 1), lever.most)
        amounts[number] = least(too_few, amount, enough)
    return _change(levers, amounts)


def utmost(levers: Sequence[Lever]) -> Change:
    return _change(levers, [lever.most for lever in levers])


def _change(levers: Sequence[Lever], amounts: Sequence[int]) -> Change:
    change = Change()
    for lever, amount in zip(levers, amounts, strict=True):
        if amount != lever.now:
            change |= lever.at(amount)
    return change


def io_levers(layout: Layout) -> list[Lever]:
    """Drives, and reads in flight. No counter changes with them."""
    if not layout.needs_drives:
        return []
    drives = Lever(layout.hardware.drives, MOST_DRIVES, lambda count: Change(drives=count))
    return [lever for lever in (drives, depth_lever(layout)) if lever.now < lever.most]


def depth_lever(layout: Layout) -> Lever:
    """It stands at 0 where the drive's profile decides how many reads are in flight."""
    stack = layout.stack
    if stack.depth_setting == "shards":
        return Lever(stack.storage.shards, stack.most_depth, lambda count: Change(shards=count))
    now = stack.io(layout.widest, layout.hardware.device).reads_in_flight or 0
    return Lever(now, stack.most_depth, lambda depth: Change(queue_depth=depth))


def deeper_lookaheads(setup: Setup) -> list[Prefetch]:
    """Inference cannot see its next request, unless the user said that it can."""
    if not (depth := setup.scheme.depth) and setup.workload.mode == "infer":
        return []
    return [lookahead(max(times * depth, times // 2)) for times in (2, 4, 8)]


def can_become(trace: Trace, layout: Layout, other: Layout) -> bool:
    """Nobody has a use for a change that their software cannot run."""
    try:
        check_all_but_sizes(trace, other)
    except InputError:
        return False
    before, after = (set(each.stack.own_gaps(each.caches)) for each in (layout, other))
    return after <= before
