"""How large tables and their rows are."""

from sim.options import DEFAULT_DIM, RowOptions
from sim.traces.trace import Trace
from ssdcache.rows.shape import RowShape

# Two links, a hash chain and the key for each row of an LRU in host memory.
L2_OVERHEAD_BYTES = 32


def table_shapes(trace: Trace, rows: RowOptions) -> list[RowShape]:
    """`--dim` is for the tables that have none of their own or, if all have one, for all."""
    dims = [table.dim for table in trace.tables]
    if rows.dim and all(dims):
        dims = [None] * len(dims)
    return [RowShape(dim or rows.dim or DEFAULT_DIM, rows.dtype, rows.optimizer) for dim in dims]


def table_rows(trace: Trace) -> list[int]:
    return [t.height if t.height_declared else t.distinct_rows for t in trace.tables]
