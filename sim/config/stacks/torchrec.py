"""What TorchRec's two stacks have in common."""

from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal

from sim.config.cache import WAYS, Cache, Part
from sim.config.sizes import TableShape
from sim.config.stacks.stack import Components, Overlap, Stack
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.shape import TAG_BYTES

TRAINED_DTYPES = ("fp32", "fp16")
MEMTABLES_BYTES = 2**31  # of FBGEMM's store: four of them, of which a flush merges two
# Assumed shares of a training step. TorchRec's planner also takes a backward for two forwards.
_FORWARD, _EMBEDDING_BACKWARD = 1 / 3, 1 / 6


class TorchRec(Stack):
    load_factor = Decimal("0.2")
    pad_in_hbm = False

    def row_bytes(self, shape: TableShape) -> int:
        """The optimizer's state lies apart from the rows."""
        return shape.weight_bytes

    def resident_row_bytes(self, shape: TableShape) -> int:
        state = OPTIMIZERS[self.workload.optimizer]
        floats = state.row_floats + state.element_floats * shape.dim
        return shape.weight_bytes + 4 * floats * (shape.dtype in TRAINED_DTYPES)

    def cache_key(self, shape: TableShape) -> Hashable:
        return shape

    def rows_built(self, rows: int, unit: Sequence[Cache]) -> list[int]:
        return [rows and max(rows // WAYS, 1) * WAYS] * len(unit)

    def refusals(self, parts: Sequence[Part]) -> Iterator[str]:
        yield from super().refusals(parts)
        if (self.workload.backward_time_ms or 0) > self.workload.step_time_ms:
            yield "needs a --backward-time that is part of the --step-time, and no longer"
        if any(part.span.stride > 1 for part in parts):
            yield "has no --sharding hash, which is that of ssdcache's own modules; use row"
        for dim in sorted({part.shape.dim for part in parts if part.shape.dim % 4}):
            yield f"needs dims that are multiples of 4, and {dim} is not"
        if self.workload.mode == "train" and not all(part.trained for part in parts):
            yield "has no --frozen: FBGEMM keeps no dirty bit, and writes back every victim"

    def warnings(self, caches: Sequence[Cache]) -> Iterator[str]:
        if caches and not caches[0].heights_declared:
            yield (
                "TorchRec's memory and settings follow the tables' heights, which are not "
                "declared, so they are taken from the trace and may be far too small. "
                "Give --tables."
            )

    def overlap(self, cautious: bool) -> Overlap:
        """The pipeline issues a prefetch once it has launched the forward, which therefore hides it
        only if the CPU runs ahead of the GPU. The embedding backward waits for it.
        """
        if not self.scheme.depth:
            return super().overlap(cautious)
        step_ms, backward_ms = self.workload.step_time_ms, self.workload.backward_time_ms
        training = self.workload.mode == "train"
        if backward_ms is None:
            backward_ms = step_ms * _EMBEDDING_BACKWARD if cautious and training else 0
        end_ms, forward_ms = step_ms - backward_ms, step_ms * _FORWARD if training else step_ms
        return Overlap(min(forward_ms, end_ms) if cautious else 0.0, end_ms)

    def resident_memory(self, tables: Cache) -> Components:
        state = sum(self.state_bytes(tables))
        return super().resident_memory(tables) | {"optimizer_state_bytes": state}

    def state_bytes(self, cache: Cache) -> tuple[int, int]:
        """The optimizer's float32 state for all its tables' rows: row-wise, and element-wise."""
        optimizer = OPTIMIZERS[self.workload.optimizer]
        trainable = [part for part in cache.parts if part.shape.dtype in TRAINED_DTYPES]
        return (
            4 * optimizer.row_floats * sum(part.rows for part in trainable),
            4 * optimizer.element_floats * sum(part.rows * part.shape.dim for part in trainable),
        )

    def tag_bytes(self) -> int:
        """For each row of an LRU: its key, its stamp and, with the pipeline, a lock."""
        return TAG_BYTES if self.scheme.depth else TAG_BYTES - 4
