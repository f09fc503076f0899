"""Finds what a recording needs in a TorchRec model, sharded or not, without importing TorchRec."""

import sys
from collections.abc import Iterator
from typing import Any

from ssdcache.errors import InputError
from ssdcache.rows.optimizers import OPTIMIZERS

_BY_HAND = "give tables= and optimizer= in place of model="


def table_configs(model: Any) -> list[Any]:
    configs = []
    for module in _collections(model):
        for name, sharding in getattr(module, "module_sharding_plan", {}).items():
            if sharding.sharding_type == "data_parallel":
                raise InputError(
                    f"the table {name!r} is data-parallel, which is not modelled. To leave it out, "
                    f"or to size it as a sharded table, {_BY_HAND}"
                )
        configs += _configs(module)
    if not configs:
        raise InputError(
            f"the model has no EmbeddingBagCollection or EmbeddingCollection; {_BY_HAND}"
        )
    return configs


def optimizer_of(model: Any) -> str | None:
    """None where no table has one yet, as before the model is sharded."""
    found = {name for module in _collections(model) for name in _fbgemm_optimizers(module)}
    names = {spec.fbgemm_name: spec.name for spec in OPTIMIZERS.values()}
    if len(found) > 1 or found - names.keys():
        raise InputError(
            f"the tables are trained by {' and '.join(sorted(found))}, and a recording has one of "
            f"{', '.join(OPTIMIZERS)}. Give the one with the nearest size of state as optimizer="
        )
    return next((names[name] for name in found), None)


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _collections(model: Any) -> Iterator[Any]:
    if not hasattr(model, "modules"):
        raise InputError(f"model= takes a PyTorch module, not {type(model).__name__}")
    for module in model.modules():
        if "ManagedCollision" in (kind := type(module).__name__):
            raise InputError(
                f"managed collision ({kind}) is not modelled: its tables are looked up with other "
                f"IDs than a batch has. Record the remapped IDs, and {_BY_HAND}"
            )
        if _configs(module):
            yield module


def _configs(module: Any) -> list[Any]:
    own = vars(module)
    return list(own.get("_embedding_bag_configs") or own.get("_embedding_configs") or ())


def _fbgemm_optimizers(module: Any) -> Iterator[str]:
    for lookup in vars(module).get("_lookups", ()):
        for kernel in getattr(lookup, "_emb_modules", ()):
            if optimizer := getattr(kernel.emb_module, "optimizer", None):
                yield optimizer.name
    if "_lookups" not in vars(module):
        for parameter in module.parameters():
            yield from map(_fbgemm_name, getattr(parameter, "_optimizer_classes", ()))


def _fbgemm_name(optimizer: type) -> str:
    """Of a class that was given to `apply_optimizer_in_backward`."""
    spelled = {spec.name.replace("_", ""): spec.fbgemm_name for spec in OPTIMIZERS.values()}
    return spelled.get(optimizer.__name__.lower(), optimizer.__name__)
