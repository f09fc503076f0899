"""Plain gradient descent."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods


@inline_methods
class Sgd(NamedTuple):
    lr: float
    update: int

    def advance(self, state: Array, gradient: Array) -> Any:
        return np.float32(self.lr)


Rule = Sgd
