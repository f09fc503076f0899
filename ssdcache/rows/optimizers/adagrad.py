"""Adagrad, as `torch.optim.Adagrad` has it by default."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.half import load_float, store_float

_EPSILON = np.float32(1e-10)


@inline_methods
class Adagrad(NamedTuple):
    lr: float
    update: int

    def advance(self, state: Array, gradient: Array) -> Any:
        for at in range(len(gradient)):
            total = load_float(state, at) + gradient[at] * gradient[at]
            store_float(state, at, total)
            gradient[at] /= np.sqrt(total) + _EPSILON
        return np.float32(self.lr)


Rule = Adagrad
