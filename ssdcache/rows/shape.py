"""What one stored row holds: its weights, then its optimizer's state."""

from dataclasses import dataclass

from ssdcache.checks import one_of, whole_number
from ssdcache.rows.optimizers import OPTIMIZERS

ELEMENT_BYTES = {"fp32": 4, "fp16": 2}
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
        object.__setattr__(self, "optimizer", one_of("optimizer", self.optimizer, OPTIMIZERS))

    @property
    def width(self) -> int:
        """Elements in a row."""
        return self.dim + OPTIMIZERS[self.optimizer].state_elements

    @property
    def state_columns(self) -> int:
        """The optimizer's state, as the float32 columns that are imported and exported."""
        return OPTIMIZERS[self.optimizer].row_floats

    @property
    def row_bytes(self) -> int:
        return self.width * ELEMENT_BYTES[self.dtype]

    @property
    def element(self) -> str:
        """The numpy type of a stored element. Numba has no float16, so fp16 is kept as bits."""
        return "float32" if self.dtype == "fp32" else "uint16"
