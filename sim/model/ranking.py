"""Which of several runs is the better buy. A sweep's verdict and `tune` go by the same order."""

from collections.abc import Sequence

from sim.results.runs import Run
from sim.results.summary import Summary

# A step that loses less than this share of its speed is said to keep up.
KEEPS_UP = 0.99


def outlay(summary: Summary, drives: int) -> tuple[int, int, int]:
    """Less HBM comes first, then less DRAM, then fewer drives, each in the whole job."""
    totals, ranks, hosts = summary.totals, len(summary.ranks), len(summary.hosts)
    return ranks * totals.hbm_bytes, hosts * totals.dram_bytes, hosts * drives


def is_optimum(run: Run) -> bool:
    """Its policy knows the whole future, so it is a bound and no rival."""
    return bool(run.config.policy == "belady")


def speed_kept(summary: Summary) -> float:
    """At the cautious end of any range, which decides whether it keeps up."""
    return summary.cautious("offload_efficiency") or 0


def best_value(runs: Sequence[Run]) -> Run:
    """The cheapest run that keeps up or, if none does, that keeps up with the fastest."""
    real = [run for run in runs if not is_optimum(run)] or runs
    speeds = {run: speed_kept(run) for run in real}
    fastest = max(speeds.values())
    enough = KEEPS_UP if fastest >= KEEPS_UP else KEEPS_UP * fastest
    good = [run for run in real if speeds[run] >= enough]
    return min(good, key=lambda run: outlay(run, run.config.drives))


def step_ms(run: Run) -> float:
    """The mean time of a step, with its wait."""
    totals, efficiency = run.totals, run.totals.offload_efficiency
    return float(
        run.config.step_time_ms / efficiency if efficiency else totals.stall_ms / totals.steps
    )


def misses_a_step(run: Run) -> float:
    return float(run.totals.unique_misses / run.totals.steps)
