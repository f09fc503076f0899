"""Adagrad, as `torch.optim.Adagrad` has it."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.half import load_float, store_float


@inline_methods
class Adagrad(NamedTuple):
    lr: float
    update: int
    epsilon: float = 1e-10
    initial_sum: float = 0.0  # the state is what was added to it

    def advance(self, state: Array, gradient: Array) -> Any:
        for at in range(len(gradient)):
            total = load_float(state, at) + gradient[at] * gradient[at]
            store_float(state, at, total)
            gradient[at] /= np.sqrt(total + np.float32(self.initial_sum)) + np.float32(self.epsilon)
        return np.float32(self.lr)


Rule = Adagrad
