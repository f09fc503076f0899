"""Which of several runs is the better buy. A sweep's verdict and `tune` go by the same order."""

from collections.abc import Sequence

from sim.results import Run
from ssdcache.planner.policies import SIMULATED

# A step that loses less than this share of its speed is said to keep up.
KEEPS_UP = 0.99


def cost(run: Run) -> tuple[int, int, int]:
    """Less HBM comes first, then less DRAM, then fewer drives."""
    return run.totals.hbm_bytes, run.totals.dram_bytes, run.config.drives


def is_ideal(run: Run) -> bool:
    """It knows the future, so nobody can deploy it."""
    return SIMULATED[run.config.policy].needs_future


def best_value(runs: Sequence[Run]) -> Run:
    """The cheapest run that keeps up or, if none does, the fastest."""

    def order(run: Run) -> tuple[float, ...]:
        speed = min(run.totals.offload_efficiency or 0, KEEPS_UP)
        return is_ideal(run), -speed, *cost(run), run.totals.rows_read

    return min(runs, key=order)
