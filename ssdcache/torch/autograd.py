"""Joins a lookup to PyTorch's graph.

Rows and per-sample weights have a node each, so that autograd runs only the one that is asked for.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from ssdcache.arrays import Array
from ssdcache.errors import StateError
from ssdcache.runtime.lookup import Lookup
from ssdcache.torch.tensors import host_floats

# From a lookup and the gradient of its result, to the gradient of each parameter.
Backward = Callable[[Lookup, Array], Sequence[torch.Tensor | None]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(forward: _Function) -> _Function:
    """`torch.compile` runs it as it is, and compiles the model around it."""
    return cast(_Function, torch.compiler.disable(forward))  # type: ignore[no-untyped-call]


def attached(
    lookup: Lookup,
    parameters: Sequence[torch.Tensor],
    backward: Backward,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """The lookup's values."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise StateError("a trace cannot hold rows in a store; trace a module of export_weights()")
    out: torch.Tensor = _Rows.apply(lookup, backward, *parameters)  # type: ignore[no-untyped-call]
    if torch.is_grad_enabled() and weights is not None and weights.requires_grad:
        out = _Weights.apply(out, weights, lookup)  # type: ignore[no-untyped-call]
    elif not out.requires_grad:
        lookup.release()
    return out


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Lookup, backward: Backward, *_: torch.Tensor) -> torch.Tensor:
        ctx.lookup, ctx.gradients = lookup, backward
        return torch.from_numpy(lookup.values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.gradients(_saved_lookup(ctx), host_floats("a gradient", grad))


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, weights: torch.Tensor, lookup: Lookup) -> torch.Tensor:
        ctx.lookup, ctx.like = lookup, weights.new_empty(0)
        ctx.mark_dirty(out)  # or it would come back as a view, which refuses in-place operations
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        found = _saved_lookup(ctx).weight_gradients(host_floats("a gradient", grad))
        return grad, torch.from_numpy(found).to(ctx.like), None


def _saved_lookup(ctx: Any) -> Lookup:
    """It is freed as saved tensors are, so a loss that is kept does not keep its batch."""
    lookup: Lookup | None = ctx.lookup
    if lookup is None:
        raise StateError("to go backward through a lookup a second time, pass retain_graph=True")
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.lookup = None
    return lookup
