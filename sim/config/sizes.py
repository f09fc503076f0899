"""How large tables and their rows are."""

from typing import NamedTuple, TypeVar

from sim.options import DEFAULT_DIM, RowOptions
from sim.traces.trace import Trace
from ssdcache.rows.shape import ELEMENT_BYTES, TABLE_DTYPES, RowShape

_Value = TypeVar("_Value")


class TableShape(NamedTuple):
    dim: int
    dtype: str
    pooling: str

    @property
    def weight_bytes(self) -> int:
        """A quantised row also has a scale and a bias, and FBGEMM aligns it to 16 bytes."""
        size = -(-self.dim * TABLE_DTYPES[self.dtype] // 8)
        return size if self.dtype in ELEMENT_BYTES else -(-(size + 4) // 16) * 16

    def bytes_with_state(self, optimizer: str) -> int:
        """As the library lays a row out."""
        held = self.dtype in ELEMENT_BYTES
        return RowShape(self.dim, self.dtype, optimizer).row_bytes if held else self.weight_bytes


def table_shapes(trace: Trace, dim: int | None, dtype: str | None) -> list[TableShape]:
    dims = _overridden([table.dim for table in trace.tables], dim, DEFAULT_DIM)
    dtypes = _overridden([table.dtype for table in trace.tables], dtype, "fp32")
    return [
        TableShape(own_dim, own_dtype, table.pooling or "sum")
        for table, own_dim, own_dtype in zip(trace.tables, dims, dtypes, strict=True)
    ]


def plain_row_bytes(trace: Trace, rows: RowOptions) -> list[int]:
    """By table, for the commands that know of no stack."""
    shapes = table_shapes(trace, rows.dim, rows.dtype)
    return [shape.bytes_with_state(rows.optimizer or trace.optimizer or "sgd") for shape in shapes]


def _overridden(own: list[_Value | None], given: _Value | None, default: _Value) -> list[_Value]:
    """An option is for the tables that have no value of their own or, if all have one, for all."""
    if given and all(own):
        return [given] * len(own)
    return [value or given or default for value in own]
