"""A job's speed and hit rate as it goes on. A mean over a day hides a slow first hour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sim.layout.layout import Layout
from sim.model.job import JobRecords
from sim.model.timing import Timer
from sim.support.ratios import complement, ratio
from sim.support.scratch import pieces

_STRETCHES = 24
_FEWEST_STEPS = 10  # in a stretch, since a single step may miss any target


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Of some consecutive steps."""

    from_step: int
    to_step: int
    duration_ms: float
    stall_ms: float
    unique_indices: float
    unique_misses: float

    @property
    def offload_efficiency(self) -> float | None:
        return ratio(self.duration_ms - self.stall_ms, self.duration_ms)

    @property
    def hit_rate(self) -> float | None:
        return complement(self.unique_misses, self.unique_indices)

    def below(self, least: Mapping[str, float]) -> list[str]:
        """The names of those targets that it misses."""
        figures = {"offload_efficiency": self.offload_efficiency, "hit_rate": self.hit_rate}
        return [n for n, value in figures.items() if value is not None and value < least.get(n, 0)]


@dataclass(frozen=True, kw_only=True)
class SlowStart:
    """The first steps of a job, until its caches are warm enough for the targets."""

    steps: int
    duration_ms: float
    figures: dict[str, float]  # their means over those steps, of the targets that they miss
    restart_cost_ms: float  # how much longer they take than as many steps after them


def course_of(layout: Layout, job: JobRecords, cautious: bool) -> list[Pace]:
    """In stretches that grow with the job, from its very first step."""
    index, stall_ms = job.step_index, Timer(layout, job).stall_ms(cautious)
    first, steps = index.first_step, index.step_at(index.length) - index.first_step
    ends = np.geomspace(min(_FEWEST_STEPS, steps), steps, _STRETCHES).round().astype(np.int64)
    edges = [0]
    for end in ends[:-1].tolist():
        edge = index.position_of(first + end)
        if index.step_at(edge) - index.step_at(edges[-1]) >= _FEWEST_STEPS <= steps - end:
            edges.append(edge)
    records = [*(counts.records for counts in job.counts), *job.resident]
    course = []
    for start, stop in zip(edges, [*edges[1:], index.length], strict=True):
        parts = list(pieces(start, stop))
        in_time, since, until = index.positions_from(0), index.step_at(start), index.step_at(stop)
        waited = sum(float(in_time.sum(stall_ms[part], part)) for part in parts)
        sums = {
            name: sum(float(index.amounts(r[name], part).sum()) for r in records for part in parts)
            for name in ("unique_indices", "unique_misses")
        }
        duration = (until - since) * layout.stack.workload.step_time_ms + waited
        course.append(
            Pace(from_step=since, to_step=until, duration_ms=duration, stall_ms=waited, **sums)
        )
    return course


def joined(paces: Sequence[Pace]) -> Pace:
    names = "duration_ms", "stall_ms", "unique_indices", "unique_misses"
    sums = {name: sum(getattr(pace, name) for pace in paces) for name in names}
    return Pace(from_step=paces[0].from_step, to_step=paces[-1].to_step, **sums)


def slow_start(course: Sequence[Pace], least: Mapping[str, float]) -> SlowStart | None:
    """None if the targets hold from the first stretch, or in none."""
    warm = next((at for at, pace in enumerate(course) if not pace.below(least)), 0)
    if not warm:
        return None
    start, rest = joined(course[:warm]), joined(course[warm:])
    steps = start.to_step - start.from_step
    later_ms = steps * rest.stall_ms / (rest.to_step - rest.from_step)
    return SlowStart(
        steps=steps,
        duration_ms=start.duration_ms,
        figures={name: getattr(start, name) for name in start.below(least)},
        restart_cost_ms=max(start.stall_ms - later_ms, 0),
    )
