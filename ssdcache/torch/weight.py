"""A module's `weight`: a parameter with the table's shape, whose rows are in the store."""

import copy
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch.nn import functional

from ssdcache.arrays import Array
from ssdcache.checks import finite_number
from ssdcache.errors import StateError
from ssdcache.rows.regions import Region, checked_range, normal
from ssdcache.runtime.lookup import Lookup
from ssdcache.torch.autograd import attached, eager
from ssdcache.torch.gradient import Gradient, rows_of
from ssdcache.torch.lazy import MAX_COPY_BYTES, TableTensor, empty_like
from ssdcache.torch.table import ModuleTable


class Weight(TableTensor):
    """Its methods here take no time or memory in proportion to the table's height."""

    @classmethod
    def of(cls, table: ModuleTable, like: torch.Tensor, requires_grad: bool = False) -> "Weight":
        """With the type and the device of `like`, which are those of what is read from it."""
        weight = cls.shaped(table.shape, like, requires_grad)
        weight.table = table
        return weight

    @classmethod
    def parameter(cls, table: ModuleTable, like: torch.Tensor, requires_grad: bool) -> "Weight":
        weight = cls.of(table, like, requires_grad)
        vars(weight)["_is_param"] = True  # how a subclass of Tensor is a Parameter
        return weight

    def read_rows(self, ids: Array) -> torch.Tensor:
        return looked_up(self.table.look_up(ids), [self], [1]).to(self.device, self.dtype)

    def write_rows(self, ids: Array, values: Array) -> None:
        self.table.assign(ids, values)

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros_like and not kwargs.keys() - {"memory_format"}:
            return Gradient.of(args[0].table, args[0])
        # This is how Adagrad makes its sums, which the rows keep instead.
        if func is torch.full_like and kwargs == {"memory_format": torch.preserve_format}:
            return torch.full((1, 1), args[1], dtype=args[0].dtype, device=args[0].device)
        selects = func in (torch.index_select, torch.Tensor.index_select)
        if selects and args[1:2] == (0,) and "out" not in kwargs:
            ids = args[2] if len(args) > 2 else kwargs["index"]
            return _gathered(args[0], ids if ids.ndim else ids[None])
        gathers = func in (functional.embedding, functional.embedding_bag)
        if gathers and kwargs.get("max_norm") is None:
            ids, inverse = args[0].unique(return_inverse=True)
            if (padding := kwargs.get("padding_idx")) is not None:
                places = (ids == padding % args[1].shape[0]).nonzero()
                padding = int(places[0]) if len(places) else None
            kwargs = kwargs | {"sparse": False, "padding_idx": padding}
            return func(inverse, _gathered(args[1], ids), *args[2:], **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def alias(self) -> "Weight":
        return Weight.of(self.table, self)

    def detach(self) -> "Weight":
        alias = self.alias()
        self.table.aliases[id(alias)] = alias
        return alias

    def take_data(self, value: torch.Tensor) -> None:
        """PyTorch gives the weight other memory, so its aliases keep the rows that it had."""
        if isinstance(value, Weight) and value.table is self.table:
            return
        self.copies.write_back()
        if others := [alias for alias in self.table.aliases.values() if alias is not self]:
            former = copy.deepcopy(self.table)
            for alias in others:
                alias.table = former
                former.aliases[id(alias)] = self.table.aliases.pop(id(alias))
        self.copy_(value.detach())

    def normal_(self, mean: float = 0, std: float = 1, *, generator: Any = None) -> Self:
        mean, std = finite_number("mean", mean), finite_number("std", std)
        return self.draw_(normal(mean, std), generator) if std else self.fill_(mean)

    def uniform_(self, from_: float = 0, to: float = 1, *, generator: Any = None) -> Self:
        return self.draw_(Region(0, *checked_range("the range", (from_, to))), generator)

    def fill_(self, value: Any) -> Self:
        self.table.draw(Region(0, *checked_range("the value", [float(value)] * 2)))
        return self

    def zero_(self) -> Self:
        return self.fill_(0)

    def draw_(self, law: Region, generator: torch.Generator | None) -> Self:
        self.table.draw(law._replace(seed=drawn_seed(generator)))
        return self

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> Self:
        if 4 * self.numel() <= MAX_COPY_BYTES or other.shape != self.shape:
            self[:] = other
        else:
            self.table.replace(other.detach())
        return self

    def mul_(self, other: Any) -> Self:
        if torch.is_tensor(other) and other.numel() > 1:
            return super().mul_(other)  # type: ignore[return-value]
        self.table.multiply(finite_number("a factor", float(other)))
        return self

    def div_(self, other: Any, **options: Any) -> Self:
        if options or (torch.is_tensor(other) and other.numel() > 1) or not other:
            return super().div_(other, **options)  # type: ignore[return-value]
        return self.mul_(1 / float(other))

    def add_(self, other: Any, *, alpha: Any = 1) -> Self:
        if not isinstance(other, Gradient):
            return super().add_(other, alpha=alpha)  # type: ignore[return-value]
        self.table.add(rows_of(self.table, other), float(alpha))
        return self

    def sub_(self, other: Any, *, alpha: Any = 1) -> Self:
        return self.add_(other, alpha=-alpha)

    __imul__, __itruediv__, __iadd__, __isub__ = mul_, div_, add_, sub_

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        table = copy.deepcopy(self.table, memo)
        make = Weight.parameter if isinstance(self, torch.nn.Parameter) else Weight.of
        return make(table, self, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A detached one is in the state dict of a layer that is tied to it, and saves its rows."""
        if not isinstance(self, torch.nn.Parameter):
            return self[:].__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return Weight.parameter, (self.table, empty_like(self), self.requires_grad)


def _gathered(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if (ids < 0).any():  # indexing would count it from the end
        raise IndexError(f"an ID cannot be negative, and one is {int(ids.min())}")
    return weight[ids]


def drawn_seed(generator: torch.Generator | None = None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**62, (), generator=generator, device=device))


def looked_up(
    lookup: Lookup,
    weights: Sequence[Weight],
    features: Sequence[int],
    factors: torch.Tensor | None = None,
    *,
    training: bool = True,
) -> torch.Tensor:
    """The values of a lookup that has so many features in each of those tables.

    Out of `training`, a fused update does not happen. An optimizer's does, as in PyTorch.
    """
    if fused := weights[0].table.fused:
        trains = training and all(weight.requires_grad for weight in weights)
        out = attached(
            lookup, [fused.watched_anchor()], fused.receive if trains else fused.drop, factors
        )
        if not trains and factors is None:
            lookup.release()
        return out

    def gradients(lookup: Lookup, grads: Array) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise StateError(
                "the gradient of rows in a store cannot be differentiated. With create_graph=True, "
                "ask for that of the module's output, and leave its weight out"
            )
        storage = weights[0].table.storage
        storage.unapplied.received = storage.named
        if storage.ranks:
            storage.ranks.unaveraged = True
        spans = pairwise(accumulate(features, initial=0))
        return [
            Gradient.of(weight.table, weight, weight.table.gradients([lookup.term(grads, *span)]))
            if weight.requires_grad
            else None
            for weight, span in zip(weights, spans, strict=True)
        ]

    return attached(lookup, weights, gradients, factors)
