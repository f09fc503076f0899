"""What one stored row holds: its weights, then its optimizer's state."""

from dataclasses import dataclass

from ssdcache.checks import one_of, whole_number
from ssdcache.rows.optimizers import STORED_OPTIMIZERS

ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
# What a table may be declared as, and its bits. The library holds the first three.
TABLE_DTYPES = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4}
# How a job may divide its tables among ranks.
SHARDINGS = "table", "row", "column", "hash"
# Numba has no 16-bit floats, so they are kept as bits, and told apart by the integer's sign.
_ELEMENTS = {"fp32": "float32", "fp16": "uint16", "bf16": "int16"}
MAX_DIM = 2**16
# FBGEMM's tag, stamp and lock for each row in L1.
TAG_BYTES = 20


@dataclass(frozen=True)
class RowShape:
    dim: int
    dtype: str = "fp32"
    optimizer: str = "sgd"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", whole_number("dim", self.dim, 1, MAX_DIM))
        object.__setattr__(self, "dtype", one_of("dtype", self.dtype, ELEMENT_BYTES))
        object.__setattr__(
            self, "optimizer", one_of("optimizer", self.optimizer, STORED_OPTIMIZERS)
        )

    @property
    def width(self) -> int:
        """Elements in a row. As in FBGEMM, the state is padded to a multiple of four."""
        state = 4 * self.state_columns // ELEMENT_BYTES[self.dtype]
        return self.dim + -(-state // 4) * 4

    @property
    def state_columns(self) -> int:
        """The optimizer's state, as the float32 columns that are imported and exported."""
        return STORED_OPTIMIZERS[self.optimizer].state_floats(self.dim)

    @property
    def row_bytes(self) -> int:
        return self.width * ELEMENT_BYTES[self.dtype]

    @property
    def element(self) -> str:
        """The numpy type of a stored element."""
        return _ELEMENTS[self.dtype]
