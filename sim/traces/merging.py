"""A larger batch, for a trace that has its own steps: several of them become one."""

from dataclasses import replace

import numpy as np

from sim.options import RANKS_PER_HOST
from sim.support.scratch import Spool, scratch_zeros
from sim.support.units import counted
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel

_ROWS_PER_CALL = 2**20


def steps_in_batch(trace: Trace, batch_size: int | None) -> int:
    """How many of its steps make one of that size; 1 if they cannot."""
    own = trace.batch_size
    return batch_size // own if batch_size and own and batch_size % own == 0 else 1


def with_batch_size(trace: Trace, batch_size: int | None) -> Trace:
    """Merged if that is a multiple of its own size, and with a warning in either case."""
    own, together = trace.batch_size, steps_in_batch(trace, batch_size)
    if batch_size in (None, own):
        return trace
    reading = trace.reading
    if together == 1:
        why = "with no common count of samples"
        if own:
            why = f"of {counted(own, 'sample')}, and only a multiple of that can merge them"
        warning = f"--batch-size is not used: the trace has its own steps, {why}."
        return replace(trace, reading=replace(reading, warnings=[*reading.warnings, warning]))
    warning = (
        f"Every {together:,} recorded steps are merged into one of {batch_size:,} samples. The "
        "step time did not change with the batch size, so give --step-time for the larger batch."
    )
    reading = replace(
        reading,
        options=reading.options | {"batch_size": batch_size},
        notes=[*reading.notes, f"merged by {together:,}, to {batch_size:,} samples a step"],
        warnings=[*reading.warnings, warning],
    )
    return replace(_merged(trace, together), reading=reading, batch_size=batch_size, rebatched=True)


def for_ranks(trace: Trace, ranks: int | None) -> Trace:
    """A prepared recording, for a job in which each of that many ranks has its recorded batch."""
    recorded, own = trace.world_size, trace.batch_size
    if not (ranks and recorded) or ranks == recorded or trace.rebatched:
        return trace
    together, left_over = divmod(ranks, recorded)
    if left_over or trace.sample:
        same = f"--batch-size {own}" if own else "--batch-size"
        raise InputError(
            f"the trace was recorded on {counted(recorded, 'rank')}, and as it is prepared its "
            f"steps cannot be regrouped for {ranks:,}. Give the recording itself or, if the global "
            f"batch stays the same, {same}"
        )
    size = f", to {own * together:,} samples a step" if own else ""
    note = f"regrouped for {ranks:,} ranks, each with its recorded batch{size}"
    return replace(
        _merged(trace, together),
        reading=replace(trace.reading, notes=[*trace.reading.notes, note]),
        batch_size=own and own * together,
        world_size=ranks,
        ranks_per_host=ranks_on_a_host(recorded, trace.ranks_per_host),
    )


def ranks_on_a_host(world_size: int, recorded: int | None) -> int | None:
    """In a job of another size. One that fitted on a host does not show how many a host takes."""
    return recorded if recorded and (recorded < world_size or recorded > RANKS_PER_HOST) else None


def _merged(trace: Trace, together: int) -> Trace:
    together = min(together, trace.steps)
    steps = -(-trace.steps // together)
    rows, counts = Spool(np.uint32), Spool(np.uint32)
    starts, lookups = scratch_zeros(steps + 1, np.int64), np.zeros(len(trace.keys), np.uint32)
    stride = max(_ROWS_PER_CALL // (together * trace.most_pinned(0)), 1)
    for first in range(0, steps, stride):
        numbers = np.arange(first, min(first + stride, steps) + 1)
        bounds = trace.starts[np.minimum(numbers * together, trace.steps)]
        out = np.empty((2, bounds[-1] - bounds[0]), np.uint32)
        sizes = np.empty(len(bounds) - 1, np.int64)
        _merge(trace.rows, trace.counts, bounds, lookups, out[0], out[1], sizes)
        owners = np.repeat(np.arange(len(sizes)), sizes)
        by_table = np.lexsort((trace.row_tables[out[0, : len(owners)]], owners))
        starts[numbers[1:]] = rows.length + np.cumsum(sizes)
        rows.append(out[0, by_table])
        counts.append(out[1, by_table])
    return replace(trace, rows=rows.finish(), counts=counts.finish(), starts=starts)


@kernel
def _merge(
    rows: Array,
    counts: Array,
    bounds: Array,
    lookups: Array,
    merged_rows: Array,
    merged_counts: Array,
    sizes: Array,
) -> None:
    """`lookups` is by row, and all zeros between steps."""
    written = 0
    for step in range(len(sizes)):
        first = written
        for at in range(bounds[step], bounds[step + 1]):
            merged_rows[written] = rows[at]
            written += lookups[rows[at]] == 0
            lookups[rows[at]] += counts[at]
        for at in range(first, written):
            merged_counts[at], lookups[merged_rows[at]] = lookups[merged_rows[at]], 0
        sizes[step] = written - first
