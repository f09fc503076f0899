"""The caches that a stack makes of a job's tables, and how a rank's L1 and L2 are divided."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from sim.config.cache import WAYS, Cache, Part
from sim.config.setup import Setup
from sim.config.stacks.stack import Stack
from sim.config.tiers import Tier
from sim.layout.checks import MAX_CACHE_ROWS
from sim.layout.parts import TraceParts
from sim.layout.sharding import TableShard
from sim.layout.sharing import L1Shares, in_proportion
from sim.support.units import Size
from ssdcache.errors import InputError


class Arrangement:
    """Caches without their sizes. It serves all setups with the same tables in the same caches."""

    def __init__(
        self,
        parts: TraceParts,
        stack: Stack,
        shards: Sequence[TableShard],
        setup: Setup,
        scored_from: int,
    ) -> None:
        tiers, ranks = setup.tiers, setup.hardware.ranks
        group = partial(_cache, parts, stack, tiers)
        cached: defaultdict[tuple[int, Hashable], list[TableShard]] = defaultdict(list)
        resident: defaultdict[int, list[TableShard]] = defaultdict(list)
        for shard in shards:
            if tiers[shard.span.table].cached:
                cached[shard.rank, stack.cache_key(shard.shape)].append(shard)
            else:
                resident[shard.rank].append(shard)
        held = [*cached.values(), *resident.values()]
        parts.expect([tuple(shard.span for shard in own) for own in held], stack.workload.job_steps)
        self.resident = tuple(group(rank, own, own) for rank, own in sorted(resident.items()))
        keyed: list[tuple[Hashable, Cache]]
        if stack.cache_key(shards[0].shape) is None:
            everywhere = [shard for own in cached.values() for shard in own]
            keyed = [
                (None, group(rank, cached[rank, None], everywhere))
                for rank in range(ranks if everywhere else 0)
            ]
        else:
            by_rank = sorted(cached.items(), key=lambda item: item[0][0])
            keyed = [(key, group(rank, own, own)) for (rank, key), own in by_rank]
        self._caches = [cache for _, cache in keyed]
        # A table's settings hold wherever it lies, so only whole tables can be sized rank by rank.
        by_rank_alone = setup.sharding == "table"
        pools: defaultdict[int, defaultdict[Hashable, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for number, (key, cache) in enumerate(keyed):
            pools[cache.rank if by_rank_alone else 0][key].append(number)
        self._pools = [list(units.values()) for units in pools.values()]
        self.units = [unit for pool in self._pools for unit in pool]
        self._shares = [
            L1Shares(
                [self._unit(unit) for unit in pool],
                partial(parts.rows_in_flight, depth=stack.scheme.depth),
                partial(parts.curve, scored_from=scored_from),
                partial(useful_rows, stack) if setup.fitted else stack.most_rows,
            )
            for pool in self._pools
        ]

    def sized(self, stack: Stack, setup: Setup) -> tuple[Cache, ...]:
        caches, capacity = list(self._caches), stack.scheme.spec.capacity
        for flag, given in (("--cache-sizes", setup.cache_sizes), ("--l2-sizes", setup.l2_sizes)):
            if given and len(given) != len(self.units):
                raise InputError(
                    f"{flag} needs a size for each cache that {stack.name} makes of these tables: "
                    f"{len(self.units):,}, not {len(given):,}"
                )
        l1_sizes, l2_sizes = iter(setup.cache_sizes), iter(setup.l2_sizes)
        for pool, shares in zip(self._pools, self._shares, strict=True):
            units = [self._unit(unit) for unit in pool]
            l1 = setup.l1_by_rank[units[0][0].rank] if setup.l1_by_rank else setup.l1
            if setup.cache_sizes:
                rows = [stack.rows_built(next(l1_sizes).rows(u[0].row_bytes, 0), u) for u in units]
            elif l1.unit == "factor":
                rows = [
                    [capacity(stack.rows_at(l1.amount, cache, caches)) for cache in unit]
                    for unit in units
                ]
            else:
                rows = list(map(stack.rows_built, shares.rows(l1), units))
            l2 = _l2(stack, setup.l2, units)
            if setup.l2_sizes:
                l2 = [_l2(stack, next(l2_sizes), [unit])[0] for unit in units]
            elif setup.fitted:
                l2 = list(map(min, l2, (_useful_l2(stack, unit) for unit in units)))
            for numbers, sizes, behind in zip(pool, rows, l2, strict=True):
                for number, size in zip(numbers, sizes, strict=True):
                    caches[number] = replace(
                        caches[number], cache_rows=size, l2_rows=behind[0], l2_bytes=behind[1]
                    )
        return tuple(caches)

    def _unit(self, numbers: list[int]) -> list[Cache]:
        return [self._caches[number] for number in numbers]


def useful_rows(stack: Stack, cache: Cache) -> int:
    """The most for an L1. Rows fall unevenly on sets, so holding them all takes room to spare."""
    rows = min(2 * cache.used_rows + WAYS, MAX_CACHE_ROWS)
    return min(rows, cache.height if cache.heights_declared else rows, stack.most_rows(cache))


def _useful_l2(stack: Stack, unit: Sequence[Cache]) -> tuple[int, int]:
    """Rows and bytes for all that the job uses. In whole GiB, a smaller table has none."""
    rows, width = min(max(cache.used_rows for cache in unit), MAX_CACHE_ROWS), unit[0].row_bytes
    size = rows * (stack.l2_row_bytes(width) or 0)
    if granule := stack.l2_granule_bytes:
        most = min(max(cache.rows for cache in unit), MAX_CACHE_ROWS) * width
        size = granule * min(-(-size // granule), most // granule)
        return stack.l2_rows(size, width), size
    return rows, size


def _cache(
    parts: TraceParts,
    stack: Stack,
    tiers: Sequence[Tier],
    rank: int,
    own: Sequence[TableShard],
    widest_of: Sequence[TableShard],
) -> Cache:
    spans, job_steps = tuple(shard.span for shard in own), stack.workload.job_steps
    trace = parts.of(spans, job_steps)
    used = parts.used_rows(spans, job_steps)
    shape = max({shard.shape for shard in widest_of}, key=lambda s: (stack.row_bytes(s), s))

    def part(shard: TableShard) -> Part:
        table = trace.tables[shard.span.table]
        return Part(
            name=table.name,
            span=shard.span,
            shape=shard.shape,
            tier=tiers[shard.span.table],
            trained=stack.workload.trains(table.name),
            row_bytes=stack.row_bytes(shard.shape),
            height_declared=table.height_declared,
            recorded=table.distinct_rows,
            used=used[shard.span.table],
        )

    return Cache(
        rank=rank,
        parts=tuple(map(part, own)),
        job_steps=job_steps,
        heights_declared=trace.declared_rows is not None,
        shape=shape,
        row_bytes=stack.row_bytes(shape),
    )


def _l2(stack: Stack, size: Size, units: Sequence[Sequence[Cache]]) -> list[tuple[int, int]]:
    """Rows and bytes for each unit, in proportion to the rows that the job uses of it."""
    widths = [unit[0].row_bytes for unit in units]
    items = [stack.l2_row_bytes(width) or 0 for width in widths]
    if not all(items):
        return [(0, 0)] * len(units)
    distinct = [max(cache.used_rows for cache in unit) for unit in units]
    if size.unit == "rows":
        rows = in_proportion(int(size.amount), distinct)
        return [(count, count * item) for count, item in zip(rows, items, strict=True)]
    granule = stack.l2_granule_bytes if _is_whole(size, stack.l2_granule_bytes) else 1
    weights = [count * item for count, item in zip(distinct, items, strict=True)]
    shares = [granule * count for count in in_proportion(int(size.amount) // granule, weights)]
    rows = [stack.l2_rows(share, width) for share, width in zip(shares, widths, strict=True)]
    return [
        (n, max(share * (granule > 1), n * item))
        for n, share, item in zip(rows, shares, items, strict=True)
    ]


def _is_whole(size: Size, granule: int) -> bool:
    return granule > 0 and size.amount % granule == 0
