"""Divides tables among ranks."""

import heapq
from typing import NamedTuple

from sim.config.cache import Span
from sim.config.sizes import TableShape
from sim.traces.trace import Trace
from ssdcache.errors import InputError


class TableShard(NamedTuple):
    rank: int
    span: Span
    shape: TableShape  # with its own share of the columns


def shard_tables(
    trace: Trace, shapes: list[TableShape], ranks: int, by: str, given: tuple[int, ...]
) -> list[TableShard]:
    """In the tables' order, which is that of their keys in a cache."""
    if by == "row":
        # TorchRec's blocks of ceil(height / ranks) rows.
        blocks = [max(-(-table.height // ranks), 1) for table in trace.tables]
        return [
            TableShard(
                rank,
                Span(at, rank * block, min(max(table.height - rank * block, 0), block)),
                shapes[at],
            )
            for at, (table, block) in enumerate(zip(trace.tables, blocks, strict=True))
            for rank in range(ranks)
        ]
    if by == "hash":
        return [
            TableShard(
                rank, Span(at, rank, len(range(rank, table.height, ranks)), ranks), shapes[at]
            )
            for at, table in enumerate(trace.tables)
            for rank in range(ranks)
        ]
    pieces = [_column_pieces(shape.dim, ranks) if by == "column" else 1 for shape in shapes]
    return [
        TableShard(
            rank, Span(at, 0, table.height), shapes[at]._replace(dim=shapes[at].dim // pieces[at])
        )
        for at, (table, own) in enumerate(
            zip(trace.tables, _assign(trace, ranks, pieces, given), strict=True)
        )
        for rank in own
    ]


def _column_pieces(dim: int, ranks: int) -> int:
    """One for each rank, or else the most that leave each a multiple of 4, as TorchRec needs."""
    return next((count for count in range(min(ranks, dim), 1, -1) if dim % (4 * count) == 0), 1)


def _assign(trace: Trace, ranks: int, pieces: list[int], given: tuple[int, ...]) -> list[list[int]]:
    """A whole table goes where it is told to. Others, busiest first, go to the least busy ranks.

    A table's load is its distinct rows a step, which is what its rank's cache must look up.
    """
    if ranks == 1 and not any(given):
        return [[0]] * len(trace.tables)
    loads = trace.table_uses()
    told = given or [table.rank for table in trace.tables]
    declared = [rank if count == 1 else None for rank, count in zip(told, pieces, strict=True)]
    busy, assigned = [0.0] * ranks, [[0]] * len(loads)
    for at in sorted(range(len(loads)), key=lambda at: (declared[at] is None, -loads[at])):
        if (rank := declared[at]) is None:
            assigned[at] = sorted(heapq.nsmallest(pieces[at], range(ranks), busy.__getitem__))
        elif rank < ranks:
            assigned[at] = [rank]
        else:
            raise InputError(
                f"table {trace.tables[at].name!r} is on rank {rank}, but --ranks is {ranks}"
            )
        for rank in assigned[at]:
            busy[rank] += loads[at] / pieces[at]
    return assigned
