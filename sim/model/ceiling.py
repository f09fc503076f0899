"""The speed that no scheme can exceed with a run's memory. docs/schemes.md has the proof."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.model.drive import DriveModel, RowCosts, grouped
from sim.model.least_work import ALL_ROWS, LeastWork, Needs, Work
from sim.model.timeline import wait_until
from sim.results.ranking import Ceiling
from sim.results.summary import Summary
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel

# A run that meets the bound exactly must not exceed it by rounding.
_ROUNDING = 1 - 1e-10
_TIMES_AT_ONCE = 2**20


class _Load(NamedTuple):
    """What one resource must do."""

    works: Sequence[Work]  # by cache
    ms: Array  # for a unit of each
    owners: Array  # each one's rank or, for what they share, its host
    relief: float = 0  # the ms of it that a step spares by one ms of reaching rows on the host

    def times(self, part: slice, ranks: int) -> Array:
        """`due` and `possible`, by owner and step."""
        due = np.array([work.due[part] for work in self.works])
        possible = np.array([np.minimum(work.possible[part], work.due[-1]) for work in self.works])
        return np.array([grouped(each * self.ms, self.owners, ranks) for each in (due, possible)])

    def warming(self, ranks: int) -> Array:
        rows = np.array([[work.warming] for work in self.works])
        return grouped(rows * self.ms, self.owners, ranks)


def find_ceiling(parts: TraceParts, runs: Sequence[tuple[Layout, Summary]]) -> Ceiling:
    """Of runs that differ only in their schemes and L1. Each cache gets the most that any has."""
    alike: defaultdict[Hashable, list[tuple[Layout, Summary]]] = defaultdict(list)
    for layout, summary in runs:
        caches = tuple((own.rank, own.spans) for own in layout.caches)
        alike[caches, _preloads(layout)].append((layout, summary))
    found = [_ceiling(parts, own) for own in alike.values()]
    return Ceiling(max(each.efficiency for each in found), min(each.rows_read for each in found))


def _ceiling(parts: TraceParts, runs: Sequence[tuple[Layout, Summary]]) -> Ceiling:
    layout = runs[0][0]
    if not layout.caches:
        return Ceiling(1.0, 0)
    least, scored = LeastWork(parts, layout), layout.scored_from
    rooms = np.max([list(_rooms(parts, *run)) for run in runs], axis=0).tolist()
    needs = [
        least.of(own, io.memtable_rows, *room)
        for own, io, room in zip(layout.caches, layout.ios, rooms, strict=True)
    ]
    # Writes slow the reads, but only where no scheme can avoid them.
    writes = any(each.written.due[-1] for each in needs)
    costs = DriveModel(layout, writes or layout.hardware.device.busy_read_factor < 1).least_costs()
    stall_ms = _least_stall(parts, layout, needs, costs) * _ROUNDING / (layout.steps - scored)
    early = scored > 0 or _preloads(layout)
    reads = sum(max(n.asked.due[-1] - (n.asked.possible[0] if early else 0), 0) for n in needs)
    step_ms = layout.stack.workload.step_time_ms
    return Ceiling(step_ms / (step_ms + stall_ms), round(reads))


def _preloads(layout: Layout) -> bool:
    """Its caches are filled before the first step, which takes no time."""
    scheme = layout.stack.scheme
    return bool(scheme.warm_start or scheme.spec.profile())


def _rooms(parts: TraceParts, layout: Layout, summary: Summary) -> Iterator[tuple[int, int]]:
    """For each cache, the rows that its L1 can hold, and those with its pad."""
    for own, totals in zip(layout.caches, summary.caches, strict=True):
        pad = ALL_ROWS  # without one, the rows that L1 lacks stay in their tables
        if (size := totals.memory["hbm"].get("pad_bytes")) is not None:
            pad = size // own.row_bytes
        elif "pad_bytes" in totals.memory["dram"]:  # it is reserved for the steps in flight
            pad = parts.rows_in_flight(own, layout.stack.scheme.depth)
        yield own.cache_rows, own.cache_rows + pad


def _queues(
    layout: Layout, needs: Sequence[Needs], costs: RowCosts, ranks: Array
) -> tuple[list[_Load], Array]:
    """The loads, and a line for each choice of them that must take turns.

    A job is as long as its slowest resource, so only one may count for reads, and one for writes.
    """
    loads: list[_Load] = []

    def one_of(owners: Array, relief: float = 0, **options: Array) -> list[int]:
        first = len(loads)
        for name, ms in options.items():
            works = [getattr(each, name) for each in needs]
            if any(work.due[-1] and cost for work, cost in zip(works, ms.flat, strict=True)):
                loads.append(_Load(works, ms, owners, relief))
        return list(range(first, len(loads)))

    relief = float(costs.link[0, 0] / costs.within[0, 0]) if costs.within.any() else 0
    hosts = ranks // layout.hardware.ranks_per_host
    of_a_rank = [
        one_of(ranks, relief, entering=costs.link)
        + one_of(ranks, asked=costs.asked, read=costs.read, first_read=costs.read),
        one_of(ranks, relief, leaving=costs.link) + one_of(ranks, written=costs.write),
        one_of(ranks, planning_ms=np.ones_like(costs.read)),
    ]
    of_a_host = [
        one_of(hosts, read=costs.shared_read, first_read=costs.shared_read),
        one_of(hosts, written=costs.shared_write),
    ]
    queues = [
        [number in chosen for number in range(len(loads))]
        for stages in (of_a_rank, of_a_host)
        for chosen in product(*([None, *stage] for stage in stages))
    ]
    return loads, np.array(queues, float)


def _least_stall(
    parts: TraceParts, layout: Layout, needs: Sequence[Needs], costs: RowCosts
) -> float:
    count, scored = layout.hardware.ranks, layout.scored_from
    step_ms = layout.stack.workload.step_time_ms
    ranks = np.array([own.rank for own in layout.caches])
    traces = [parts.of(own.spans, layout.steps) for own in layout.caches]
    loads, queues = _queues(layout, needs, costs, ranks)
    speeds = np.repeat(1 + queues @ [load.relief for load in loads], count)

    def slowest(ms: Array) -> Array:
        return np.asarray(grouped(ms, ranks, count).max(axis=0))

    def state_ms(part: slice) -> Array:
        return slowest(np.array([trace.step_rows(part) for trace in traces]) * costs.state)

    done = np.zeros(len(speeds))
    if scored > 1 or _preloads(layout):  # a scheme has had the time to fill its cache as it likes
        done[:] = np.inf
    elif scored:  # the warm-up waits only for its own rows
        lookups = np.array([trace.first_steps(1).step_lookups() for trace in traces])
        done[:] = step_ms + state_ms(slice(0, 1))[0] + slowest(lookups * costs.within)[0]
        if count > 1:  # but those of the slowest rank, while the others go on
            own_ms = queues @ np.reshape([load.warming(count) for load in loads], (-1, count))
            rows = np.array([trace.step_rows(slice(0, 1)) for trace in traces])
            done += _longest_fetch(layout, rows) - own_ms.ravel()
    stall_ms, steps, size = 0.0, layout.steps - scored, max(_TIMES_AT_ONCE // len(done), 1)
    for start in range(0, steps, size):
        part = slice(start, min(start + size, steps))
        times = np.zeros((2, len(queues), count, part.stop - part.start))
        for load, taking_part in zip(loads, queues.T > 0, strict=True):
            times[:, taking_part] += load.times(part, count)[:, None]
        due, possible = times.reshape(2, len(done), -1)
        fixed_ms = state_ms(slice(scored + part.start, scored + part.stop))
        stall_ms += _follow_queues(due, possible, fixed_ms, step_ms, speeds, done)
    return stall_ms


def _longest_fetch(layout: Layout, rows: Array) -> float:
    """Of a step whose rows, by cache, are all new."""
    new = ("unique_indices", "unique_misses", "insertions", "rows_read", "unwritten_reads")
    counters = defaultdict(lambda: np.zeros_like(rows), dict.fromkeys(new, rows))
    models = (DriveModel(layout, writes) for writes in (False, True))
    return float(max(model.predict(counters).queue.until_ready.max() for model in models))


@kernel
def _follow_queues(
    due: Array, possible: Array, fixed_ms: Array, step_ms: float, speeds: Array, done: Array
) -> float:
    """Each queue works without pause, as far ahead as is possible. All gain by a wait for one."""
    total = 0.0
    for step in range(len(fixed_ms)):
        stall, fixed = 0.0, fixed_ms[step]
        for queue in range(len(done)):
            # One rank may reach its rows on the host while another reaches its optimizer's state.
            done[queue] = min(done[queue], possible[queue, step]) + (speeds[queue] - 1) * fixed
            stall = max(stall, wait_until(due[queue, step], done[queue]) / speeds[queue])
        for queue in range(len(done)):
            done[queue] += stall * speeds[queue] + fixed + step_ms
        total += stall + fixed
    return total
