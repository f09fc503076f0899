"""The fused update: gathers the gradients of a backward pass, and updates the rows with them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.errors import InputError, StateError
from ssdcache.runtime.lookup import Lookup, keys_of
from ssdcache.torch.averaging import NOT_AVERAGED, SharedGradients, average
from ssdcache.torch.remote import RemoteLookup
from ssdcache.torch.storage import ModuleStorage


@dataclass
class _Pass:
    gradients: dict[Lookup, Array] = field(default_factory=dict)
    trains: bool = False  # not so under `autograd.grad`, which is only a question


@dataclass(eq=False)
class _ScaledPass:
    scaler: torch.amp.GradScaler


# The backward passes under way that began at a scaled loss. Others may be nested in them.
_scaled_passes: WeakSet[_ScaledPass] = WeakSet()


def note_scaler(scaler: torch.amp.GradScaler) -> None:
    """At the start of a backward pass. Autograd holds the note until its last callback has run."""
    _scaled_passes.add(note := _ScaledPass(scaler))
    torch.autograd.Variable._execution_engine.queue_callback(lambda: note)  # type: ignore[arg-type]


class FusedOptimizer(torch.optim.Optimizer):
    """What a learning-rate scheduler takes. Its one parameter is empty, and stands for the rows."""

    # So `GradScaler.step` calls `step` without looking for gradients, and sets `found_inf` for it.
    _step_supports_amp_scaling = True
    MARK = "stands_for_rows"  # an attribute of the parameter
    accumulating = False  # under a wrapper's `no_sync`
    waiting: dict[Lookup, Array]
    _means: dict[str, SharedGradients]  # by table: what waits, once ranks have averaged it
    _watched: torch.Tensor | None

    def __init__(
        self,
        storage: ModuleStorage,
        anchor: torch.nn.Parameter,
        lr: float,
        on_backward: bool,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        super().__init__([anchor], {"lr": lr})
        self.take_anchor(anchor)
        self._storage, self._on_backward, self._scaler = storage, on_backward, scaler
        self._start_afresh()

    def __getstate__(self) -> dict[str, Any]:
        kept = "anchor", "_storage", "_on_backward", "_scaler"
        return super().__getstate__() | {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "anchor" in state:  # and not from `load_state_dict`
            self.take_anchor(self.anchor)
            self._start_afresh()

    def take_anchor(self, anchor: torch.nn.Parameter) -> None:
        """Moving a model to another device may replace it."""
        self.anchor, vars(anchor)[self.MARK] = anchor, True

    def watched_anchor(self) -> torch.Tensor:
        """For a lookup that trains."""
        anchor = self.anchor
        if anchor.requires_grad and anchor is not self._watched:
            anchor.register_post_accumulate_grad_hook(self._reached)  # type: ignore[no-untyped-call]
            self._watched = anchor
            if hasattr(anchor, "_optimizer_classes"):
                warnings.warn(
                    "apply_optimizer_in_backward does not reach rows that are in a store; "
                    "give their module optimizer= and lr= instead",
                    stacklevel=2,
                )
        return anchor

    def receive(self, lookup: Lookup, grads: Array) -> list[torch.Tensor]:
        """During a backward pass. Returns the anchor's gradient."""
        self._current_pass().gradients[lookup] = grads
        return [torch.empty_like(self.anchor)]

    def drop(self, lookup: Lookup, grads: Array) -> list[torch.Tensor]:
        return [torch.empty_like(self.anchor)]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows with the gradients that wait, if any do."""
        if hasattr(self, "found_inf") and (self.waiting or self._means) and not self._scaled:
            raise InputError("to step through a GradScaler, give it to the module as grad_scaler=")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.waiting, self._scaled, self._storage.unapplied.waiting = {}, False, False
        self._means = {}

    def average(self) -> None:
        """Over the ranks, at the end of a backward pass."""
        if not (ranks := self._storage.ranks):
            return
        for each in list(self._passes.values()):
            self._end(each)
        dims = {name: table.dim for name, table in ranks.cache.tables.items()}
        for lookup, grads in self.waiting.items():
            for name, term in cast(RemoteLookup, lookup).terms(grads).items():
                total = self._means.setdefault(name, SharedGradients(ranks, dims[name]))
                total.add(SharedGradients(ranks, dims[name], [term]))
        self.waiting = {}
        self._means, self._scaled = average(ranks, self._means, dims, self._scaled)
        if self._on_backward:
            self._update()

    def _start_afresh(self) -> None:
        self.waiting, self._means = {}, {}
        self._scaled = False  # the waiting gradients were, and so may have overflowed
        # Only autograd holds a pass, so one that raises is forgotten and updates nothing.
        self._passes: WeakValueDictionary[int, _Pass] = WeakValueDictionary()
        self._watched = None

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
        ended.trains, ranks = False, self._storage.ranks
        if ranks and not ranks.will_average:
            raise StateError(NOT_AVERAGED)
        at_once = self._on_backward and not (ranks or self.accumulating)
        scaler = self._scaler or next((each.scaler for each in _scaled_passes), None)
        scale = np.float32(scaler.get_scale() if scaler else 1)
        self._scaled |= scaler is not None and scaler.is_enabled()
        for lookup, grads in ended.gradients.items():
            # What has to wait is copied: its buffer may have become some parameter's `grad`.
            own = grads if at_once and scale == 1 else grads / scale
            self.waiting[lookup] = self.waiting[lookup] + own if lookup in self.waiting else own
        if at_once:
            self._update()
        else:
            self._storage.unapplied.waiting = True

    def _update(self) -> None:
        """Like `GradScaler`, it skips an overflow."""
        self._opt_called = True  # or a scheduler would warn that it is stepped before its optimizer
        gradients, means, scaled = self.waiting, self._means.values(), self._scaled
        if gradients and self._storage.ranks:
            raise StateError(NOT_AVERAGED)
        self.zero_grad()
        if means and (not scaled or all(mean.finite() for mean in means)):
            gradients = dict(term for mean in means for term in mean.terms_to_apply())
        if gradients and (not scaled or all(np.isfinite(g).all() for g in gradients.values())):
            with (
                self._storage.stepping(),
                self._storage.copies.changing(lambda: keys_of(gradients)),
            ):
                self._storage.cache.update(gradients, float(self.param_groups[0]["lr"]))
