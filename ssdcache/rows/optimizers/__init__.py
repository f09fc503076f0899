"""The registry of optimizers. An optimizer's module is imported when it is first used."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class OptimizerSpec:
    """Its module has `Rule`, a named tuple that is made from the learning rate, with one verb:

    advance(self, state, gradient) -> rate

    That updates the row's state, and may rewrite the gradient. The weights then move by
    `-rate * gradient`.
    """

    name: str  # also its module
    row_floats: int = 0  # float32 values of state for a whole row

    @property
    def state_elements(self) -> int:
        """FBGEMM pads the state to four elements, at either precision."""
        return 4 * -(-self.row_floats // 2)

    def rule(self, lr: float) -> Any:
        return import_module(f"{__name__}.{self.name}").Rule(lr)


OPTIMIZERS = {
    spec.name: spec
    for spec in (
        OptimizerSpec("sgd"),
        OptimizerSpec("rowwise_adagrad", row_floats=1),
    )
}
