"""What stands for a table in a `state_dict`: a reference to a snapshot, a number for each letter.

It is a tensor of floats and of one size, since that is what code which handles state dicts expects.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from ssdcache.errors import InputError, StateError

_LENGTH = 2048
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "lerp", "matmul", "mean", "stack", "addcmul"}
_NO_ROWS = (
    "a state dict holds a reference to a table's rows, and no weights to compute with. Load it, "
    "and use the module's weight or export_weights()"
)


class Reference(torch.Tensor):
    """It refuses what an average of state dicts would do to it. It is saved as a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").removeprefix("_foreach_").strip("_")
        overwrites = name == "copy" and all(isinstance(each, Reference) for each in args[:2])
        if overwrites or {name, name.removeprefix("r"), name.removeprefix("i")} & _ARITHMETIC:
            raise StateError(_NO_ROWS)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone().as_subclass(Reference)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def as_tensor(fields: Mapping[str, Any]) -> torch.Tensor:
    text = json.dumps(fields).encode()
    padded = bytearray(text.ljust(-(-len(text) // _LENGTH) * _LENGTH))
    return torch.frombuffer(padded, dtype=torch.uint8).float().as_subclass(Reference)


def is_reference(entry: Any) -> bool:
    return torch.is_tensor(entry) and entry.ndim == 1


def fields_of(entry: torch.Tensor) -> dict[str, Any]:
    try:
        values = entry.detach().double()
        if not torch.equal(values, values.round()):
            raise ValueError
        fields: dict[str, Any] = json.loads(bytes(values.long().tolist()))
        if not {"revision", "folder", "shapes"} <= fields.keys():
            raise ValueError
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the state dict's reference is damaged: {_NO_ROWS}") from error
    return fields
