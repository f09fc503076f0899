"""The outcome of tuning, in words."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from sim.commands.tune.alternatives import Change
from sim.commands.tune.search import Candidate, Search
from sim.commands.tune.targets import SPOKEN, Targets, Trial, cautious, wear_unknown
from sim.model.scope import forecast_hint, range_of, scope
from sim.model.sums import MIN_STEADY_STEPS
from sim.model.verdict import WAITING_FOR
from sim.model.wear import DAYS_PER_YEAR
from sim.support.ratios import complement
from sim.support.units import counted, in_words, show_bytes, show_days, show_money, show_share
from sim.totals import show


def opening(search: Search, best: Trial) -> str:
    setup, run, targets, rungs = best.setup, best.run, search.targets, search.rungs(best.setup)
    words = scope(run.totals, run.details, setup.step_time_ms)
    budget_binds = setup.job.hbm_budget is not None and rungs.rung_of(setup) == len(rungs) - 1
    if "ssd_life_days" in targets.short(run) and not (
        setup.job_steps or run.totals.too_short or budget_binds
    ):
        hint = forecast_hint(run.details)
        return f"The trace is too short to show the wear of larger caches. {hint} {words}".rstrip()
    return words


def verdict(
    search: Search, best: Trial, remedies: Sequence[Change], savings: Sequence[Change]
) -> str:
    setup, run, targets = best.setup, best.run, search.targets
    goal = str(targets)
    if range_of(run.details, "hit_rate"):
        goal += f", at the cautious end of the {'forecast' if setup.forecasts else 'estimate'}"
    if best.met:
        advice = f"For {goal}, use {_recommendation(search, best)}"
        return " ".join([opening(search, best), advice, *_large_saving(best, savings)]).lstrip()
    sentences = [
        opening(search, best),
        f"Nothing reaches {goal}: {'; '.join(_reasons(best, targets))}.",
    ]
    if remedies:
        sentences.append(f"It would with {', or with '.join(change for change, _ in remedies)}.")
    elif (short := targets.short(run)) and not targets.obstacles(setup, run):
        reached = " and ".join(f"{SPOKEN[n]} {show(n, cautious(run, n))}" for n in short)
        sentences.append(
            f"Neither more drives nor more memory would reach it, so ask for less than {reached}."
        )
    return " ".join(filter(None, sentences))


def warnings(search: Search, best: Trial, leads: Iterable[Candidate]) -> Iterator[str]:
    setup, run, targets = best.setup, best.run, search.targets
    yield from run.warnings
    rungs, life = search.rungs(setup), cautious(run, "ssd_life_days")
    if rungs.sampling_binds and rungs.rung_of(setup) == 0:
        yield "A smaller L1 may do, but is too small for this sample. Raise --sample to see."
    warranty = (setup.device.warranty_years or 0) * DAYS_PER_YEAR
    if (
        best.met
        and life
        and life < warranty
        and not (targets.prices or "ssd_life_days" in targets.least)
    ):
        yield f"Wear was no target, and the drives may last only {show_days(life)}; see --ssd-life."
    if targets.prices and wear_unknown(setup, run):
        yield "The cost has no replacements, since the drives' life is not known."
    elif targets.minimize == "cost" and best.met and not setup.job_steps:
        yield from _cheaper_but_for_wear(targets, best, [lead.trial for lead in leads])


def _cheaper_but_for_wear(targets: Targets, best: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    def total(trial: Trial) -> float:
        return float((targets.cost(trial) or {})["total"])

    unknown = [trial for trial in trials if trial.met and wear_unknown(trial.setup, trial.run)]
    if unknown and total(other := min(unknown, key=total)) < total(best):
        yield (
            f"An L1 of {other.setup.cache_rows:,} rows with an L2 of {other.setup.l2_rows:,} may "
            f"be cheaper, but this trace is too short to show its wear. {forecast_hint({})}"
        )


def ssd_needed(search: Search, best: Trial) -> tuple[bool, str]:
    """Whether the tables have to be offloaded to drives at all and, if not, why not."""
    setup, trace = best.setup, search.sweep.trace
    by_rank: Counter[int] = Counter()
    by_host: Counter[int] = Counter()
    for cache in (*setup.caches, *setup.resident):
        size = sum(
            p.rows * setup.stack.resident_row_bytes(p.shape, setup.optimizer) for p in cache.parts
        )
        by_rank[cache.rank] += size
        by_host[cache.rank // setup.ranks_per_host] += size
    hbm, dram = max(by_rank.values()), max(by_host.values())
    tables = (
        "the tables"
        if trace.declared_rows
        else f"the rows of this {'job' if setup.job_steps else 'trace'}"
    )
    if not any(tier.on_drive for tier in setup.tiers):
        if "dram" in setup.over_budget(best.run.totals):
            return True, "Within that DRAM, the tables need an SSD."
        return False, "No SSD is needed: every table is placed in memory." * best.met
    instead = "No SSD is needed if, instead, you keep"
    if hbm <= max(setup.job.hbm_budget or 0, best.met * best.run.totals.hbm_bytes):
        return False, f"{instead} {tables} in {show_bytes(hbm)} of HBM (--place hbm:inf)."
    way = "--stack torchrec-uvm" if setup.stack.kernel else "--place dram:inf"
    in_dram = f"{instead} {tables} in {show_bytes(dram)} of DRAM ({way})."
    if dram <= (setup.job.dram_budget or 0):
        return False, in_dram
    prices, cost = search.targets.prices, search.targets.cost(best)
    if prices and cost and setup.job.dram_budget is None:
        price = by_host.total() / 2**30 * prices.dram_per_gib
        if price < cost["total"] - cost["hbm"]:
            money = show_money(price, cost["currency"])
            return False, f"{in_dram} That DRAM costs {money}, which is less than the drives do."
    return True, ""


def _recommendation(search: Search, best: Trial) -> str:
    setup, totals = best.setup, best.run.totals
    caches = setup.most_on_a_rank(lambda cache: 1)
    if not caches:
        return f"no cache: the tables take {show_bytes(totals.hbm_bytes)} of HBM."
    size = counted(setup.cache_rows, "row")
    if setup.widths_differ:
        size = show_bytes(best.run.config.l1_bytes)
    parts = [f"an L1 of {size}" + f" in {caches} caches" * (caches > 1)]
    parts += [f"an L2 of {setup.l2_rows:,} rows"] * bool(setup.l2_rows)
    parts += [counted(setup.drives, f"{setup.device.name} drive")] * bool(setup.drives)
    hardware = in_words(parts)
    named = f"{setup.stack.name} with " if "stack" in setup.run.given() else ""
    per_rank = " a rank" if setup.ranks > 1 else ""
    words = (
        f"{named}{hardware}, running the policy {setup.policy} with "
        f"{setup.prefetch.name}. That takes {show_bytes(totals.hbm_bytes)} of HBM{per_rank} in "
        f"all, and {show_bytes(totals.dram_bytes)} of DRAM."
    )
    if cost := search.targets.cost(best):
        words += (
            f" It costs {show_money(cost['total'], cost['currency'])} over {cost['years']:g} "
            f"years, at {'assumed' if cost['basis'] == 'assumed' else 'your'} prices."
        )
    rungs = search.rungs(setup)
    if setup.caches and rungs.rung_of(setup) == 0 and rungs.holds_just_the_steps:
        words += " That is the smallest L1 that holds the steps in flight."
    return words


def _large_saving(best: Trial, savings: Sequence[Change]) -> Iterator[str]:
    """Nobody should buy the recommendation without hearing of a change that halves it."""
    for change, trial in sorted(savings, key=lambda saving: saving[1].run.totals.hbm_bytes)[:1]:
        if 2 * (hbm := trial.run.totals.hbm_bytes) <= best.run.totals.hbm_bytes:
            yield f"With {change}, {show_bytes(hbm)} of HBM would do."


def _reasons(closest: Trial, targets: Targets) -> Iterator[str]:
    setup, run, short = closest.setup, closest.run, targets.short(closest.run)
    totals = run.totals
    for name in setup.over_budget(totals):
        yield (
            f"the closest setup needs {show_bytes(totals[f'{name}_bytes'])} "
            f"of {name.upper()}, over the budget"
        )
    if (needed := setup.drives_for_store(run.details.get("forecast"))) > setup.drives_in_use:
        yield f"the store fills {counted(needed, 'drive')}, and it can use {setup.drives_in_use}"
    within = "within the budget " if setup.job.hbm_budget is not None else ""
    if "hit_rate" in short:
        cap = complement(totals.cold_misses, totals.unique_indices) or 0
        if cap < targets.least["hit_rate"]:
            yield f"cold misses cap the hit rate at {show_share(cap)}"
        else:
            yield f"the best hit rate {within}is {show_share(cautious(run, 'hit_rate'))}"
    if "offload_efficiency" in short:
        best = show_share(cautious(run, "offload_efficiency"))
        yield f"{_bottleneck(closest)}, and the best efficiency {within}is {best}"
    if "ssd_life_days" in short:
        limit = "" if setup.job_steps else "that this trace can fill and turn over"
        life = show_days(cautious(run, "ssd_life_days"))
        yield f"the drive lasts {life} at the largest size {within}{limit}".rstrip()
    if targets.life_unknown(setup, run):
        if totals.written_bytes_per_day is None:
            yield f"wear cannot be told from fewer than {MIN_STEADY_STEPS} steady steps"
        else:
            yield "without capacity, dwpd and warranty_years in the profile, the life is unknown"


def _bottleneck(trial: Trial) -> str:
    setup, totals = trial.setup, trial.run.totals
    busy_ms = totals.prefetch_duration_ms + totals.write_duration_ms
    if busy_ms <= totals.steps * setup.step_time_ms:
        return "steps wait for reads that the lookahead does not hide"
    return f"steps wait for {WAITING_FOR[totals.limited_by]}"
