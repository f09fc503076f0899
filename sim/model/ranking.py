"""Which of several runs is the better one. `compare`, a sweep's verdict and `tune` go by this."""

from collections.abc import Iterable, Sequence

from sim.results.runs import Run
from sim.results.summary import Summary

# A step that loses less than this share of its speed is said to keep up.
KEEPS_UP = 0.99


def outlay(summary: Summary, drives: int) -> tuple[int, int, int]:
    """Less HBM comes first, then less DRAM, then fewer drives, each in the whole job."""
    totals, ranks, hosts = summary.totals, len(summary.ranks), len(summary.hosts)
    return ranks * totals.hbm_bytes, hosts * totals.dram_bytes, hosts * drives


def is_optimum(run: Run) -> bool:
    """It knows the whole future, so it is a point of reference and no rival."""
    return bool(run.config.knows_future)


def speed_kept(summary: Summary) -> float:
    """At the cautious end of any range, which decides whether it keeps up."""
    return summary.cautious("offload_efficiency") or 0


def as_fast(run: Run, other: Run) -> bool:
    return KEEPS_UP * step_ms(run) <= step_ms(other)


def fastest(runs: Sequence[Run]) -> list[Run]:
    """Those within 1% of the best speed and, among them, of the best at the cautious end."""
    first = min(runs, key=step_ms)
    level = [run for run in runs if as_fast(run, first)]
    enough = KEEPS_UP * max(map(speed_kept, level))
    return [run for run in level if speed_kept(run) >= enough]


def ranked(runs: Iterable[Run]) -> list[Run]:
    """By speed. The `fastest` are tied, and go by their traffic, and then as they came."""
    left, order = list(runs), []
    while left:
        order += sorted(fastest(left), key=traffic)
        left = [run for run in left if run not in order]
    return order


def best_value(runs: Sequence[Run]) -> Run:
    """The cheapest run that keeps up or, if none does, that keeps up with the fastest."""
    real = [run for run in runs if not is_optimum(run)] or runs
    speeds = {run: speed_kept(run) for run in real}
    most = max(speeds.values())
    enough = KEEPS_UP if most >= KEEPS_UP else KEEPS_UP * most
    good = [run for run in real if speeds[run] >= enough]
    return min(good, key=lambda run: (outlay(run, run.config.drives), traffic(run)))


def step_ms(run: Run) -> float:
    """The mean time of a step, with its wait."""
    totals, efficiency = run.totals, run.totals.offload_efficiency
    return float(
        run.config.step_time_ms / efficiency if efficiency else totals.stall_ms / totals.steps
    )


def misses_a_step(run: Run) -> float:
    return float(run.totals.unique_misses / run.totals.steps)


def moved_a_step(run: Run) -> tuple[float, float]:
    """The rows that it reads from the drive, and writes. Without one, those of host memory."""
    totals = run.totals
    read, written = totals.rows_read, totals.rows_written
    if not run.config.drives:
        read = totals.dram_reads
        written = totals.evictions + totals.released_rows if run.config.mode == "train" else 0
    return read / totals.steps, written / totals.steps


def traffic(run: Run) -> float:
    return sum(moved_a_step(run))
