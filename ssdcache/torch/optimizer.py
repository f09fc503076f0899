"""Gathers the gradients of a backward pass, and updates the rows with them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.cache import EmbeddingCache
from ssdcache.errors import InputError
from ssdcache.runtime.lookup import Lookup


@dataclass
class _Pass:
    gradients: dict[Lookup, Array] = field(default_factory=dict)
    trains: bool = False  # not so under `autograd.grad`, which is only a question


class FusedOptimizer(torch.optim.Optimizer):
    """What a learning-rate scheduler takes. Its one parameter is empty, and stands for the rows."""

    # So `GradScaler.step` calls `step` without looking for gradients, and sets `found_inf` for it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        cache: EmbeddingCache,
        anchor: torch.nn.Parameter,
        lr: float,
        on_backward: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        super().__init__([anchor], {"lr": lr})
        self._cache, self._on_backward, self._scaler = cache, on_backward, scaler
        self.waiting: dict[Lookup, Array] = {}
        # Only autograd holds a pass, so one that raises is forgotten and updates nothing.
        self._passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()
        self._watched: torch.Tensor | None = None

    def watch(self, anchor: torch.Tensor) -> None:
        """Before a lookup that trains. Moving a model to another device may replace its anchor."""
        if anchor is not self._watched:
            anchor.register_post_accumulate_grad_hook(self._reached)  # type: ignore[no-untyped-call]
            self._watched = anchor
            if hasattr(anchor, "_optimizer_classes"):
                warnings.warn(
                    "apply_optimizer_in_backward does not reach rows that are in a store; "
                    "give their module optimizer= and lr= instead",
                    stacklevel=2,
                )

    def receive(self, lookup: Lookup, grads: Array) -> None:
        """During a backward pass."""
        self._current_pass().gradients[lookup] = grads

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows with the gradients that wait, if any do."""
        if hasattr(self, "found_inf") and self._scaler is None:
            raise InputError("to step through a GradScaler, give it to the module as grad_scaler=")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.waiting = {}

    def _current_pass(self) -> _Pass:
        number = torch._C._current_graph_task_id()
        if (current := self._passes.get(number)) is None:
            current = self._passes[number] = _Pass()
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._end, current))
        return current

    def _reached(self, anchor: torch.Tensor) -> None:
        anchor.grad = None  # which keeps dense optimizers and clipping away from it
        self._current_pass().trains = True

    def _end(self, ended: _Pass) -> None:
        if not ended.trains:
            return
        scale = np.float32(self._scaler.get_scale() if self._scaler else 1)
        for lookup, grads in ended.gradients.items():
            # What has to wait is copied: its buffer may have become some parameter's `grad`.
            own = grads if self._on_backward and scale == 1 else grads / scale
            self.waiting[lookup] = self.waiting[lookup] + own if lookup in self.waiting else own
        if self._on_backward:
            self._update()

    def _update(self) -> None:
        """Like `GradScaler`, it skips an overflow."""
        self._opt_called = True  # or a scheduler would warn that it is stepped before its optimizer
        gradients, self.waiting = self.waiting, {}
        scaled = self._scaler is not None and self._scaler.is_enabled()
        if gradients and (not scaled or all(np.isfinite(g).all() for g in gradients.values())):
            self._cache.update(gradients, float(self.param_groups[0]["lr"]))
