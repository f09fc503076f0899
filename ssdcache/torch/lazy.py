"""Tensors that have a table's shape and no memory: a weight, and its gradient.

An operation that a subclass does not do itself runs on a copy of the rows that it needs, and what
it changes in the copy is written back. So it gives PyTorch's result or, if the copy would be too
large, an error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.errors import InputError, StateError
from ssdcache.torch.autograd import eager
from ssdcache.torch.copies import Copies, Copy
from ssdcache.torch.table import ModuleTable
from ssdcache.torch.tensors import host_integers

MAX_COPY_BYTES = 2**28
_RESHAPING = {"view", "expand", "_reshape_alias"}
# They read a tensor's memory without going through PyTorch's dispatcher.
_READ_MEMORY = {"numpy", "tolist", "__array__", "__dlpack__", "__iter__", "__reduce_ex__"}


class _NeedsRows(StateError):
    pass


class TableTensor(torch.Tensor):
    table: ModuleTable

    @property
    def copies(self) -> Copies:
        return self.table.storage.copies

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise InputError(
                f"a table of shape {tuple(self.shape)} cannot take data of shape "
                f"{tuple(value.shape)}; make a new module with from_pretrained()"
            )
        self.take_data(value)
        torch.Tensor.data.__set__(self, self.shaped(self.table.shape, value, False))  # type: ignore[attr-defined]

    # The compiler cannot follow PyTorch's own.
    T = mT = property(lambda self: self.t())

    @classmethod
    def shaped(cls, shape: tuple[int, int], like: torch.Tensor, requires_grad: bool) -> Self:
        # A tensor counts its bytes in 63 bits, which a table of hashed IDs can exceed.
        size = min(shape[0], 2**59 // shape[1]), shape[1]
        with torch.inference_mode(False):
            return cls._make_wrapper_subclass(
                cls, size, dtype=like.dtype, device=like.device, requires_grad=requires_grad
            )

    def keys(self, ids: Array) -> Array:
        return self.table.keys(ids)

    def take_data(self, value: torch.Tensor) -> None:
        raise NotImplementedError

    def alias(self) -> "TableTensor":
        raise NotImplementedError

    def read_rows(self, ids: Array) -> torch.Tensor:
        raise NotImplementedError

    def write_rows(self, ids: Array, values: Array) -> None:
        """`ids` are distinct."""
        raise NotImplementedError

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.startswith("_foreach_"):
            return _one_by_one(name.removeprefix("_foreach_"), args, kwargs)
        if name not in _READ_MEMORY:
            try:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            except _NeedsRows:
                if name in ("grad", "backward"):
                    raise
        if name == "__get__":
            name = func.__self__.__name__
        return _on_copies(name, func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # `p.view_as(p)` is how trainers find the node that accumulates a parameter's gradient.
        name = func.overloadpacket.__name__
        if name in ("alias", "detach") or (name in _RESHAPING and tuple(args[1]) == args[0].shape):
            return args[0].alias()
        if name.startswith("new_"):
            return func(empty_like(args[0]), *args[1:], **kwargs or {})
        raise _NeedsRows(
            f"{func} needs the memory of a table whose rows are in a store. Leave its weight out "
            "of what wraps or transforms parameters, such as FSDP or torch.func"
        )

    @eager
    def __getitem__(self, index: Any) -> torch.Tensor:
        ids, within = self._rows_of(index)
        copy = self._copy("indexing", ids)
        result = copy.values[within]
        if _is_view(result, copy):
            self.copies.add(copy)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        ids, within = self._rows_of(index)
        with torch.no_grad():
            copy = self._copy("indexing", ids)
            copy.values[within] = value
        copy.write_back()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.shape[0]:,} rows of {self.shape[1]} in a store)"

    def _rows_of(self, index: Any) -> tuple[Array | range, tuple[Any, ...]]:
        """The rows that an index needs, and the same index into a copy of those."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        height = self.shape[0]
        if isinstance(first, slice):
            return range(height)[first], (slice(None), *rest)
        if first is None or first is ... or isinstance(first, bool | tuple):
            return range(height), (first, *rest)
        picks = torch.as_tensor(first)
        if picks.dtype in (torch.bool, torch.uint8):
            if picks.shape != (height,):
                return range(height), (first, *rest)
            picks = picks.nonzero()[:, 0]
        wanted = host_integers("an index", picks.long() if picks.numel() == 0 else picks)
        if wanted.size and not -height <= wanted.min() <= wanted.max() < height:
            raise IndexError(f"an index is out of bounds for a table of {height:,} rows")
        ids, inverse = np.unique(wanted.astype(np.int64) % height, return_inverse=True)
        return ids, (torch.from_numpy(inverse.reshape(wanted.shape)) if wanted.ndim else 0, *rest)

    def _copy(self, operation: str, ids: Array | range) -> Copy:
        if isinstance(ids, range):
            if (size := 4 * len(ids) * self.shape[1]) > MAX_COPY_BYTES:
                raise InputError(
                    f"{operation} needs {len(ids):,} rows of a table in memory at once, which is "
                    f"{size / 2**30:,.1f} GiB. Take some rows with weight[ids], leave this "
                    "parameter out, or stream the table with export_weights(out)"
                )
            ids = np.arange(ids.start, ids.stop, ids.step)
        self.copies.write_back(ids)
        return Copy(self, ids)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)


def _on_copies(name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `func` with a copy of the whole table in place of each tensor of ours."""
    copies: dict[int, Copy] = {}

    def copied(value: Any) -> Any:
        if not isinstance(value, TableTensor):
            return value
        if id(value) not in copies:
            copies[id(value)] = value._copy(name, range(value.shape[0]))
        return copies[id(value)].values

    def returned(value: Any) -> Any:
        for copy in copies.values():
            if value is copy.values:
                return copy.of
            if _is_view(value, copy):
                viewed[id(copy)] = copy
        return value

    viewed: dict[int, Copy] = {}
    result = _mapped(returned, func(*_mapped(copied, args), **_mapped(copied, kwargs)))
    for copy in copies.values():
        copy.write_back()
    for copy in viewed.values():
        cast(TableTensor, copy.of).copies.add(copy)
    return result


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(partial(_mapped, function), value))
    if type(value) is dict:
        return {name: _mapped(function, each) for name, each in value.items()}
    return function(value)


def _one_by_one(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """PyTorch's operations on lists of tensors are those of each tensor."""
    return [
        getattr(tensor, name)(
            *(each[at] if isinstance(each, list | tuple) else each for each in args[1:]), **kwargs
        )
        for at, tensor in enumerate(args[0])
    ]


def _is_view(value: Any, copy: Copy) -> bool:
    if isinstance(value, np.ndarray):
        return value.base is not None
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return torch._C._is_alias_of(value, copy.values)  # type: ignore[attr-defined,no-any-return]
