"""Writes a setup as a Python module for TorchRec. Users' names reach it only through `repr`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sim.commands.tune.settings import Settings
from sim.commands.tune.torchrec_runtime import CODE, IMPORTS
from sim.config.cache import Part
from sim.config.stacks.stack import Stack
from sim.layout.layout import Layout
from sim.results.summary import Figures
from ssdcache.errors import InputError
from ssdcache.rows.optimizers import OPTIMIZERS

_SHARDING_TYPES = {"table": "table_wise", "row": "row_wise", "column": "column_wise"}
# Where TorchRec takes each setting. The rest are the sharder's `fused_params`.
_CLASSES = {
    "CacheParams": ("load_factor", "algorithm", "prefetch_pipeline"),
    "KeyValueParams": ("max_l1_cache_size", "l2_cache_size", "ssd_rocksdb_shards"),
}
_HEAD = '''"""Embedding caches for TorchRec, as `ssdcache tune` sized them for {ranks}.

    plan = sharding_plan(model)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)

{pipeline}
"""
'''
_PIPELINED = "Train under PrefetchTrainPipelineSparseDist, or no prefetch overlaps compute."
_UNPIPELINED = (
    "Train under TrainPipelineSparseDist, or in a plain loop. These caches lock no rows, so a\n"
    "pipeline that prefetches into them can give wrong results."
)
_STORAGE = """
# Set this to one folder on the SSDs. Stripe a host's drives under it, or write "@local_rank" in it
# for each rank's number on its host. The stores start empty, and grow with use.
STORAGE_DIRECTORY = None
"""
_LOGGING = """
# Set this to a number of steps, such as 100, to log FBGEMM's statistics for `ssdcache diagnose`.
LOG_STATS_EVERY = None
"""


def check_exportable(stack: type[Stack]) -> None:
    if stack.kernel is None:
        raise InputError(
            f"TorchRec does not build the caches of --stack {stack.name}; to export settings, tune "
            "with --stack torchrec-ssd or torchrec-uvm"
        )


def torchrec_module(layout: Layout, config: Figures, settings: Settings) -> str:
    check_exportable(type(layout.stack))
    if settings.fbgemm_lacks:
        raise InputError(f"TorchRec cannot build this: it lacks {', '.join(settings.fbgemm_lacks)}")
    body = "".join(_body(layout, config, settings))
    types = [name for name in ("CacheAlgorithm", *_CLASSES) if name in body]
    ranks = (
        "one rank" if config.ranks == 1 else f"{config.ranks} ranks, {config.ranks_per_host} a host"
    )
    pipeline = _PIPELINED if layout.stack.scheme.depth else _UNPIPELINED
    head = _HEAD.format(ranks=ranks, pipeline=pipeline)
    return f"{head}\n{IMPORTS.format(types=', '.join([*types, 'ShardingPlan']))}{body}{CODE}"


def parameter_calls(torchrec: Mapping[str, Any]) -> dict[str, list[str]]:
    """The arguments of each of TorchRec's classes that one cache needs."""
    calls = {
        name: [f"{key}={torchrec[key]}" for key in keys if key in torchrec]
        for name, keys in _CLASSES.items()
    }
    if "max_l1_cache_size" in torchrec:  # SSD tables ignore a load factor
        calls["CacheParams"] = [f"prefetch_pipeline={torchrec['prefetch_pipeline']}"]
    return {name: arguments for name, arguments in calls.items() if arguments}


def _body(layout: Layout, config: Figures, settings: Settings) -> Iterator[str]:
    stack, tables = layout.stack, _tables(layout, config.sharding)
    too_short = _too_short(layout)
    of_table = {
        name: cache.torchrec or {}
        for cache in settings.caches
        for name in cache.tables
        if name not in too_short
    }
    optimizer = f"EmbOptimType.{OPTIMIZERS[config.optimizer].fbgemm_name}"
    if stack.has_drive:
        yield _STORAGE
    yield _LOGGING
    if stack.workload.optimizer_assumed:
        yield "\n# Add your optimizer and its settings, unless apply_optimizer_in_backward does."
        yield "\nfused_params = {\n"
    else:
        yield "\n# Add your learning rate and the optimizer's other settings.\nfused_params = {\n"
        yield f"    'optimizer': {optimizer},\n"
    if sets := [own["cache_sets"] for own in of_table.values() if "cache_sets" in own]:
        yield "    # The largest cache's. max_l1_cache_size, in MiB, cuts the others to size.\n"
        yield f"    'cache_sets': {max(sets)},\n"
    yield f"}}\n\n# The job that was sized.\nSIZED_FOR = {optimizer}\n"
    yield f"WORLD_SIZE = {config.ranks}\nRANKS_PER_HOST = {config.ranks_per_host}\nTABLES = {{\n"
    yield from (f"    {name!r}: {tables[name]!r},\n" for name in config.placement)
    yield "}\n# The tables that share a cache, on each rank that has them.\nCACHES = [\n"
    for unit in layout.units:
        names = dict.fromkeys(name for at in unit for name in layout.caches[at].table_names())
        if too_short.isdisjoint(names):
            yield f"    {list(names)!r},\n"
    yield "]\n\nconstraints = {\n"
    for name in config.placement:
        if name in too_short:
            yield "    # In HBM: a rank would have no row of it, and an SSD cache needs one.\n"
        yield f"    {name!r}: ParameterConstraints(\n"
        lines = _constraint(stack, config.sharding, tables[name], of_table.get(name))
        yield from (f"        {line}\n" for line in lines)
        yield "    ),\n"
    yield "}\n"


def _tables(layout: Layout, sharding: str) -> dict[str, dict[str, Any]]:
    """Each table, put together from its shards. A height that was not declared is left out."""
    shards: defaultdict[str, list[tuple[int, Part]]] = defaultdict(list)
    for cache in sorted(layout.holders, key=lambda cache: cache.rank):
        for part in cache.parts:
            shards[part.name].append((cache.rank, part))
    tables = {}
    for name, own in shards.items():
        ranks, parts = zip(*own, strict=True)
        shape = parts[0].shape
        height = sum(part.span.height for part in (parts if sharding == "row" else parts[:1]))
        tables[name] = ({"height": int(height)} if parts[0].height_declared else {}) | {
            "dim": shape.dim * (len(parts) if sharding == "column" else 1),
            "dtype": shape.dtype,
            "pooling": shape.pooling,
            "ranks": list(ranks),
        }
    return tables


def _too_short(layout: Layout) -> set[str]:
    """The tables of an SSD cache that has no row on some rank, which FBGEMM cannot build.

    Only a split by row leaves such a cache, and no rank then has more rows of one of its tables
    than the job has ranks.
    """
    empty = [cache for cache in layout.caches if layout.stack.has_drive and not cache.height]
    return {name for cache in empty for name in cache.table_names()}


def _constraint(
    stack: Stack, sharding: str, table: Mapping[str, Any], torchrec: Mapping[str, Any] | None
) -> Iterator[str]:
    yield f"sharding_types=[{_SHARDING_TYPES[sharding]!r}],"
    if sharding == "column":
        yield f"min_partition={table['dim'] // len(table['ranks'])},"
    yield f"compute_kernels=[{stack.kernel if torchrec else 'fused'!r}],"
    if not torchrec and table["pooling"] == "none" and stack.scheme.depth:
        # An EmbeddingCollection prefetches for all its tables or none, and each must expect it.
        torchrec = {"prefetch_pipeline": True}
    for name, arguments in parameter_calls(torchrec or {}).items():
        yield f"{'cache_params' if name == 'CacheParams' else 'key_value_params'}={name}("
        yield from (f"    {argument}," for argument in arguments)
        yield "),"
