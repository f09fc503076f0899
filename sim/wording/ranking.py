"""What `compare` says: which scheme to run, what is left to gain, and why a step waits."""

import shlex
from collections.abc import Iterator, Sequence

from sim.config.setup import Setup
from sim.layout.layout import Layout
from sim.model.ranking import KEEPS_UP, fastest, is_optimum, traffic
from sim.results.ranking import Ceiling, Timeline
from sim.results.runs import Run
from sim.support.ratios import complement
from sim.support.units import show_ms, show_share
from sim.wording.scope import assumed_optimizer, length_of_job, sentences, with_range
from sim.wording.verdict import drive_verdict, step_in_words
from ssdcache.planner.policies import TTL


def scheme_name(policy: str, prefetch: str) -> str:
    """The usual prefetcher goes unsaid, as does a policy that the prefetcher brings with it."""
    if policy == TTL.name or (policy, prefetch) == ("lru", "scratchpipe"):
        return prefetch
    return policy if prefetch == "lookahead:1" else f"{policy} + {prefetch}"


def name_of(run: Run) -> str:
    return scheme_name(run.config.policy, run.config.prefetch)


def failures(runs: Sequence[Run]) -> list[str]:
    return [f"{name_of(run)} failed: {run.error}" for run in runs if run.error]


def scheme_flags(setup: Setup, layout: Layout) -> str:
    """With which `simulate` repeats that run."""
    amount, scheme = setup.l1.amount, setup.scheme
    size = ["--cache", f"{amount}{'B' if setup.l1.unit == 'bytes' else ''}"]
    if setup.l1.unit == "factor":
        size = ["--load-factor", f"{amount.normalize():f}"]
    elif len(layout.caches) == 1:
        size = ["--cache", str(layout.cache_rows)]
    policy = [] if scheme.policy == TTL.name else ["--policy", scheme.policy]
    return shlex.join([*policy, "--prefetch", scheme.prefetch.name, *size])


def ranking_scope(baseline: Run) -> str:
    short = "The trace is too short for this size, so a longer one may rank the schemes otherwise."
    length = length_of_job(baseline, baseline.config.step_time_ms)
    return sentences(short if baseline.totals.too_short else "", length)


def ranking_verdict(
    runs: Sequence[Run], best: Run, baseline: Run, ceiling: Ceiling, layout: Layout
) -> str:
    """`layout` is that of the best."""
    real = [run for run in runs if not is_optimum(run)]
    return sentences(
        ranking_scope(baseline),
        *_win(best, baseline),
        _left_to_gain(best, ceiling, baseline.totals.too_short),
        *drive_verdict(best.totals, layout),
        *_within_reach(real, best, baseline),
        assumed_optimizer(layout.stack.workload) if layout.stack.name != "ssdcache" else "",
    )


def _win(best: Run, baseline: Run) -> Iterator[str]:
    step = step_in_words(best.config.step_time_ms, best.config.step_time_basis)
    name = "FBGEMM's scheme" if best is baseline else name_of(best)
    yield f"{name} is best, and keeps {_speed(best)} of the speed of {step}."
    if best is baseline:
        return
    saved = complement(traffic(best), traffic(baseline)) or 0
    moved = "reads and writes" if best.config.mode == "train" else "reads"
    change = f"{show_share(abs(saved))} {'fewer' if saved > 0 else 'more'} {moved}"
    speed = "is as fast" if baseline in fastest([best, baseline]) else f"keeps {_speed(baseline)}"
    yield f"FBGEMM's scheme {speed}{f', and the winner has {change}' if saved else ''}."


def _left_to_gain(best: Run, ceiling: Ceiling, too_short: bool) -> str:
    if best.totals.offload_efficiency >= KEEPS_UP:
        return ""
    most = show_share(ceiling.efficiency)
    if ceiling.efficiency >= KEEPS_UP:
        return f"The ceiling is {most}, so a better scheme might keep up."
    advice = ", so keeping up takes other hardware; `ssdcache tune` finds it"
    return f"No scheme can keep more than {most}{' on this trace' if too_short else advice}."


def _within_reach(runs: Sequence[Run], best: Run, baseline: Run) -> Iterator[str]:
    """The winner may be of no use to this job."""
    blind = next((run for run in runs if not run.config.steps_ahead), None)
    if best.config.mode == "infer" and blind and blind is not best:
        yield (
            f"A server that cannot see its next request does best with {name_of(blind)}, "
            f"which keeps {_speed(blind)}."
        )
    if best.config.stack != "ssdcache" and best.fbgemm_lacks:
        today = next((run for run in runs if not run.fbgemm_lacks), None)
        if today and today is not baseline:
            yield f"The best that TorchRec can run today is {name_of(today)}, at {_speed(today)}."
        else:
            yield "TorchRec cannot run the winner today."


def _speed(run: Run) -> str:
    return with_range(run, "offload_efficiency")


def why_it_waits(timeline: Timeline) -> str:
    """Of the longest wait that it shows."""
    waits = [each for each in timeline.intervals if each.activity in ("waiting", "reaching")]
    if not waits:
        return "No step waits: each one's rows are ready before it is due."
    wait = max(waits, key=lambda each: each.end_ms - each.start_ms)
    length = show_ms(wait.end_ms - wait.start_ms)
    if wait.activity == "reaching":
        return f"Step {wait.step:,} spends {length} reaching what L1 lacks, across the link."
    own = (i for i in timeline.intervals if (i.activity, i.step) == ("reads", wait.step))
    if not (reads := next(own, None)):
        return f"Step {wait.step:,} waits {length} for the IO of earlier steps."
    lead = wait.start_ms - reads.start_ms
    when = "only when the step is due"
    if abs(lead) > 1e-6:
        when = f"{show_ms(abs(lead))} {'before' if lead > 0 else 'after'} the step is due"
    ahead = (
        i for i in timeline.intervals if i is not reads and abs(i.end_ms - reads.start_ms) < 1e-6
    )
    behind = next((i.activity for i in ahead if i.activity in ("reads", "writes", "guesses")), None)
    when += f", behind earlier {behind}" if behind else ""
    takes = show_ms(reads.end_ms - reads.start_ms)
    return f"Step {wait.step:,} waits {length}. Its reads take {takes}, and start {when}."
