"""The outcome of tuning, in words."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from sim.config.setup import Change
from sim.model.course import joined
from sim.model.steady import MIN_STEADY_STEPS
from sim.model.wear import DAYS_PER_YEAR
from sim.search.side_by_side import ALL_IN_HBM
from sim.search.targets import LIFE, Targets, drives_filled, over_budget, too_large, wear_unknown
from sim.search.tuner import Findings
from sim.support.ratios import complement
from sim.support.units import (
    counted,
    in_words,
    show_bytes,
    show_days,
    show_money,
    show_ms,
    show_share,
)
from sim.totals import show
from sim.trials.simulator import Trial
from sim.wording.scope import assumed_overlap, forecast_hint, scope, sentences
from sim.wording.settings import change_as_flags
from sim.wording.verdict import WAITING_FOR, speed_uncertain, state_in_words

_SPOKEN = {
    "hit_rate": "a hit rate of",
    "offload_efficiency": "an efficiency of",
    "ssd_life_days": "a drive life of",
}
_HOLDERS = {"hbm": "GPU", "dram": "host"}
_NOTABLE_MS, _NOTABLE_SHARE = 10_000, 0.1  # of a slow start or end: either is enough


def figures_in_words(figures: Mapping[str, float | None]) -> str:
    return " and ".join(f"{_SPOKEN[name]} {show(name, value)}" for name, value in figures.items())


def opening(found: Findings) -> str:
    summary = found.best.summary
    words = scope(summary, found.best.setup.workload.step_time_ms)
    if LIFE in found.targets.short(found.best) and not (
        summary.forecast or summary.totals.too_short or found.budget_binds
    ):
        too_short = "The trace is too short to show the wear of larger caches."
        return sentences(too_short, forecast_hint(), words)
    return words


def verdict(found: Findings, chosen: Change, names_stack: bool) -> Iterator[str]:
    """`chosen` is what it took of the other settings for which the user listed several values."""
    best, summary, targets = found.best, found.best.summary, found.targets
    asked = {n: v for n, v in targets.least.items() if not (n == LIFE and targets.default_life)}
    goal = figures_in_words(
        asked if found.met or LIFE not in targets.short(best) else targets.least
    )
    if summary.range_of("hit_rate"):
        goal += (
            f", at the cautious end of the {'forecast' if summary.extrapolation else 'estimate'}"
        )
    elif summary.range_of("offload_efficiency") and "offload_efficiency" in targets.least:
        goal += ", at the cautious end of its range"
    yield opening(found)
    if found.met:
        yield f"For {goal}, use {_recommendation(found, chosen, names_stack)}"
        for memory, room in too_large(best).items():
            yield (
                f"It does not fit a {_HOLDERS[memory]} of {show_bytes(room)}; give the size of "
                f"yours with --{memory}-budget."
            )
        yield from _life(found)
        yield from _over_time(found)
        yield from _large_saving(found)
    else:
        yield f"Nothing reaches {goal}: {'; '.join(_reasons(best, targets))}."
        if found.remedies:
            changes = (change_as_flags(change) for change, _ in found.remedies)
            yield f"It would with {', or with '.join(changes)}."
        elif (short := targets.short(best)) and not targets.obstacles(best):
            reached = figures_in_words({name: targets.reached(best, name) for name in short})
            more = "Neither more drives nor larger caches"
            if not best.layout.needs_drives:
                more = "No larger cache"
                reached += ", or give a faster --link" if "offload_efficiency" in short else ""
            yield f"{more} would reach it, so ask for less than {reached}."
        if targets.default_life and LIFE in targets.short(best):
            yield "That life is the default; --ssd-life sets another."
    if speed_uncertain(summary):
        yield assumed_overlap(best.layout.stack)
    yield from _cheaper(found) if found.cheaper else _without_an_ssd(found)


def warnings(found: Findings) -> Iterator[str]:
    best, targets = found.best, found.targets
    if found.floor == "sample":
        yield "A smaller L1 may do, but is too small for this sample. Raise --sample to see."
    life = best.summary.cautious(LIFE)
    warranty = (best.setup.hardware.device.warranty_years or 0) * DAYS_PER_YEAR
    if found.met and best.setup.workload.step_time_basis == "assumed" and life and life < warranty:
        yield f"The drives may last only {show_days(life)}. To buy for wear, give --step-time."
    if targets.prices and wear_unknown(best):
        yield (
            "The cost has no replacements, since the drives' life is not known. "
            "Give a longer trace, and a profile with capacity, dwpd and warranty_years."
        )
    elif found.met and (other := found.cheaper_but_for_wear):
        l1, l2 = show_bytes(other.layout.l1_bytes), show_bytes(other.layout.l2_bytes)
        yield (
            f"An L1 of {l1} with an L2 of {l2} "
            f"may be cheaper, but this trace is too short to show its wear. {forecast_hint()}"
        )


def _life(found: Findings) -> Iterator[str]:
    best, targets = found.best, found.targets
    if not targets.default_life:
        return
    if LIFE in targets.of(best):
        drives = "drive outlasts" if best.setup.hardware.drives == 1 else "drives outlast"
        yield f"The {drives} the default --ssd-life of {show_days(targets.least[LIFE])}."
    elif wear_unknown(best):
        yield "Wear was not checked: the profile lacks its capacity, dwpd or warranty_years."


def _over_time(found: Findings) -> Iterator[str]:
    """The targets are for the whole job's mean, and may not hold at its ends."""
    least, course = found.targets.least, found.cautious_course
    notable_ms = min(_NOTABLE_MS, _NOTABLE_SHARE * joined(course).duration_ms)
    if (start := found.slow_start) and start.duration_ms > notable_ms:
        cost = show_ms(start.restart_cost_ms) if start.restart_cost_ms else "no time"
        yield (
            f"It starts slowly, with {figures_in_words(start.figures)} for the first "
            f"{show_ms(start.duration_ms)}, and each restart costs {cost}."
        )
    # Where the mean only just meets a target, chance puts half of the stretches a little below.
    least = {name: 1 - (1 - value) * (1 + _NOTABLE_SHARE) for name, value in least.items()}
    late = list(takewhile(lambda pace: pace.below(least), reversed(course)))[::-1]
    if 0 < len(late) < len(course) and (end := joined(late)).duration_ms > notable_ms:
        figures = figures_in_words({name: getattr(end, name) for name in end.below(least)})
        yield f"Its last {show_ms(end.duration_ms)} have {figures}, so tune again for a longer job."


def _cheaper(found: Findings) -> Iterator[str]:
    if not found.cheaper or not (trial := found.cheaper.option.trial):
        return
    name, totals, prices = found.cheaper.option.name, trial.summary.totals, found.targets.prices
    way = "keeping all tables in HBM (--place hbm:inf)" if name == ALL_IN_HBM else f"--stack {name}"
    needs = [f"{show_bytes(totals.hbm_bytes)} of HBM"]
    needs += [f"{show_bytes(totals.dram_bytes)} of DRAM"] if totals.dram_bytes else []
    needs.append(counted(drives, "drive") if (drives := trial.setup.hardware.drives) else "no SSD")
    if not found.met:
        yield f"But {way} meets it, with {in_words(needs)}."
        return
    basis = "your" if prices and not prices.assumed else "assumed"
    yield (
        f"But {way} is plainly better: it takes {in_words(needs)}, and costs "
        f"{show_share(1 - found.cheaper.share)} less at {basis} prices."
    )


def _without_an_ssd(found: Findings) -> Iterator[str]:
    layout = found.best.layout
    if not layout.needs_drives and found.ssd_needed:
        yield "Within that DRAM, the tables need an SSD."
    elif not layout.needs_drives and found.met:
        yield "No SSD is needed: every table is placed in memory."
    elif found.in_memory:
        memory, size, price = found.in_memory
        tables = f"the rows of this {'job' if found.best.summary.forecast else 'trace'}"
        tables = "the tables" if layout.widest.heights_declared else tables
        by_stack = memory == "dram" and layout.stack.kernel
        way = "--stack torchrec-uvm" if by_stack else f"--place {memory}:inf"
        place = f"{show_bytes(size)} of {memory.upper()}"
        yield f"No SSD is needed if, instead, you keep {tables} in {place} ({way})."
        if price is not None and (prices := found.targets.prices):
            money = show_money(price, prices.currency)
            yield f"That DRAM costs {money}, which is less than the drives do."


def _recommendation(found: Findings, chosen: Change, names_stack: bool) -> str:
    setup, layout, totals = found.best.setup, found.best.layout, found.best.summary.totals
    hardware, caches = setup.hardware, layout.most_on_a_rank(lambda cache: 1)
    if not caches:
        return f"no cache: the tables take {show_bytes(totals.hbm_bytes)} of HBM."
    differ = len(set(layout.by_rank(lambda cache: cache.cache_rows * cache.row_bytes).values())) > 1
    size = f"{'up to ' if differ else ''}{show_bytes(layout.l1_bytes)}"
    if not (differ or layout.widths_differ):
        size += f" ({counted(layout.cache_rows, 'row')})"
    if caches > 1:
        size += f" in {'up to ' if differ else ''}{caches} caches"
    parts = [f"an L1 of {size}"]
    if layout.l2_rows:
        parts.append(f"an L2 of {show_bytes(layout.l2_bytes)}")
    if hardware.drives:
        parts.append(counted(hardware.drives, f"{hardware.device.name} drive"))
        parts[-1] += " a host" if hardware.hosts > 1 else ""
    named = f"{setup.stack} with " if names_stack else ""
    flags = f" and {change_as_flags(chosen)}" if chosen else ""
    per_rank, per_host = (
        (" on the fullest rank", " a host") if hardware.ranks > 1 else (" in all", "")
    )
    prefetch = "no prefetch" if setup.scheme.prefetch.name == "none" else setup.scheme.prefetch.name
    words = (
        f"{named}{in_words(parts)}, running the policy {setup.scheme.policy} with "
        f"{prefetch}{flags}. That takes {show_bytes(totals.hbm_bytes)} of "
        f"HBM{per_rank}, and {show_bytes(totals.dram_bytes)} of DRAM{per_host}."
    )
    if gaps := layout.stack.own_gaps(layout.caches):
        software = "This library" if setup.stack == "ssdcache" else "TorchRec"
        words += f" {software} cannot run that today: it lacks {in_words(gaps)}."
    if found.floor == "steps":
        words += " No smaller L1 holds the steps in flight."
    if resident := sum(not tier.cached for tier in setup.tiers):
        words += f" {counted(resident, 'table')} {'stays' if resident == 1 else 'stay'} in HBM."
    if cost := found.targets.cost(found.best):
        words += (
            f" It costs {show_money(cost.with_stalls, cost.currency)} over {cost.years:g} years"
            f"{', with the GPU time lost to stalls' if cost.stalls > cost.total / 100 else ''}, "
            f"at {'assumed' if cost.basis == 'assumed' else 'your'} prices."
        )
    return words


def _large_saving(found: Findings) -> Iterator[str]:
    """Nobody should buy the recommendation without hearing of a change that halves it."""
    for change, trial in sorted(found.savings, key=lambda s: s.trial.summary.totals.hbm_bytes)[:1]:
        if 2 * (hbm := trial.summary.totals.hbm_bytes) <= found.best.summary.totals.hbm_bytes:
            yield f"With {change_as_flags(change)}, {show_bytes(hbm)} of HBM would do."


def _reasons(closest: Trial, targets: Targets) -> Iterator[str]:
    summary, totals, short = closest.summary, closest.summary.totals, targets.short(closest)
    for name in over_budget(closest):
        needs = f"{show_bytes(totals[f'{name}_bytes'])} of {name.upper()}"
        yield f"the closest setup needs {needs}, over the budget"
    if (needed := drives_filled(closest)) > (usable := closest.layout.drives_in_use):
        yield f"the store fills {counted(needed, 'drive')}, and it can use {usable}"
    within = "within the budget " if closest.setup.hardware.hbm_budget is not None else ""
    if "hit_rate" in short:
        cap = complement(totals.cold_misses, totals.unique_indices) or 0
        if cap < targets.least["hit_rate"]:
            yield f"cold misses cap the hit rate at {show_share(cap)}"
        else:
            yield f"the best hit rate {within}is {show_share(summary.cautious('hit_rate'))}"
    if "offload_efficiency" in short:
        busy_ms = totals.prefetch_duration_ms + totals.write_duration_ms
        cause = "reads that the lookahead does not hide"
        if busy_ms > totals.steps * closest.setup.workload.step_time_ms:
            cause = WAITING_FOR[totals.limited_by]
        cause = state_in_words(totals) or cause
        best = show_share(summary.cautious("offload_efficiency"))
        yield f"steps wait for {cause}, and the best efficiency {within}is {best}"
    if LIFE in short:
        limit = "" if summary.forecast else "that this trace can fill and turn over"
        life = show_days(targets.reached(closest, LIFE))
        yield f"the drive lasts {life} at the largest size {within}{limit}".rstrip()
    if targets.life_unknown(closest):
        if totals.written_bytes_per_day is None:
            yield f"wear cannot be told from fewer than {MIN_STEADY_STEPS} steady steps"
        else:
            yield "without capacity, dwpd and warranty_years in the profile, the life is unknown"
