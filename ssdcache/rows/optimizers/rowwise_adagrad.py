"""Adagrad with one sum for each row: that of its gradients' mean squares."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.half import load_float, store_float

_EPSILON = np.float32(1e-8)


@inline_methods
class RowwiseAdagrad(NamedTuple):
    lr: float

    def advance(self, state: Array, gradient: Array) -> Any:
        squares = np.float32(0)
        for value in gradient:
            squares += value * value
        total = load_float(state, 0) + squares / np.float32(len(gradient))
        store_float(state, 0, total)
        return np.float32(self.lr) / (np.sqrt(total) + _EPSILON)


Rule = RowwiseAdagrad
