"""What of a job a replay runs: its recorded steps, and the caches of its busiest host."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from sim.config.cache import Cache
from sim.config.setup import Setup
from sim.counting.driver import Counts
from sim.layout.layout import Layout
from sim.layout.layouts import stack_of
from sim.layout.parts import TraceParts
from sim.options import Replay


def as_recorded(setup: Setup, layout: Layout, options: Replay) -> tuple[Setup, Layout]:
    """With the replay's own settings of the store. A longer job has only sized the caches."""

    def unforecast(cache: Cache) -> Cache:
        parts = tuple(part._replace(used=part.recorded) for part in cache.parts)
        return replace(cache, parts=parts, job_steps=None)

    storage = replace(
        setup.storage,
        write_buffer_bytes=options.write_buffer,
        read_threads=options.read_threads or setup.storage.queue_depth,
    )
    setup = replace(setup, storage=storage)
    if layout.forecasts:
        setup = replace(setup, workload=replace(setup.workload, job_steps=None))
        caches, resident = (tuple(map(unforecast, own)) for own in (layout.caches, layout.resident))
        layout = replace(layout, caches=caches, resident=resident)
    return setup, replace(layout, stack=stack_of(setup))


def busiest(layout: Layout, counts: Sequence[Counts], one_cache: bool) -> list[int]:
    """The numbers of the caches of the host, or of the one, that reads and writes the most rows."""
    hosts = [layout.hardware.host_of(cache.rank) for cache in layout.caches]
    groups = range(len(hosts)) if one_cache else hosts
    moved, scored = Counter[int](), layout.scored_from - layout.stack.scheme.warm_start
    looked_up = Counter[int]()
    for group, each in zip(groups, counts, strict=True):
        records = each.records[scored:]
        moved[group] += int(records["rows_read"].sum() + records["rows_written"].sum())
        looked_up[group] += int(each.records["unique_indices"].sum())
    most = max(moved, key=lambda group: (moved[group], looked_up[group]))
    return [number for number, group in enumerate(groups) if group == most]


def with_stores(
    parts: TraceParts, job: Layout, numbers: list[int], options: Replay
) -> tuple[Layout, Layout]:
    """The job, and those of its caches alone. A store has the trace's rows, and padding."""
    caches = list(job.caches)
    rows = {number: len(parts.of(caches[number].spans).keys) for number in numbers}
    size = sum(count * caches[number].row_bytes for number, count in rows.items())
    for number, count in rows.items():
        padded = count * (options.store_size or 0) // max(size, 1)
        caches[number] = replace(caches[number], replayed_rows=max(count, padded, 1))
    own, host_of = tuple(caches[number] for number in numbers), job.hardware.host_of
    resident = tuple(
        tables
        for tables in job.resident
        if host_of(tables.rank) == host_of(own[0].rank) and not options.busiest_cache
    )
    return replace(job, caches=tuple(caches)), replace(job, caches=own, resident=resident, units=[])
