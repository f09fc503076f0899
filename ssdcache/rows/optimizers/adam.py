"""Adam, as `torch.optim.SparseAdam` has it: only the rows of a step decay."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.half import load_float, store_float

BETA_1, BETA_2 = 0.9, 0.999
EPSILON = np.float32(1e-8)


@inline
def blend(state: Array, at: int, value: Any, beta: float) -> Any:
    """Move a running mean towards `value`, and return it."""
    mean = load_float(state, at)
    mean += (value - mean) * np.float32(1 - beta)
    store_float(state, at, mean)
    return mean


@inline_methods
class Adam(NamedTuple):
    lr: float
    update: int
    beta_1: float = BETA_1
    beta_2: float = BETA_2
    epsilon: float = float(EPSILON)

    def advance(self, state: Array, gradient: Array) -> Any:
        squares = state[len(gradient) * 4 // state.itemsize :]
        for at in range(len(gradient)):
            square = blend(squares, at, gradient[at] * gradient[at], self.beta_2)
            mean = blend(state, at, gradient[at], self.beta_1)
            gradient[at] = mean / (np.sqrt(square) + np.float32(self.epsilon))
        correction = np.sqrt(1 - self.beta_2**self.update)
        return np.float32(self.lr * correction / (1 - self.beta_1**self.update))


Rule = Adam
