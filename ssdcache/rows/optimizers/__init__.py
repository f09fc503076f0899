"""The registry of optimizers. An optimizer's module is imported when it is first used."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class OptimizerSpec:
    """Its module has `Rule`, a named tuple of the learning rate and the update's number from 1.

    Any further fields are its constants, and have defaults.

    `rule.advance(state, gradient)` updates the row's state, may rewrite the gradient, and returns
    a rate. The weights then move by `-rate * gradient`. State is float32, element-wise first.
    """

    name: str  # also its module
    fbgemm_name: str
    element_floats: int = 0  # values of state for each weight
    row_floats: int = 0  # and for the whole row

    def state_floats(self, dim: int) -> int:
        return self.element_floats * dim + self.row_floats

    def rule(self, lr: float, update: int, *constants: float) -> Any:
        return import_module(f"{__name__}.{self.name}").Rule(lr, update, *constants)


OPTIMIZERS = {
    spec.name: spec
    for spec in (
        OptimizerSpec("sgd", "EXACT_SGD"),
        OptimizerSpec("rowwise_adagrad", "EXACT_ROWWISE_ADAGRAD", row_floats=1),
        OptimizerSpec("adagrad", "EXACT_ADAGRAD", element_floats=1),
        OptimizerSpec("adam", "ADAM", element_floats=2),
        OptimizerSpec(
            "partial_rowwise_adam", "PARTIAL_ROWWISE_ADAM", element_floats=1, row_floats=1
        ),
    )
}
# With those that FBGEMM lacks, for rows that follow an optimizer of PyTorch's.
STORED_OPTIMIZERS = OPTIMIZERS | {"momentum": OptimizerSpec("momentum", "", element_floats=1)}
