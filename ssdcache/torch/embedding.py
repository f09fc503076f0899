"""In place of `torch.nn.EmbeddingBag` and `torch.nn.Embedding`."""

import inspect
import os
from typing import Any, Self, Unpack

import numpy as np
import torch

from ssdcache.arrays import Array, as_offsets
from ssdcache.batches import TableConfig
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.rows.regions import Region, checked_range, normal
from ssdcache.torch.autograd import eager
from ssdcache.torch.module import CachedModule
from ssdcache.torch.options import DTYPES, ModuleOptions, output_like, row_dtype
from ssdcache.torch.table import ModuleTable
from ssdcache.torch.table_cache import Ids
from ssdcache.torch.tensors import host_floats, host_integers
from ssdcache.torch.transfer import export_tables, import_tables, new_tables
from ssdcache.torch.weight import Weight, looked_up
from ssdcache.torch.wrapping import UNSUPPORTED

_NAME = "embedding"  # of the table, and of its feature
_Device = torch.device | str | None
_Dtype = torch.dtype | str | None
_Path = str | os.PathLike[str] | None


class _OneTable(CachedModule):
    weight: Any
    num_embeddings: int
    embedding_dim: int
    _table: ModuleTable
    reset_parameters: Any
    padding_idx: int | None
    _in_collection = False

    def _create(
        self,
        shape: tuple[int, int],
        pooling: str,
        arguments: dict[str, Any],
        pretrained: Any,
        path: _Path,
        device: _Device,
        dtype: _Dtype,
        options: ModuleOptions,
    ) -> None:
        """`arguments` are those of PyTorch's that become attributes."""
        torch.nn.Module.__init__(self)
        for name, only in (("max_norm", None), ("scale_grad_by_freq", False)):
            if arguments[name] != only:
                raise InputError(f"{name}={arguments[name]!r} is not supported, only {name}={only}")
        height = whole_number("num_embeddings", shape[0], 1)
        dim = whole_number("embedding_dim", shape[1], 1)
        if (padding := arguments["padding_idx"]) is not None:
            padding = whole_number("padding_idx", padding, -height, height - 1) % height
        if pretrained is not None:
            _check_pretrained(pretrained, (height, dim))
            if dtype is None and torch.is_tensor(pretrained) and pretrained.dtype in DTYPES:
                dtype = pretrained.dtype
            device = pretrained.device if device is None and torch.is_tensor(pretrained) else device
        if isinstance(pretrained, Weight) and not (path or options or pretrained.table.fused):
            self._storage, self._fused = pretrained.table.storage, None  # shared, as in PyTorch
            weight = Weight.parameter(pretrained.table, pretrained, True)
            return self._hold(weight, arguments | {"padding_idx": padding})
        given = options.get("init_range")
        law = normal(0, 1) if given is None else Region(0, *checked_range("init_range", given))
        table = TableConfig(_NAME, [_NAME], height, dim, row_dtype(dtype, path), pooling)
        [weight] = self._open([table], [law], path, output_like(device, dtype), options)
        self._hold(weight, arguments | {"padding_idx": padding})
        try:
            self._fill(pretrained)
        except BaseException:
            self.cache.abandon()
            raise

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool | None = None, *args: Any, **keywords: Any
    ) -> Self:
        """Stream in a tensor, an array or a memory map. A fused update is not frozen by default."""
        _check_pretrained(embeddings, None)
        _, _, *names = inspect.signature(super().from_pretrained).parameters  # type: ignore[misc]
        given = dict(zip(names, args, strict=False))
        module = cls(*embeddings.shape, _weight=embeddings, **given, **keywords)
        return module.requires_grad_(bool(module._fused) if freeze is None else not freeze)

    def export_weights(self, out: Any = None) -> Any:
        """The whole table, as a new float32 tensor or in `out`, which may be a memory map."""
        name = self._table.name
        outs = new_tables(self.cache, [name]) if out is None else {name: out}
        return export_tables(self._storage, outs)[name]

    def extra_repr(self) -> str:
        place = f", path={str(self.cache.folder)!r}" if self._storage.named else ""
        return f"{super().extra_repr()}{place}, cache_rows={self.cache.cache_rows}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or not isinstance(value, torch.nn.Parameter):
            return super().__setattr__(name, value)
        if type(value).__name__ == "DTensor":
            raise InputError(UNSUPPORTED)
        if isinstance(value, Weight) and not (self._fused or value.table.fused):
            if value.table is not self._table and (self._storage.named or self._in_collection):
                raise InputError("a named store or a collection cannot take another table's weight")
            self._table, self._storage = value.table, value.table.storage
            return super().__setattr__(name, value)
        weight = Weight.parameter(self._table, value, value.requires_grad)
        if value.shape == weight.shape and isinstance(self._parameters.get(name), Weight):
            # From here on, whoever still holds the old parameter holds an alias of the old rows.
            self._table.aliases[id(self._parameters[name])] = self._parameters[name]
            self._parameters[name] = None
        weight.data = value.detach()
        if self._fused:
            vars(self)["weight"] = weight
        else:
            # It becomes the table's weight, for whoever else holds it: an optimizer, a tied layer.
            torch.utils.swap_tensors(value, weight)  # type: ignore[no-untyped-call]
            super().__setattr__(name, value)

    def _hold(self, weight: Weight, attributes: dict[str, Any]) -> None:
        self._table = weight.table
        self.num_embeddings, self.embedding_dim = weight.table.shape
        vars(self).update(attributes)
        if self._fused:
            vars(self)["weight"] = weight
        else:
            self.register_parameter("weight", weight)  # type: ignore[arg-type]

    def _fill(self, pretrained: Any) -> None:
        if pretrained is not None:
            if self.cache.trained:
                raise InputError(
                    f"{self.cache.folder} holds trained rows. To go on with them, open it with "
                    f"{type(self).__name__}(); to start again, choose another path"
                )
            import_tables(self._storage, {_NAME: pretrained})
        elif self.is_new and type(self).reset_parameters not in _OWN_RESETS:
            self.reset_parameters()
        elif self.is_new and self.padding_idx is not None:
            self.cache.import_rows([self.padding_idx], np.zeros((1, self.embedding_dim)))

    def _tables(self) -> dict[str, ModuleTable]:
        weight = self._own_weight()
        return {} if weight is None else {"weight": weight.table}

    def _look_up(
        self,
        weight: Weight,
        ids: Array,
        offsets: Array | None,
        factors: torch.Tensor | None,
        device: torch.device,
    ) -> torch.Tensor:
        table, pooling = weight.table, getattr(self, "mode", "sum")
        scales = None if factors is None else host_floats("per-sample weights", factors)
        table.storage.begin_call()
        config = table.storage.cache.tables.get(_NAME)
        if config and not self._in_collection and (config.pooling == "mean") == (pooling == "mean"):
            lookup = table.storage.rows.lookup_features({_NAME: ids}, offsets, scales)
        else:
            lookup = table.look_up(ids, offsets, scales, pooling)
        out = looked_up(lookup, [weight], [1], factors, training=self.training)
        return out.to(device, weight.dtype)


class Embedding(_OneTable, torch.nn.Embedding):
    """`torch.nn.Embedding`, with its rows in a store. docs/pytorch.md has its keywords."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: _Device = None,
        dtype: _Dtype = None,
        *,
        path: _Path = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        arguments = {
            "padding_idx": padding_idx,
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "sparse": sparse,
        }
        shape = num_embeddings, embedding_dim
        self._create(shape, "none", arguments, _weight, path, device, dtype, options)
        if _freeze:
            self.requires_grad_(False)

    @eager
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(weight := self.weight, Weight):  # it was computed, as by pruning
            return super().forward(input)
        out = self._look_up(weight, self._ids(input)[_NAME], None, None, input.device)
        if self.padding_idx is not None and out.requires_grad:
            out = torch.where(input.reshape(-1, 1) == self.padding_idx, out.detach(), out)
        return out.view(*input.shape, self.embedding_dim)

    def _ids(self, inputs: Any) -> Ids:
        return {_NAME: host_integers("input", inputs).reshape(-1)}


class EmbeddingBag(_OneTable, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with its rows in a store. docs/pytorch.md has its keywords."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: _Device = None,
        dtype: _Dtype = None,
        *,
        path: _Path = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        if mode == "max":
            raise InputError("mode='max' is not supported, only 'sum' and 'mean'")
        arguments = {
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "mode": one_of("mode", mode, ("sum", "mean")),
            "sparse": sparse,
            "include_last_offset": include_last_offset,
            "padding_idx": padding_idx,
        }
        shape, pooling = (num_embeddings, embedding_dim), str(arguments["mode"])
        self._create(shape, pooling, arguments, _weight, path, device, dtype, options)

    @classmethod
    def of_collection(cls, weight: Weight, mode: str) -> Self:
        """One of its `embedding_bags`."""
        bag = cls.__new__(cls)
        torch.nn.Module.__init__(bag)
        bag._storage, bag._fused = weight.table.storage, weight.table.fused
        bag._in_collection = True
        fixed = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
        bag._hold(weight, fixed | {"mode": mode, "include_last_offset": True, "padding_idx": None})
        return bag

    @eager
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if not isinstance(weight := self.weight, Weight):  # it was computed, as by pruning
            return super().forward(input, offsets, per_sample_weights)
        ids = host_integers("input", input)
        bounds, factors = self._bounds(ids, offsets), per_sample_weights
        if factors is not None:
            if not torch.is_tensor(factors) or factors.shape != input.shape or self.mode != "sum":
                raise InputError(
                    "per_sample_weights needs mode='sum', and a tensor of the input's shape"
                )
            factors = factors.reshape(-1)[: bounds[-1]]
        ids = ids.reshape(-1)[: bounds[-1]]
        if self.padding_idx is not None:
            kept = np.flatnonzero(ids != self.padding_idx)
            ids, bounds = ids[kept], np.searchsorted(kept, bounds)
            factors = None if factors is None else factors[torch.from_numpy(kept)]
        return self._look_up(weight, ids, bounds, factors, input.device)

    def _ids(self, inputs: Any) -> Ids:
        ids = host_integers("input", inputs).reshape(-1)
        return {_NAME: ids if self.padding_idx is None else ids[ids != self.padding_idx]}

    def _bounds(self, ids: Array, offsets: torch.Tensor | None) -> Array:
        """Where each bag starts, and where the last ends. IDs after that are in no bag."""
        if ids.ndim != (2 if offsets is None else 1):
            raise InputError(
                "input must have one dimension with offsets, or two without; "
                f"it has {ids.ndim}, {'without' if offsets is None else 'with'} offsets"
            )
        if offsets is None:
            return np.arange(len(ids) + 1) * int(ids.shape[1])
        starts = host_integers("offsets", offsets)
        if starts.ndim != 1:
            raise InputError(f"offsets must have one dimension, not the shape {starts.shape}")
        bounds = starts if self.include_last_offset else np.append(starts, len(ids))
        if not len(bounds) or bounds[0] != 0 or bounds.max() > len(ids):
            raise InputError(f"offsets must start at 0, and not pass the input's end ({len(ids)})")
        return as_offsets(bounds, int(bounds[-1]))


_OWN_RESETS = torch.nn.Embedding.reset_parameters, torch.nn.EmbeddingBag.reset_parameters


def _check_pretrained(embeddings: Any, shape: tuple[int, int] | None) -> None:
    found = tuple(getattr(embeddings, "shape", ()))
    if len(found) != 2 or "float" not in str(getattr(embeddings, "dtype", "")):
        raise InputError("pretrained weights must be a two-dimensional tensor or array of floats")
    if shape and found != shape:
        raise InputError(f"_weight has the shape {found}, and the table {shape}")
