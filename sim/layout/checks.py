"""What is wrong with one setup alone, and so fails only its own run."""

from sim.config.estimable import beyond_forecasts, too_small_to_sample
from sim.layout.layout import Layout
from sim.traces.trace import Trace
from ssdcache.errors import InputError

MAX_CACHE_ROWS = 2**34


def check(trace: Trace, layout: Layout) -> None:
    for cache in layout.caches:
        rows = cache.cache_rows and max(cache.cache_rows, cache.l2_rows)
        if not 1 <= rows <= MAX_CACHE_ROWS:
            raise InputError(f"a cache must have from 1 to {MAX_CACHE_ROWS:,} rows, not {rows:,}")
    check_all_but_sizes(trace, layout)
    rows = sum(cache.cache_rows for cache in layout.caches)
    if rows and (problem := too_small_to_sample(rows, trace.rate)):
        raise InputError(problem)


def beyond_replays(layout: Layout) -> str | None:
    stack, parts = layout.stack, [part for cache in layout.caches for part in cache.parts]
    if stack.store_settings(0) is None:
        return f"{stack.name} has no store to replay; use simulate"
    if not parts:
        return "every table lies in HBM, so there is no store to replay; use simulate"
    for part in parts:
        if not part.tier.on_drive or part.trained != (stack.workload.mode == "train"):
            why = "is frozen" if part.tier.on_drive else f"lies in {part.tier.name}"
            return (
                "a replay keeps all of a cache's tables on the drive, and trains them alike, but "
                f"{part.name!r} {why}; use simulate"
            )
    return None


def check_all_but_sizes(trace: Trace, layout: Layout) -> None:
    stack, scheme = layout.stack, layout.stack.scheme
    if scheme.prefetch.custom:
        trace.require_whole(f"{scheme.prefetch.name}, which predicts rows,")
    if problem := scheme.prefetch.refusal(scheme.spec):
        raise InputError(problem)
    if problem := next(stack.refusals([p for cache in layout.holders for p in cache.parts]), ""):
        raise InputError(f"{stack.name} {problem}")
    for part in (part for cache in layout.caches for part in cache.parts):
        if part.trained and "train" not in part.tier.operations:
            raise InputError(f"table {part.name!r} is trained, so it cannot be {part.tier.name}")
    if layout.forecasts and (problem := beyond_forecasts(scheme)):
        raise InputError(problem)
