"""What a log says of its job, as options for a simulation."""

from collections.abc import Iterator, Sequence

from sim.commands.diagnose.means import by_rank, combined
from sim.options import Diagnose
from sim.results.diagnosis import SSD, LoggedCache
from sim.traces.trace import Trace


def logged_options(
    trace: Trace | None, caches: Sequence[LoggedCache], options: Diagnose
) -> Iterator[tuple[str, object]]:
    """Only those that no flag gives. The caches are of one stack."""
    given, figures = options.given(), combined(caches)
    sizes = {cache.cache_rows for cache in caches}
    sized = given.keys() & {"cache", "load_factor", "cache_sizes"}
    if "stack" not in given:
        yield "stack", caches[0].stack
    if len(by_rank(caches)[0]) == len(sizes) == 1 and not sized:
        yield from (("cache", rows) for rows in sizes if rows)
    if "shards" not in given and caches[0].shards:
        yield "shards", caches[0].shards
    if "prefetch" not in given and caches[0].stack == SSD and figures.stall_ms is not None:
        yield "prefetch", "none"
    if "step_time" not in given and not (trace and trace.step_time_ms) and figures.period_ms:
        yield "step_time", f"{max(figures.period_ms - (figures.stall_ms or 0), 0):.3f}ms"
