"""In place of `torch.nn.EmbeddingBag` and `torch.nn.Embedding`."""

import os
from typing import Any, Self, Unpack

import numpy as np
import torch

from ssdcache.arrays import Array, as_offsets
from ssdcache.batches import TableConfig
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.torch.module import CachedModule, eager
from ssdcache.torch.options import DTYPES, ModuleOptions, row_dtype
from ssdcache.torch.tables import Ids
from ssdcache.torch.tensors import host_integers
from ssdcache.torch.weights import export_tables, import_tables, zero_unless_stored

_NAME = "embedding"  # of the table, and of its feature
# PyTorch's arguments that can have one value only.
_FIXED = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": True}


class _OneTable(CachedModule):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        pooling: str,
        padding_idx: int | None,
        fixed: tuple[object, ...],
        path: str | os.PathLike[str],
        device: torch.device | str | None,
        dtype: torch.dtype | str | None,
        options: ModuleOptions,
    ) -> None:
        for (name, only), value in zip(_FIXED.items(), fixed, strict=True):
            if value != only:
                raise InputError(f"{name}={value!r} is not supported, only {name}={only}")
        height = whole_number("num_embeddings", num_embeddings, 1)
        dim = whole_number("embedding_dim", embedding_dim, 1)
        if padding_idx is not None:
            padding_idx = whole_number("padding_idx", padding_idx, -height, height - 1) % height
        table = TableConfig(_NAME, [_NAME], height, dim, row_dtype(dtype, path), pooling)
        super().__init__([table], (), path, device, dtype, options)
        self.num_embeddings, self.embedding_dim, self.padding_idx = height, dim, padding_idx
        vars(self).update(_FIXED)  # PyTorch's modules have them as attributes
        if padding_idx is not None:
            zero_unless_stored(self.cache, padding_idx)

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool | None = None, **keywords: Any) -> Self:
        """Stream a tensor, an array or a memory map into the store at `path`.

        The rows are frozen, as in PyTorch, unless `freeze=False`, `optimizer` or `lr` is given.
        """
        shape = tuple(getattr(embeddings, "shape", ()))
        if len(shape) != 2 or "float" not in str(getattr(embeddings, "dtype", "")):
            raise InputError("from_pretrained needs a two-dimensional tensor or array of floats")
        if torch.is_tensor(embeddings) and embeddings.dtype in DTYPES:
            keywords.setdefault("dtype", embeddings.dtype)
        module = cls(*shape, **keywords)
        try:
            if module.cache.trained:
                raise InputError(
                    f"{module.cache.folder} holds trained rows. To go on with them, open it with "
                    f"{cls.__name__}(); to start again, choose another path"
                )
            import_tables(module.cache, {_NAME: embeddings})
        except BaseException:
            module.cache.abandon()
            raise
        if freeze is None:
            freeze = "optimizer" not in keywords and "lr" not in keywords
        return module.requires_grad_(not freeze)

    def export_weights(self, out: Any = None) -> Any:
        """The whole table, as a new float32 tensor or in `out`, which may be a memory map."""
        return export_tables(self.cache, None if out is None else {_NAME: out})[_NAME]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "the rows are in a store, so there is no `weight`; "
                "use export_weights(), from_pretrained() or init_range="
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, path={str(self.cache.folder)!r}, "
            f"cache_rows={self.cache.cache_rows}"
        )

    def _weight_keys(self) -> dict[str, str]:
        return {_NAME: "weight"}


class Embedding(_OneTable):
    """`torch.nn.Embedding`, with its rows in the store at `path`. `backward` updates them."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        *,
        path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        fixed = max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(
            num_embeddings, embedding_dim, "none", padding_idx, fixed, path, device, dtype, options
        )

    @eager
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        out = self._look_up(self._ids(input), None, None, input.device)
        if self.padding_idx is not None and out.requires_grad:
            out = torch.where(input.reshape(-1, 1) == self.padding_idx, out.detach(), out)
        return out.view(*input.shape, self.embedding_dim)

    def _ids(self, inputs: Any) -> Ids:
        return {_NAME: host_integers("input", inputs).reshape(-1)}


class EmbeddingBag(_OneTable):
    """`torch.nn.EmbeddingBag`, with its rows in the store at `path`. `backward` updates them."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        if mode == "max":
            raise InputError("mode='max' is not supported, only 'sum' and 'mean'")
        mode = one_of("mode", mode, ("sum", "mean"))
        fixed = max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(
            num_embeddings, embedding_dim, mode, padding_idx, fixed, path, device, dtype, options
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @eager
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        ids = host_integers("input", input)
        bounds, weights = self._bounds(ids, offsets), per_sample_weights
        if weights is not None:
            if not torch.is_tensor(weights) or weights.shape != input.shape or self.mode != "sum":
                raise InputError(
                    "per_sample_weights needs mode='sum', and a tensor of the input's shape"
                )
            weights = weights.reshape(-1)
        ids = ids.reshape(-1)
        if self.padding_idx is not None:
            kept = np.flatnonzero(ids != self.padding_idx)
            ids, bounds = ids[kept], np.searchsorted(kept, bounds)
            weights = None if weights is None else weights[torch.from_numpy(kept)]
        return self._look_up({_NAME: ids}, bounds, weights, input.device)

    def _ids(self, inputs: Any) -> Ids:
        ids = host_integers("input", inputs).reshape(-1)
        return {_NAME: ids if self.padding_idx is None else ids[ids != self.padding_idx]}

    def _bounds(self, ids: Array, offsets: torch.Tensor | None) -> Array:
        """Where each bag starts, and where the last ends."""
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
        if bounds[-1] != len(ids):
            raise InputError(
                f"with include_last_offset, the last offset must be the input's length, {len(ids)}"
            )
        return as_offsets(bounds, len(ids))
