"""What stands for a table in a `state_dict`: a snapshot's address, a number for each character.

It is a tensor of floats and of one size, since that is what code which handles state dicts expects.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ssdcache.errors import InputError, StateError

_LENGTH = 2048
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "lerp", "matmul", "mean", "stack", "norm"}
_OF_ROWS = {"__getitem__", "__setitem__", "__iter__", "__array__", "numpy", "tolist"}
_HARMLESS = {"detach_", "requires_grad_", "share_memory_"}
_ALIASES = {"data", "detach"}
_COPIES = {"clone", "contiguous", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
_NO_ROWS = (
    "a state dict holds a reference to a table's rows, and no weights to compute with. Load it, "
    "and use the module's weight or export_weights()"
)


class Reference(torch.Tensor):
    """It refuses to be taken for the table's weights. It is saved as a plain tensor."""

    # PyTorch's state dicts share memory with the module, so copying into one loads the module.
    load: Callable[[torch.Tensor], None] | None = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").removeprefix("_foreach_")
        name = func.__self__.__name__ if name == "__get__" else name
        bare = name.strip("_")
        if name == "copy_" and isinstance(args[0], Reference):
            if args[0].load:
                args[0].load(args[1])
            elif not is_reference(args[1]):
                raise StateError(_NO_ROWS)
            if not is_reference(args[1]):
                return args[0]
        elif (
            name in _OF_ROWS
            or (name == f"{bare}_" and name not in _HARMLESS)
            or {bare, bare.removeprefix("r"), bare.removeprefix("i")} & _ARITHMETIC
        ):
            raise StateError(_NO_ROWS)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            if (
                name in _ALIASES | _COPIES
                and isinstance(args[0], Reference)
                and result is not args[0]
            ):
                result = result.as_subclass(Reference)
                result.load = args[0].load if name in _ALIASES else None
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Reference({fields_of(self)['folder']!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def as_tensor(fields: Mapping[str, Any], load: Callable[[torch.Tensor], None]) -> torch.Tensor:
    text = json.dumps(fields).encode()
    padded = bytearray(text.ljust(-(-len(text) // _LENGTH) * _LENGTH))
    reference = torch.frombuffer(padded, dtype=torch.uint8).float().as_subclass(Reference)
    reference.load = load
    return reference


def plain(entry: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return entry.detach().clone()


def is_reference(entry: Any) -> bool:
    return torch.is_tensor(entry) and entry.ndim == 1


def fields_of(entry: torch.Tensor) -> dict[str, Any]:
    try:
        values = plain(entry).double()
        if not torch.equal(values, values.round()):
            raise ValueError
        fields: dict[str, Any] = json.loads(bytes(values.long().tolist()))
        if not {"revision", "folder", "shapes"} <= fields.keys():
            raise ValueError
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the state dict's reference is damaged: {_NO_ROWS}") from error
    return fields
