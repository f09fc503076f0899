"""`torch.optim.SGD` with momentum, of which only the rows of a step get any."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.half import load_float, store_float


@inline_methods
class Momentum(NamedTuple):
    lr: float
    update: int
    momentum: float = 0.9
    dampening: float = 0.0
    nesterov: bool = False

    def advance(self, state: Array, gradient: Array) -> Any:
        momentum = np.float32(self.momentum)
        share = np.float32(1 - self.dampening if self.update > 1 else 1)
        for at in range(len(gradient)):
            velocity = momentum * load_float(state, at) + share * gradient[at]
            store_float(state, at, velocity)
            gradient[at] = gradient[at] + momentum * velocity if self.nesterov else velocity
        return np.float32(self.lr)


Rule = Momentum
