"""The outcome of tuning, in words."""

from collections.abc import Iterator

from sim.commands.tune.search import Trial
from sim.commands.tune.targets import Targets
from sim.config.sweep import Sweep
from sim.model.sums import MIN_STEADY_STEPS
from sim.support.ratios import complement
from sim.support.units import counted, show_bytes, show_share
from sim.totals import show


def verdict(sweep: Sweep, best: Trial, targets: Targets) -> str:
    setup, totals = best.setup, best.run.totals
    if not best.met:
        return f"Nothing reaches {targets}: {'; '.join(_reasons(best, targets))}."
    caches = setup.most_on_a_rank(lambda cache: 1)
    parts = [
        f"an L1 of {counted(setup.cache_rows, 'row')}" + (f" in {caches} caches" * (caches > 1))
    ]
    parts += [f"an L2 of {setup.l2_rows:,} rows"] * bool(setup.l2_rows)
    parts += [counted(setup.drives, "drive")] * bool(setup.drives)
    hardware = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    named = f"{setup.stack.name} with " if "stack" in sweep.run.given() else ""
    per_rank = " a rank" if setup.ranks > 1 else ""
    return (
        f"For {targets}: {named}{hardware}, {'using' if named else 'with'} {setup.policy} and "
        f"{setup.prefetch.name}. That takes {show_bytes(totals.hbm_bytes)} of HBM{per_rank} in "
        "all, "
        f"and {show_bytes(totals.dram_bytes)} of DRAM."
    )


def ssd_needed(sweep: Sweep, best: Trial) -> tuple[bool, str]:
    """Whether the tables have to be offloaded at all and, if not, why not."""
    setup = best.setup
    sizes = [0] * setup.ranks
    for cache in (*setup.caches, *setup.resident):
        sizes[cache.rank] += sum(part.rows * part.row_bytes for part in cache.parts)
    per_host = setup.ranks_per_host
    host_bytes = max(sum(sizes[at : at + per_host]) for at in range(0, len(sizes), per_host))
    tables = "the tables" if sweep.trace.declared_rows else "the rows of this trace"
    if not any(tier.on_drive for tier in setup.tiers):
        return False, "No SSD is needed: every table is placed in memory."
    if max(sizes) <= max(setup.job.hbm_budget or 0, best.met * best.run.totals.hbm_bytes):
        return (
            False,
            f"No SSD is needed: {tables} fit in {show_bytes(max(sizes))} of HBM (--place hbm:inf).",
        )
    if host_bytes <= (setup.job.dram_budget or 0):
        way = "--stack torchrec-uvm" if setup.stack.kernel else "--place dram:inf"
        return (
            False,
            f"No SSD is needed: {tables} fit in {show_bytes(host_bytes)} of DRAM ({way}).",
        )
    return True, ""


def _reasons(closest: Trial, targets: Targets) -> Iterator[str]:
    setup, totals, short = closest.setup, closest.run.totals, targets.short(closest.run)
    for name in setup.over_budget(totals):
        yield (
            f"the closest setup needs {show_bytes(totals[f'{name}_bytes'])} "
            f"of {name.upper()}, over the budget"
        )
    within = "within the budget " if setup.job.hbm_budget is not None else ""
    if "hit_rate" in short:
        cap = complement(totals.cold_misses, totals.unique_indices) or 0
        if cap < targets.least["hit_rate"]:
            yield f"cold misses cap the hit rate at {show_share(cap)}"
        else:
            yield f"the best hit rate {within}is {show_share(totals.hit_rate)}"
    if "offload_efficiency" in short:
        saturated = (
            totals.prefetch_duration_ms + totals.write_duration_ms
            > totals.steps * setup.step_time_ms
        )
        if saturated and totals.limited_by == "queue depth":
            cause = f"too few reads are in flight ({setup.stack.deeper_reads} would help)"
        elif saturated and totals.limited_by not in ("link", "host CPU"):
            cause = f"the drive is saturated ({totals.limited_by})"
        elif saturated:
            cause = f"the {totals.limited_by} is saturated"
        else:
            cause = "the lookahead is too short to hide the reads"
        yield f"{cause}, and the best efficiency {within}is {show_share(totals.offload_efficiency)}"
    if "ssd_life_days" in short:
        life = show("ssd_life_days", totals.ssd_life_days)
        yield (
            f"the drive lasts {life} at the largest size {within}that this trace can "
            "fill and turn over"
        )
    if targets.life_unknown(setup, closest.run):
        if totals.steady_steps < MIN_STEADY_STEPS:
            yield (
                "the trace is too short to estimate wear, which needs "
                f"{MIN_STEADY_STEPS} steady steps"
            )
        else:
            yield (
                "the device profile lacks capacity, dwpd or warranty_years, so its life is unknown"
            )
