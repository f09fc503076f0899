"""Joins a lookup to PyTorch's graph.

Rows and per-sample weights have a node each, so that autograd runs only the one that is asked for.
"""

from typing import Any

import torch

from ssdcache.errors import StateError
from ssdcache.runtime.lookup import Lookup
from ssdcache.torch.optimizer import FusedOptimizer
from ssdcache.torch.tensors import host_floats


def attached(
    lookup: Lookup,
    anchor: torch.Tensor,
    optimizer: FusedOptimizer | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """The lookup's values. Without an optimizer, the rows' gradients are dropped."""
    optimizer = optimizer if torch.is_grad_enabled() and anchor.requires_grad else None
    weighs = torch.is_grad_enabled() and weights is not None and weights.requires_grad
    if optimizer:
        optimizer.watch(anchor)
    out: torch.Tensor = _Rows.apply(anchor, lookup, optimizer)  # type: ignore[no-untyped-call]
    if weighs:
        out = _Weights.apply(out, weights, lookup)  # type: ignore[no-untyped-call]
    elif not optimizer:
        lookup.release()
    return out


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, lookup: Lookup, optimizer: FusedOptimizer | None
    ) -> torch.Tensor:
        ctx.lookup, ctx.optimizer = lookup if optimizer else None, optimizer
        ctx.anchor_grad = torch.empty_like(anchor)
        return torch.from_numpy(lookup.values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if ctx.optimizer:
            ctx.optimizer.receive(_saved_lookup(ctx), host_floats("a gradient", grad))
        return ctx.anchor_grad, None, None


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
