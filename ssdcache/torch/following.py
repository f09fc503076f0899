"""Makes rows follow the optimizer that holds their weight, through PyTorch's hooks around steps.

The weight's gradient is hidden while the optimizer steps, so that it passes the weight by.
Afterwards the same update is applied to the rows that have a gradient.
"""

import inspect
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ssdcache.errors import InputError
from ssdcache.rows.optimizers import STORED_OPTIMIZERS
from ssdcache.rows.updating import Update
from ssdcache.runtime.lookup import Term, apply_terms, keys_of
from ssdcache.torch.autograd import eager
from ssdcache.torch.averaging import SharedGradients
from ssdcache.torch.gradient import rows_of
from ssdcache.torch.optimizer_state import steps_of
from ssdcache.torch.storage import ModuleStorage
from ssdcache.torch.weight import Weight

_KNOWN = SGD, Adagrad, SparseAdam, Adam, AdamW
_Group = dict[str, Any]


class _Stepped(NamedTuple):
    weight: Weight
    group: _Group
    gradient: torch.Tensor


class _Rule(NamedTuple):
    """One step of an optimizer, in the library's terms."""

    kind: str
    lr: float
    constants: tuple[Any, ...] = ()
    l2: float = 0.0
    kept: float = 1.0  # of the rows that have a gradient
    all_kept: float = 1.0  # of every row
    lazy: bool = False  # PyTorch would move the other rows too


_hidden: weakref.WeakKeyDictionary[Optimizer, list[_Stepped]] = weakref.WeakKeyDictionary()


@cache
def follow_optimizers() -> None:
    register_optimizer_step_pre_hook(eager(_before_step))
    register_optimizer_step_post_hook(eager(_after_step))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    held = [
        (parameter, group)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if isinstance(parameter, Weight)
        and (parameter.requires_grad or parameter.grad is not None)
        and not parameter.table.fused
    ]
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer" and any(
        weight.table.storage.ranks for weight, _ in held
    ):
        raise InputError(
            "ranks already divide a table's rows and their state; leave its weight out of "
            "ZeroRedundancyOptimizer, and give that to an optimizer of its own"
        )
    if not held or _wraps_another(vars(optimizer)):
        return None
    for _, group in held:
        _rule(optimizer, group, 1)  # it may refuse, and nothing has changed yet

    def hide() -> None:
        stepped = [
            _Stepped(weight, g, weight.grad) for weight, g in held if weight.grad is not None
        ]
        for each in stepped:
            if isinstance(rows := getattr(each.gradient, "rows", None), SharedGradients):
                rows.require_averaged()
        _hidden[optimizer] = stepped
        for each in stepped:
            each.weight.grad = None

    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        hide()
        return None

    def closure_and_hide() -> Any:
        loss = closure()
        hide()
        return loss

    if len(args) > 1:
        return (optimizer, closure_and_hide, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_and_hide}


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    by_storage: defaultdict[ModuleStorage, list[_Stepped]] = defaultdict(list)
    for each in _hidden.pop(optimizer, ()):
        each.weight.grad = each.gradient
        by_storage[each.weight.table.storage].append(each)
    # `GradScaler` leaves both the skipping and the unscaling to an optimizer with `fused=True`.
    if not by_storage or getattr(optimizer, "found_inf", False):
        return
    scale, lazy = getattr(optimizer, "grad_scale", None), []
    for storage, stepped in by_storage.items():
        if scale is not None:
            for each in stepped:
                each.gradient.div_(scale)
        with storage.stepping(), storage.cache.engine.lock():
            if _step(optimizer, storage, stepped) and not storage.states.warned_of_lazy_updates:
                lazy.append(storage.states)
    for states in lazy:
        states.warned_of_lazy_updates = True
    if lazy:
        warnings.warn(
            f"{type(optimizer).__name__} moves only the rows that a step used, where PyTorch's "
            "momentum or weight decay would move every row of the table in every step",
            stacklevel=3,
        )


def _step(optimizer: Optimizer, storage: ModuleStorage, stepped: list[_Stepped]) -> bool:
    """Returns whether the update was lazy."""
    storage.begin_call()
    storage.unapplied.stepped = True
    counts = [steps_of(optimizer.state.get(each.weight, {})) + 1 for each in stepped]
    rules = [_rule(optimizer, each.group, n) for each, n in zip(stepped, counts, strict=True)]
    stateful = [
        each.weight for each, rule in zip(stepped, rules, strict=True) if rule.kind != "sgd"
    ]
    if stateful:
        kind = next(rule.kind for rule in rules if rule.kind != "sgd")
        states = {weight.table.name: optimizer.state[weight] for weight in stateful}
        storage.states.adopt(optimizer, states, kind)
    for each, rule in zip(stepped, rules, strict=True):
        if rule.all_kept != 1:
            each.weight.table.multiply(rule.all_kept)

    # Tables that move alike take one pass over the rows.
    alike: defaultdict[tuple[_Rule, int, float], list[Term]] = defaultdict(list)
    for (weight, group, gradient), rule, count in zip(stepped, rules, counts, strict=True):
        rows = rows_of(weight.table, gradient)
        rows = rows.times(-1) if group.get("maximize") else rows
        alike[rule, count, weight.table.region.scale] += rows.terms_to_apply()
    lookups = [lookup for terms in alike.values() for lookup, _ in terms]
    with storage.copies.changing(lambda: keys_of(lookups)):
        for (rule, count, scale), terms in alike.items():
            own = STORED_OPTIMIZERS[rule.kind].rule(rule.lr / scale, count, *rule.constants)
            apply_terms(storage.cache.engine, terms, Update(own, rule.l2 * scale, rule.kept))
        for lookup in lookups:
            lookup.release()
    for weight in stateful:
        count = steps_of(optimizer.state[weight]) + 1
        optimizer.state[weight]["step"] = torch.tensor(count, dtype=torch.float64, device="cpu")
        weight.table.change_region(steps=count)
    return any(rule.lazy for rule in rules)


def _rule(optimizer: Optimizer, group: _Group, step: int) -> _Rule:
    kind = _known_kind(type(optimizer))
    lr, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    if group.get("amsgrad") or group.get("differentiable"):
        option = "amsgrad" if group.get("amsgrad") else "differentiable"
        raise InputError(f"rows in a store cannot follow {option}=True; leave it off for them")
    if kind is SGD and not group["momentum"]:
        return _Rule("sgd", lr, all_kept=1 - lr * decay)
    if kind is SGD:
        momentum = float(group["momentum"]), float(group["dampening"]), bool(group["nesterov"])
        return _Rule("momentum", lr, momentum, l2=decay, lazy=True)
    if kind is Adagrad:
        constants = float(group["eps"]), float(optimizer.defaults["initial_accumulator_value"])
        lr /= 1 + (step - 1) * group["lr_decay"]
        return _Rule("adagrad", lr, constants, l2=decay, lazy=decay > 0)
    (beta_1, beta_2), epsilon = map(float, group["betas"]), float(group["eps"])
    if kind is SparseAdam:
        return _Rule("adam", lr, (beta_1, beta_2, epsilon))
    # Adam adds its epsilon after the correction of the bias, and SparseAdam before.
    rule = _Rule("adam", lr, (beta_1, beta_2, epsilon * math.sqrt(1 - beta_2**step)), lazy=True)
    if kind is AdamW or group.get("decoupled_weight_decay"):
        return rule._replace(kept=1 - lr * decay)
    return rule._replace(l2=decay)


def _known_kind(kind: type[Optimizer]) -> type[Optimizer]:
    """A subclass counts as its base, unless it steps in a way of its own."""
    for base in kind.__mro__:
        if base in _KNOWN and inspect.unwrap(kind.step) is inspect.unwrap(base.step):
            return base
    raise InputError(
        f"rows in a store cannot follow {kind.__name__}. Leave the table's weight out of it, and "
        f"give that to one of {', '.join(known.__name__ for known in _KNOWN)}"
    )


def _wraps_another(value: Any, depth: int = 3) -> bool:
    """Then that one's step calls the hooks too."""
    if isinstance(value, Optimizer):
        return True
    if not depth or type(value) not in (dict, list, tuple):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return any(_wraps_another(each, depth - 1) for each in inner)
