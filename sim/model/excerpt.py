"""A few steps of a run as a timeline, around a stall that is typical of it."""

from collections.abc import Iterator

import numpy as np

from sim.layout.layout import Layout
from sim.model.job import JobRecords
from sim.model.ranking import KEEPS_UP
from sim.model.timing import Timer
from sim.results.ranking import Interval, Timeline
from sim.results.summary import Summary
from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array

_STEPS, _BEFORE_THE_STALL = 6, 3


def excerpt(layout: Layout, job: JobRecords, run: Summary, like: Timeline | None) -> Timeline:
    """It has the steps of `like`, unless the run is slow and those do not show why."""
    queue, starts, waits = Timer(layout, job).laid_out()
    index, step_ms = job.step_index, layout.stack.workload.step_time_ms
    offset, scored = index.first_step, index.position_of(job.scored_from)
    steps = range(like.steps.start - offset, like.steps.stop - offset) if like else range(0)
    if not like or (run.totals.offload_efficiency < KEEPS_UP and not waits[steps].any()):
        first = max(min(_typical(waits, scored) - _BEFORE_THE_STALL, len(waits) - _STEPS), scored)
        steps = range(first, min(first + _STEPS, len(waits)))

    def record(position: int) -> int:
        return position if index.order is None else int(index.order[position])

    worst = max(steps, key=waits.__getitem__)
    own = int(np.argmax(starts.prefetch[:, worst] + queue.until_ready[:, record(worst)]))
    begin, end = starts.end[steps[0] - 1] if steps[0] else 0.0, starts.end[steps[-1]]
    _, waits_at_ms = layout.stack.overlap(cautious=False)

    def computing() -> Iterator[Interval]:
        for step in steps:
            start, stop = starts.compute[step], starts.end[step]
            reached = stop - queue.in_compute[:, record(step)].max()
            paused = start + (step_ms if waits_at_ms is None else waits_at_ms)
            resumed = paused + reached - start - step_ms
            yield Interval("waiting", step, starts.end[step - 1] if step else 0.0, start)
            yield Interval("compute", step, start, paused)
            yield Interval("waiting", step + 1, paused, resumed)
            yield Interval("compute", step, resumed, reached)
            yield Interval("reaching", step, reached, stop)

    def overlapping(job_starts: Array) -> range:
        first, stop = np.searchsorted(job_starts, [begin, end])
        return range(max(min(first, steps[0]) - 1, 0), stop)

    def moving() -> Iterator[Interval]:
        for step in overlapping(starts.prefetch[own]):
            ready = starts.prefetch[own, step] + queue.until_ready[own, record(step)]
            free, guessing = ready + queue.after_ready[own, record(step)], 0.0
            if layout.stack.scheme.prefetch.kind.predicts and step >= scored:
                guessing = run.step_table.records["speculative_duration_ms"][step - scored]
            written = max(free - guessing, ready)
            yield Interval("reads", step, starts.prefetch[own, step], ready)
            yield Interval("writes", step, ready, written)
            yield Interval("guesses", step, written, free)
        for step in overlapping(starts.at_end[own]):
            start = starts.at_end[own, step]
            yield Interval("writes", step, start, start + queue.at_end[own, record(step)])

    intervals = [
        Interval(activity, int(step) + offset, float(start - begin), float(stop - begin))
        for activity, step, start, stop in [*computing(), *moving()]
        if stop - start > 1e-6
    ]
    ranks = layout.hardware.ranks
    whose = f"rank {own}" if own < ranks else f"the drives of host {own - ranks}"
    shown = range(steps.start + offset, steps.stop + offset)
    return Timeline(shown, float(end - begin), intervals, whose if ranks > 1 else "")


def _typical(waits: Array, scored: int) -> int:
    """The step by which half of the waiting is done, or else the middle one."""
    sums = np.cumsum(waits[scored:], out=scratch_zeros(len(waits) - scored, float))
    return scored + int(np.searchsorted(sums, sums[-1] / 2) if sums[-1] else len(sums) // 2)
