"""What a replay's rows hold, and how its steps update them."""

import numpy as np

from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import Error
from ssdcache.rows.codec import initial_rows, to_elements, to_floats
from ssdcache.rows.shape import RowShape
from ssdcache.runtime.step import Step
from ssdcache.store.store import Store

# bf16 holds every whole number up to 256, and starting values stay below 128.
_MAX_DRIFT = 120


class Unchecked:
    """The library's own initial values, and one small gradient for every lookup."""

    def __init__(self, trace: Trace, shape: RowShape, seed: int) -> None:
        self.shape = shape
        self._seed = seed
        self._gradients = np.full((int(trace.step_lookups().max()), shape.dim), 1e-3, np.float32)

    def initial(self, keys: Array) -> Array:
        return initial_rows(self.shape, self._seed, keys)

    def compute(self, step: Step, number: int, train: bool) -> None:
        lookups = len(step.lookup())
        if train:
            step.update(self._gradients[:lookups], lr=0.01)


class Checked:
    """Keeps its own record of every row, with none of the cache's code, and compares.

    A row starts as whole numbers made from its key, and each step that uses it adds 1 or -1 to all
    of it. The optimizer's state is treated as more weights, so every stored byte is checked.
    """

    def __init__(self, trace: Trace, shape: RowShape, seed: int) -> None:
        self.shape = RowShape(shape.width, shape.dtype)
        self.lookups_checked = self.rows_checked = 0
        self._trace = trace
        self._random = np.random.default_rng(seed)
        halves = self._random.integers(0, 2**63, shape.width, np.uint64)
        self._salts = halves * np.uint64(2) + np.uint64(1)
        self._drift = np.zeros(trace.distinct_rows, np.int16)
        self._updated = np.zeros(trace.distinct_rows, bool)

    def initial(self, keys: Array) -> Array:
        return to_elements(self._starting(keys), self.shape)

    def compute(self, step: Step, number: int, train: bool) -> None:
        span = self._trace.span(number)
        rows, counts = self._trace.rows[span], self._trace.counts[span]
        found = step.lookup()
        self._compare(
            found,
            np.repeat(self._expected(rows), counts, axis=0),
            np.repeat(rows, counts),
            f"step {number}",
        )
        self.lookups_checked += len(found)
        if train:
            drift = self._drift[rows]
            change = 2 * self._random.integers(0, 2, len(rows), np.int16) - 1
            change = np.where(np.abs(drift) < _MAX_DRIFT, change, -np.sign(drift))
            gradients = np.zeros_like(found)
            gradients[np.cumsum(counts, dtype=np.int64) - counts] = -change[:, None]
            step.update(gradients, lr=1.0)
            self._drift[rows] += change
            self._updated[rows] = True

    def check_store(self, store: Store, preloaded: bool) -> None:
        by_key = np.argsort(self._trace.keys)
        for piece in store.pieces(len(by_key)):
            rows = by_key[piece]
            missing = self._updated[rows] | preloaded
            for found, stored in store.read(self._trace.keys[rows]):
                self._compare(
                    to_floats(stored),
                    self._expected(rows[found]),
                    rows[found],
                    "the reopened store",
                )
                missing[found] = False
                self.rows_checked += len(found)
            if missing.any():
                key = self._trace.keys[rows[missing.argmax()]]
                raise Error(f"verification failed: the reopened store lacks key {key}")

    def _starting(self, keys: Array) -> Array:
        products = (keys.astype(np.uint64)[:, None] + np.uint64(1)) * self._salts
        return np.asarray(products >> np.uint64(57), np.float32)

    def _expected(self, rows: Array) -> Array:
        expected: Array = self._starting(self._trace.keys[rows]) + self._drift[rows, None]
        return expected

    def _compare(self, found: Array, expected: Array, rows: Array, where: str) -> None:
        if not np.array_equal(found, expected):
            at, column = np.argwhere(found != expected)[0]
            raise Error(
                f"verification failed in {where}: key {self._trace.keys[rows[at]]} has "
                f"{found[at, column]} in column {column}, and should have {expected[at, column]}"
            )
