"""A recommendation's settings, as lines to paste."""

from collections import defaultdict
from collections.abc import Iterator
from textwrap import wrap

from sim.commands.tune.settings import Settings
from sim.commands.tune.torchrec_module import parameter_calls
from sim.config.stacks.stack import CacheSettings
from sim.report.rank_grid import spans
from sim.support.units import listing
from ssdcache.store.settings import StoreSettings


def settings_lines(settings: Settings, details: bool) -> Iterator[str]:
    """Only for software that can run the setup: without what it lacks, it would miss the target."""
    caches = settings.caches
    if len(caches) > 1 and caches[0].torchrec and not (details or settings.fbgemm_lacks):
        yield "# --export-torchrec FILE.py writes them as a module, and --details lists them."
        return
    if caches and settings.resident:
        yield f"# Keep these tables in HBM, out of the cache: {listing(settings.resident)}"
    if settings.library_lacks:
        yield f"# This library cannot do this today. It lacks {', '.join(settings.library_lacks)}."
    elif caches and caches[0].library:
        yield from _for_the_library(caches)
    if settings.fbgemm_lacks:
        yield f"# FBGEMM cannot do this today. It lacks {', '.join(settings.fbgemm_lacks)}."
    elif caches:
        yield from _for_fbgemm(settings.fbgemm_class, caches)
    if caches and not (settings.fbgemm_lacks and caches[0].torchrec):
        yield f"# {settings.note}"


def _for_the_library(caches: list[CacheSettings]) -> Iterator[str]:
    ranks = defaultdict(list)
    for cache in caches:
        library = cache.library or {}
        keywords = ("cache_rows", "l2_rows", "policy", "prefetch")
        own = ", ".join(f"{name}={library[name]!r}" for name in keywords)
        if library["read_threads"] != StoreSettings.read_threads:
            own += f", store=StoreSettings(read_threads={library['read_threads']})"
        ranks[own].append(cache.rank)
    for own, numbers in ranks.items():
        where = f", on rank {spans(numbers)}" if len(ranks) > 1 else ""
        yield f"# In EmbeddingCache or a PyTorch module{where}: {own}"


def _for_fbgemm(name_of_class: str, caches: list[CacheSettings]) -> Iterator[str]:
    """Caches with the same tables and settings, on several ranks, are shown once."""
    in_torchrec, ranks = caches[0].torchrec is not None, defaultdict(list)
    if in_torchrec:
        yield "# In TorchRec, among the ParameterConstraints of each table:"
    for cache in caches:
        given = parameter_calls(cache.torchrec or {})
        calls = [f"{name}({', '.join(arguments)})" for name, arguments in given.items()]
        arguments = ", ".join(f"{name}={value}" for name, value in cache.fbgemm.items())
        opening = "# or: " if in_torchrec else "# In FBGEMM: "
        calls += wrap(
            f"{name_of_class}(..., {arguments})",
            96,
            initial_indent=opening,
            subsequent_indent="#     ",
        )
        ranks[listing(cache.tables, 6), *calls].append(str(cache.rank))
    for (tables, *calls), on in ranks.items():
        if len(caches) > 1:
            yield f"# Rank {listing(on, 8)}: {tables}"
        yield from calls
    if sets := max((cache.torchrec or {}).get("cache_sets", 0) for cache in caches):
        yield f"EmbeddingBagCollectionSharder(fused_params={{'cache_sets': {sets}}})"
    if not in_torchrec and caches[0].fbgemm["l2_cache_size"]:
        yield "# FBGEMM takes its L2 in whole GiB, so l2_cache_size is rounded up."
