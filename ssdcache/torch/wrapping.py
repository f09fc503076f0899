"""Makes `DistributedDataParallel` pass the tables by, and has the ranks share them instead.

It offers no hook for that, so its constructor and its `forward` are wrapped. So is the broadcast
of a model's state, which Lightning calls by itself when it only evaluates.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.distributed import utils as distributed_utils
from torch.nn.parallel import DistributedDataParallel

from ssdcache import exits
from ssdcache.errors import InputError, StateError
from ssdcache.torch.autograd import eager
from ssdcache.torch.averaging import average
from ssdcache.torch.dividing import divide
from ssdcache.torch.fused import FusedOptimizer
from ssdcache.torch.gradient import Gradient, rows_of
from ssdcache.torch.link import Link
from ssdcache.torch.ranks import close_dropped
from ssdcache.torch.storage import ModuleStorage
from ssdcache.torch.weight import Weight

UNSUPPORTED = (
    "ranks can share rows in a store only under DistributedDataParallel around their module, and "
    "not under FSDP, DataParallel or replicate()"
)
_IGNORED, _STAND_IN, _HAS_TABLES = "_ddp_params_and_buffers_to_ignore", "_stand_in", "_has_tables"
_tables_of: weakref.WeakKeyDictionary[DistributedDataParallel, "_Tables"]
_tables_of = weakref.WeakKeyDictionary()


@cache
def share_under_wrappers() -> None:
    wrapper: Any = DistributedDataParallel
    construct, call = wrapper.__init__, wrapper.forward
    broadcast = distributed_utils._sync_module_states

    @wraps(construct)
    def __init__(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (ours := _parameters_to_share(module, getattr(module, _IGNORED, ()))):
            return construct(self, module, *args, **kwargs)
        with _hidden(module, ours):
            construct(self, module, *args, **kwargs)
        vars(self)[_HAS_TABLES] = set(ours)
        _tables_of[self] = _Tables(self)

    @wraps(call)
    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if _HAS_TABLES not in vars(self) or not torch.is_grad_enabled():
            return call(self, *inputs, **kwargs)
        tables = _begin(self)
        try:
            output = call(self, *inputs, **kwargs)
        finally:
            tables.end_call()
        tables.watch(output)
        return output

    @wraps(broadcast)
    def sync_module_states(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        module, group, _, source, ignored, *_ = given.values()
        if ours := _parameters_to_share(module, ignored):
            if source:
                raise InputError(UNSUPPORTED)
            _share(_modules(module, ours.values()), group)
            given["params_and_buffers_to_ignore"] = {*ignored, *ours}
        broadcast(**given)

    distributed_utils._sync_module_states = sync_module_states
    wrapper.__init__ = __init__
    wrapper.forward = torch.compiler.disable(forward, recursive=False)  # type: ignore[no-untyped-call]


@eager
def _begin(wrapper: Any) -> "_Tables":
    if wrapper not in _tables_of:  # it is a copy, with whole tables of its own
        _tables_of[wrapper] = _Tables(wrapper)
    _tables_of[wrapper].begin_call(wrapper)
    return _tables_of[wrapper]


class _Tables:
    """Those under one wrapper. Their gradients are averaged whenever the wrapper's are."""

    def __init__(self, wrapper: Any) -> None:
        names, group = vars(wrapper)[_HAS_TABLES], wrapper.process_group
        parameters = dict(wrapper.module.named_parameters())
        ours = {parameters[name]: name for name in sorted(names) if name in parameters}
        modules = _modules(wrapper.module, ours)
        self._fused: list[FusedOptimizer] = list(
            dict.fromkeys(m._fused for m in modules if m._fused)
        )
        self._weights: defaultdict[ModuleStorage, dict[str, Weight]] = defaultdict(dict)
        self._shared: list[Any] = [storage.ranks for storage in _share(modules, group)]
        self._calling: Any = None  # the wrapper, during its call
        self._due = self._reached = False
        self._ending: Callable[[], object] = lambda: None
        if group.size() == 1:
            return
        for weight, name in ours.items():
            if isinstance(weight, Weight) and weight.table.storage.ranks:
                self._weights[weight.table.storage][name] = weight
        for parameter in parameters.values():
            if parameter.requires_grad:
                hook = partial(_accumulated, weakref.ref(self))
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def begin_call(self, wrapper: Any) -> None:
        joining = wrapper._join_config
        if self._shared and joining.enable and not joining.throw_on_early_termination:
            raise StateError(
                "a rank that has joined cannot train its rows of a table. Give it empty batches "
                "instead, or join with throw_on_early_termination=True"
            )
        self._calling = wrapper
        self._expect_pass(wrapper)
        for ranks in self._shared:
            ranks.in_training_call = wrapper.module.training

    @eager
    def end_call(self) -> None:
        self._calling = None
        for ranks in self._shared:
            ranks.in_training_call = False

    @eager
    def watch(self, output: Any) -> None:
        """A parameter may get its gradient in a nested backward pass, which ends too early."""
        if not self._shared:
            return
        for tensor in torch.utils._pytree.tree_leaves(output):
            if torch.is_tensor(tensor) and tensor.grad_fn:
                tensor.register_hook(self.note_pass)  # type: ignore[no-untyped-call]

    def note_pass(self, _: object, reached: bool = False) -> None:
        if self._calling is not None:  # Lightning's manual optimization has its passes in the call
            self._due = False
            self._expect_pass(self._calling)
        # Only autograd holds the callback, so a pass that raises is forgotten.
        if self._due and not self._ending():
            self._ending, self._reached = weakref.ref(end := partial(self._end_pass)), False
            torch.autograd.Variable._execution_engine.queue_callback(end)
        self._reached |= reached

    def _expect_pass(self, wrapper: Any) -> None:
        self._due |= wrapper.require_backward_grad_sync
        for fused in self._fused:
            fused.accumulating = not wrapper.require_backward_grad_sync
        for ranks in self._shared:
            ranks.will_average = True

    def _end_pass(self) -> None:
        if not self._reached:  # as under `autograd.grad`
            return
        self._due = False
        for fused in self._fused:
            fused.average()
        for storage, weights in self._weights.items():
            assert storage.ranks
            found = {n: rows_of(w.table, w.grad) for n, w in weights.items() if w.grad is not None}
            dims = {name: weight.table.shape[1] for name, weight in weights.items()}
            for name, mean in average(storage.ranks, found, dims, False)[0].items():
                weights[name].grad = Gradient.of(weights[name].table, weights[name], mean)


def _accumulated(of: weakref.ref[_Tables], parameter: torch.Tensor) -> None:
    if tables := of():
        tables.note_pass(parameter, reached=True)


def _share(modules: list[Any], group: Any) -> list[ModuleStorage]:
    """Returns those that the group's ranks now share."""
    if group.size() == 1:
        return []
    storages = list(dict.fromkeys(m._storage for m in modules if not _is_replica(m._storage)))
    members = torch.distributed.get_process_group_ranks(group)
    if any(each.ranks and each.ranks.link.members != members for each in storages):
        raise InputError("other ranks already share this table; load its state dict into a new one")
    close_dropped()
    if new := [each for each in storages if not each.ranks]:
        divide(new, Link(group))
        for storage in new:
            storage.copies.refresh()
    for module in modules:
        exits.close_after(module.cache.engine, module)
    return storages


def _is_replica(storage: ModuleStorage) -> bool:
    """Every rank can read all of it."""
    return storage.cache.read_only and not storage.held


def _parameters_to_share(model: torch.nn.Module, ignored: Container[str]) -> dict[str, Any]:
    ours = {
        name: each
        for name, each in model.named_parameters(remove_duplicate=False)
        if (isinstance(each, Weight) or FusedOptimizer.MARK in vars(each)) and name not in ignored
    }
    held = {each for module in _modules(model, ours.values()) for each in module.parameters()}
    if not held.issuperset(ours.values()):
        raise InputError(UNSUPPORTED)
    return ours


def _modules(model: torch.nn.Module, parameters: Iterable[torch.Tensor]) -> list[Any]:
    """Those of ours that have any of the parameters."""
    wanted = set(parameters)
    return [
        each
        for each in model.modules()
        if isinstance(vars(each).get("_storage"), ModuleStorage)
        and not wanted.isdisjoint(each.parameters())
    ]


@contextmanager
def _hidden(module: Any, ours: dict[str, torch.nn.Parameter]) -> Iterator[None]:
    before = vars(module).get(_IGNORED)
    ignored = {*(before or ()), *ours}
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    # The wrapper spells the name of the root's own parameter in two ways.
    vars(module)[_IGNORED] = [*ignored, *(f".{name}" for name in ours)]
    if trained and trained.keys() <= ignored:  # it refuses a model with nothing to train
        device = next(iter(trained.values())).device
        module.register_parameter(_STAND_IN, torch.nn.Parameter(torch.zeros(1, device=device)))
    try:
        yield
    finally:
        module._parameters.pop(_STAND_IN, None)
        vars(module)[_IGNORED] = before
        if before is None:
            del vars(module)[_IGNORED]
