"""A weight's `grad`. It holds only the rows that have one, and does what trainers do to it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.runtime.gradients import RowGradients
from ssdcache.runtime.lookup import keys_of
from ssdcache.torch.lazy import TableTensor
from ssdcache.torch.table import ModuleTable
from ssdcache.torch.tensors import host_floats, host_integers


class Gradient(TableTensor):
    rows: RowGradients  # shared with its aliases

    @classmethod
    def of(
        cls, table: ModuleTable, like: torch.Tensor, rows: RowGradients | None = None
    ) -> "Gradient":
        gradient = cls.shaped(table.shape, like, requires_grad=False)
        gradient.table = table
        gradient.rows = rows or table.gradients([])
        return gradient

    def alias(self) -> "Gradient":
        return Gradient.of(self.table, self, self.rows)

    def take_data(self, value: torch.Tensor) -> None:
        if getattr(value, "rows", None) is not self.rows:
            self.rows = _copied_rows(self.table, value)

    def coalesce(self) -> torch.Tensor:
        """As one of PyTorch's own sparse tensors."""
        keys, values = rows_of(self.table, self).summed()
        ids = torch.from_numpy(keys - self.table.region.first_key)[None]
        options: dict[str, Any] = {"is_coalesced": True, "check_invariants": False}
        sparse = torch.sparse_coo_tensor(ids, torch.from_numpy(values), self.shape, **options)
        return sparse.to(self.device, self.dtype)

    def read_rows(self, ids: Array) -> torch.Tensor:
        keys, values = self.rows.summed()
        wanted, rows = self.table.keys(ids), np.zeros((len(ids), self.shape[1]), np.float32)
        has = np.isin(wanted, keys)
        rows[has] = values[np.searchsorted(keys, wanted[has])]
        return torch.from_numpy(rows).to(self.device, self.dtype)

    def write_rows(self, ids: Array, values: Array) -> None:
        keys, old = self.rows.summed()
        written = self.table.keys(ids)
        kept = ~np.isin(keys, written)
        self.rows.replace(
            np.concatenate([keys[kept], written]), np.concatenate([old[kept], values])
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, result = func.overloadpacket.__name__, NotImplemented
        if all(kind is Gradient for kind in types):
            if name in _OPERATIONS and not any(map(_is_mask, args)):
                result = _OPERATIONS[name](*args, **kwargs or {})
            if result is NotImplemented and (torch.Tag.pointwise in func.tags or name in _TOTALS):
                result = _on_its_rows(func, *args, **kwargs or {})
        if result is NotImplemented:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def rows_of(table: ModuleTable, gradient: torch.Tensor) -> RowGradients:
    """A hook or a user may have put a plain tensor in place of ours."""
    if isinstance(gradient, Gradient):
        gradient.copies.write_back()
        if gradient.table is table:
            return gradient.rows
        gradient = gradient[:]
    sparse = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
    rows, ids = table.gradients([]), host_integers("a gradient's rows", sparse.indices()[0])
    rows.replace(table.keys(ids), host_floats("a gradient", sparse.values()).copy())
    return rows


def _copied_rows(table: ModuleTable, gradient: torch.Tensor) -> RowGradients:
    return table.gradients(list(rows_of(table, gradient).terms))


def _is_mask(value: Any) -> bool:
    """Such as `grad != 0`, of which arithmetic makes another type."""
    return isinstance(value, Gradient) and value.dtype == torch.bool


def _is_number(value: Any) -> bool:
    return not torch.is_tensor(value) or (type(value) is torch.Tensor and value.numel() == 1)


def _clone(gradient: Gradient, **_: Any) -> Gradient:
    return Gradient.of(gradient.table, gradient, _copied_rows(gradient.table, gradient))


def _zeros(gradient: Gradient, size: Any = None, *_: Any, **options: Any) -> Any:
    fits = size is None or tuple(size) == gradient.shape
    fits &= options.get("dtype") in (None, gradient.dtype)
    fits &= (options.get("device") or gradient.device).type == gradient.device.type
    return Gradient.of(gradient.table, gradient) if fits else NotImplemented


def _zero_(gradient: Gradient) -> Gradient:
    with gradient.copies.changing():
        gradient.rows.replace(np.empty(0, np.int64), np.empty(0))
    return gradient


def _add_(total: torch.Tensor, other: Any, *, alpha: float = 1) -> Any:
    if not torch.is_tensor(other) or other.shape != total.shape:
        return NotImplemented
    if not isinstance(total, Gradient):
        return total.add_(other[:], alpha=alpha)
    rows = rows_of(total.table, other)
    with total.copies.changing(lambda: keys_of(lookup for lookup, _ in rows.terms)):
        total.rows.add(rows if alpha == 1 else rows.times(alpha))
    return total


def _add(first: torch.Tensor, second: Any, *, alpha: float = 1) -> Any:
    return _add_(first.clone(), second, alpha=alpha)


def _copy_(target: Any, source: torch.Tensor, *_: Any) -> Any:
    if not isinstance(target, Gradient) or source.shape != target.shape:
        return NotImplemented
    copied = Gradient.of(target.table, target, _copied_rows(target.table, source))
    return _add_(_zero_(target), copied)


def _mul_(gradient: Any, factor: Any) -> Any:
    if not (isinstance(gradient, Gradient) and _is_number(factor)):
        return NotImplemented
    if float(factor) != 1:
        with gradient.copies.changing():
            gradient.rows.scale(float(factor))
    return gradient


def _div_(gradient: Any, divisor: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode or not _is_number(divisor) or not float(divisor):
        return NotImplemented
    return _mul_(gradient, 1 / float(divisor))


def _mul(first: Any, second: Any) -> Any:
    gradient, factor = (first, second) if isinstance(first, Gradient) else (second, first)
    return _mul_(_clone(gradient), factor)


def _div(gradient: Any, divisor: Any, **options: Any) -> Any:
    return _div_(gradient.clone(), divisor, **options)


def _on_its_rows(func: Any, gradient: Any, *args: Any, **options: Any) -> Any:
    """A total, or an operation on each element that leaves zeros as they are."""
    name = func.overloadpacket.__name__
    if not isinstance(gradient, Gradient) or not all(map(_is_number, (*args, *options.values()))):
        return NotImplemented
    keys, values = rows_of(gradient.table, gradient).summed()
    zeros = np.zeros((int(len(keys) < gradient.shape[0]), values.shape[1]), np.float32)
    rows = torch.from_numpy(np.concatenate([values, zeros])).to(gradient.device, gradient.dtype)
    if name in _TOTALS:
        return NotImplemented if args else func(rows, **options)
    rows = func(rows, *args, **options)
    if rows[len(keys) :].any() or not (rows.is_floating_point() or rows.dtype == torch.bool):
        return NotImplemented
    result = gradient if name.endswith("_") else Gradient.of(gradient.table, rows)
    with gradient.copies.changing():
        result.rows.replace(keys, host_floats("a gradient", rows[: len(keys)].float()))
    return result


def _norm(gradient: Gradient, order: float = 2, dim: Any = None, *more: Any, **options: Any) -> Any:
    if order < 0 or (dim and len(dim) < 2) or any(more):
        return NotImplemented
    values = torch.from_numpy(rows_of(gradient.table, gradient).with_same_norm(order))
    # The largest of no values is undefined, where the other rows' zeros would give 0.
    values = values if len(values) or not math.isinf(order) else values.new_zeros(1)
    norm = torch.linalg.vector_norm(values, order)
    return norm.to(gradient.device, options.get("dtype") or gradient.dtype)


def _unscale_(gradients: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    """What `GradScaler` does."""
    if plain := [each for each in gradients if not isinstance(each, Gradient)]:
        torch._amp_foreach_non_finite_check_and_unscale_(plain, found_inf, factor)
    for each in gradients:
        if isinstance(each, Gradient):
            if not rows_of(each.table, each).finite():
                found_inf.fill_(1)
            _mul_(each, factor)


_TOTALS = {"sum", "max", "min", "any", "all"}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "clone": _clone,
    "zeros_like": _zeros,
    "new_empty_strided": _zeros,
    "zero_": _zero_,
    "copy_": _copy_,
    "add_": _add_,
    "add": _add,
    "mul_": _mul_,
    "mul": _mul,
    "div_": _div_,
    "div": _div,
    "neg": lambda gradient: _mul(gradient, -1),
    "linalg_vector_norm": _norm,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale_,
}
