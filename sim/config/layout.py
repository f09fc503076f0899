"""The caches that a stack makes of a job's tables, and their sizes."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from sim.config.cache import Cache, Part
from sim.config.curves import Curves
from sim.config.setup import Setup
from sim.config.sharding import SubTraces, TableShard
from sim.config.sharing import L1Shares, in_proportion
from sim.config.sizes import stored_rows, used_rows
from sim.support.units import Size


class Layout:
    """It serves all setups with the same stack, placement, lookahead and length."""

    def __init__(
        self,
        setup: Setup,
        shards: Sequence[TableShard],
        trained: Sequence[bool],
        traces: SubTraces,
        curves: Curves,
    ) -> None:
        stack = setup.stack

        def group(rank: int, own: Sequence[TableShard], widest_of: Sequence[TableShard]) -> Cache:
            trace = traces.of(tuple(shard.span for shard in own), setup.job_steps)
            outlook = curves.outlook(trace, setup.job_steps)
            used = used_rows(trace, outlook)
            parts = tuple(
                Part(
                    span,
                    shape,
                    setup.tiers[span.table],
                    trained[span.table],
                    stack.row_bytes(shape, setup.optimizer),
                    used[span.table],
                    stored_rows(trace.tables[span.table], used[span.table]),
                )
                for _, span, shape in own
            )
            widths = {s: stack.row_bytes(s, setup.optimizer) for s in {s.shape for s in widest_of}}
            shape = max(widths, key=lambda shape: (widths[shape], shape))
            return Cache(
                rank=rank,
                parts=parts,
                trace=trace,
                outlook=outlook,
                shape=shape,
                row_bytes=widths[shape],
            )

        cached: defaultdict[tuple[int, Hashable], list[TableShard]] = defaultdict(list)
        resident: defaultdict[int, list[TableShard]] = defaultdict(list)
        for shard in shards:
            if setup.tiers[shard.span.table].cached:
                cached[shard.rank, stack.cache_key(shard.shape, setup)].append(shard)
            else:
                resident[shard.rank].append(shard)
        self.resident = tuple(group(rank, own, own) for rank, own in sorted(resident.items()))
        alike = stack.cache_key(shards[0].shape, setup) is None
        keyed: list[tuple[Hashable, Cache]]
        if alike:
            everywhere = [shard for own in cached.values() for shard in own]
            ranks = range(setup.ranks if everywhere else 0)
            keyed = [(None, group(rank, cached[rank, None], everywhere)) for rank in ranks]
        else:
            by_rank = sorted(cached.items(), key=lambda item: item[0][0])
            keyed = [(key, group(rank, own, own)) for (rank, key), own in by_rank]
        self._caches = [cache for _, cache in keyed]
        # A table's settings hold wherever it lies, so only whole tables can be sized rank by rank.
        by_rank_alone = setup.job.sharding == "table" and not alike
        pools: defaultdict[int, defaultdict[Hashable, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for number, (key, cache) in enumerate(keyed):
            pools[cache.rank if by_rank_alone else 0][key].append(number)
        self._pools = [list(units.values()) for units in pools.values()]
        self._shares = [
            L1Shares(
                [self._unit(unit) for unit in pool],
                setup.prefetch.depth,
                curves.of,
                stack.most_rows,
            )
            for pool in self._pools
        ]

    @property
    def units(self) -> list[list[int]]:
        """The numbers of the caches that share one setting."""
        return [unit for pool in self._pools for unit in pool]

    def sized(self, setup: Setup) -> Setup:
        caches = list(self._caches)
        for pool, shares in zip(self._pools, self._shares, strict=True):
            units = [self._unit(unit) for unit in pool]
            if setup.l1.unit == "factor":
                l1 = [
                    [setup.stack.rows_at(setup.l1.amount, c, caches) for c in unit]
                    for unit in units
                ]
                l1 = [list(map(setup.spec.capacity, sizes)) for sizes in l1]
            else:
                wanted = zip(shares.rows(setup.l1), units, strict=True)
                l1 = [setup.stack.rows_built(rows, unit, setup) for rows, unit in wanted]
            for numbers, sizes, (l2_rows, l2_bytes) in zip(
                pool, l1, _l2(setup, units), strict=True
            ):
                for number, rows in zip(numbers, sizes, strict=True):
                    caches[number] = replace(
                        caches[number], cache_rows=rows, l2_rows=l2_rows, l2_bytes=l2_bytes
                    )
        return replace(setup, caches=tuple(caches), resident=self.resident)

    def _unit(self, numbers: list[int]) -> list[Cache]:
        return [self._caches[number] for number in numbers]


def _l2(setup: Setup, units: Sequence[Sequence[Cache]]) -> list[tuple[int, int]]:
    """Rows and bytes for each unit, in proportion to the rows that the job uses of it."""
    stack, size = setup.stack, setup.l2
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
