"""FBGEMM's Adam with a mean for each weight, but one mean square for the whole row."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.rows.optimizers.adam import BETA_1, BETA_2, EPSILON, blend
from ssdcache.rows.optimizers.rowwise_adagrad import mean_square


@inline_methods
class PartialRowwiseAdam(NamedTuple):
    lr: float
    update: int

    def advance(self, state: Array, gradient: Array) -> Any:
        square = blend(state, len(gradient), mean_square(gradient), BETA_2)
        for at in range(len(gradient)):
            gradient[at] = blend(state, at, gradient[at], BETA_1)
        spread = np.sqrt(square / (1 - BETA_2**self.update)) + EPSILON
        return np.float32(self.lr / (1 - BETA_1**self.update) / spread)


Rule = PartialRowwiseAdam
