"""What can be forecast, and what can be estimated from a sample."""

from sim.config.setup import Scheme
from sim.options import DEFAULT_STEP_MS, MAX_JOB_STEPS, ForecastOptions
from sim.support.units import counted
from ssdcache.errors import InputError

FORECAST_POLICIES = ("fbgemm", "lru")
FEWEST_SAMPLED_ROWS = 256


def job_steps_of(options: ForecastOptions, step_ms: float | None) -> int | None:
    if options.job_length is None:
        return options.job_steps
    if options.job_steps:
        raise InputError("--job-steps and --job-length both give the job's length; use one of them")
    if step_ms == 0:
        raise InputError("--job-length needs a --step-time above 0; or give --job-steps")
    steps = round(options.job_length / (step_ms or DEFAULT_STEP_MS))
    if not 1 <= steps <= MAX_JOB_STEPS:
        raise InputError(
            f"--job-length must be from 1 to {MAX_JOB_STEPS:,} steps long, not {steps:,}"
        )
    return steps


def beyond_forecasts(scheme: Scheme) -> str | None:
    obstacles = {
        scheme.policy: scheme.policy not in FORECAST_POLICIES,
        scheme.prefetch.name: not scheme.prefetch.only_looks_ahead,
        "--admit-after": scheme.admit_after > 1,
    }
    if name := next((name for name, applies in obstacles.items() if applies), None):
        return (
            f"{name} cannot be forecast: what it keeps depends on more than how recently each row "
            f"was used. Forecast {' or '.join(FORECAST_POLICIES)} with a plain lookahead, and "
            "compare the others on the trace alone"
        )
    return None


def too_small_to_sample(rows: int, rate: float) -> str | None:
    """`rows` are those of all a job's caches."""
    if rate < 1 and round(rows * rate) < FEWEST_SAMPLED_ROWS:
        remedy = "the whole trace"
        if rows >= 2 * FEWEST_SAMPLED_ROWS:
            remedy = f"--sample 1/{rows // FEWEST_SAMPLED_ROWS:d}, or {remedy}"
        return (
            f"an L1 of {counted(rows, 'row')} is too small for a sample of {rate:g}, which leaves "
            f"it fewer than {FEWEST_SAMPLED_ROWS}; it needs {remedy}"
        )
    return None


def smallest_sampled(rate: float) -> int:
    """The rows that a job's caches must have in all."""
    return 0 if rate == 1 else int(FEWEST_SAMPLED_ROWS / rate) + 1
