"""Adagrad with one sum for each row: that of its gradients' mean squares."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.vectors import dot
from ssdcache.rows.half import load_float, store_float

_EPSILON = np.float32(1e-8)


@inline
def mean_square(values: Array) -> Any:
    return dot(values, values) / np.float32(len(values))


@inline_methods
class RowwiseAdagrad(NamedTuple):
    lr: float
    update: int

    def advance(self, state: Array, gradient: Array) -> Any:
        total = load_float(state, 0) + mean_square(gradient)
        store_float(state, 0, total)
        return np.float32(self.lr) / (np.sqrt(total) + _EPSILON)


Rule = RowwiseAdagrad
