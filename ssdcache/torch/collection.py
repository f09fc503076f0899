"""In place of TorchRec's `EmbeddingBagCollection`."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import torch

from ssdcache.batches import Recorded, TableConfig, copy_batch, describe_tables
from ssdcache.errors import InputError
from ssdcache.rows.regions import checked_range
from ssdcache.rows.shape import ELEMENT_BYTES
from ssdcache.torch.module import CachedModule, eager
from ssdcache.torch.options import ModuleOptions, row_dtype
from ssdcache.torch.tables import Ids
from ssdcache.torch.weights import export_tables, import_tables

# Fields of a table's config that must be left unset.
_UNSUPPORTED = (
    "num_embeddings_post_pruning",
    "input_dim",
    "total_num_buckets",
    "use_virtual_table",
    "virtual_table_eviction_policy",
    "enable_embedding_update",
    "stash_weights",
)


class EmbeddingBagCollection(CachedModule):
    """TorchRec's collection, with the rows of all its tables in the one store at `path`.

    `dtype` and `init_range`, if given, replace what the tables' configs say.
    """

    def __init__(
        self,
        tables: Iterable[Any],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        path: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        from torchrec import KeyedTensor  # only this module needs TorchRec

        configs = list(tables)
        described = describe_tables(configs)
        if not described:
            raise InputError("a collection needs at least one table")
        for config, table in zip(configs, described, strict=True):
            _check_supported(config, table, is_weighted)
        held_as = _common_dtype(described) if dtype is None else row_dtype(dtype, path)
        ranges = [_init_range(config, options.get("init_range")) for config in configs]
        held = [table._replace(dtype=held_as) for table in described]
        super().__init__(held, ranges, path, device, dtype, options)
        for config, table in zip(configs, described, strict=True):
            # As TorchRec's collection does. Its models read the features from the configs.
            config.feature_names = config.feature_names or list(table.features)
        self._configs, self._is_weighted, self._keyed_tensor = configs, is_weighted, KeyedTensor
        uses = [(table, feature) for table in held for feature in table.features]
        self._features = [feature for _, feature in uses]
        users = Counter(self._features)
        self._names = [f"{f}@{table.name}" if users[f] > 1 else f for table, f in uses]
        self._dims = [table.dim for table, _ in uses]

    @eager
    def forward(self, features: Any) -> Any:
        """From a `KeyedJaggedTensor` to a `KeyedTensor`."""
        batch, order = self._read(features)
        lengths = features.lengths().numpy(force=True).reshape(len(batch.features), -1)[order]
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        weights = None
        if self._is_weighted:
            if (given := features.weights_or_none()) is None or given.shape != batch.ids.shape:
                raise InputError("with is_weighted=True, the features need a weight for each value")
            parts = given.split(np.diff(batch.bounds).tolist())
            weights = torch.cat([parts[at] for at in order])
        values = self._look_up(_by_feature(batch, order), offsets, weights, features.device())
        return self._keyed_tensor(keys=self._names, length_per_key=self._dims, values=values)

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Stream whole tables in, by name, from tensors, arrays or memory maps."""
        import_tables(self.cache, weights)

    def export_weights(self, out: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """Every table by name, as a new float32 tensor. Or fill those that `out` has."""
        return export_tables(self.cache, out)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    def extra_repr(self) -> str:
        return (
            f"{list(self.cache.tables)}, path={str(self.cache.folder)!r}, "
            f"cache_rows={self.cache.cache_rows}"
        )

    def _read(self, features: Any) -> tuple[Recorded, list[int]]:
        """The batch, and the place in it of each feature of each table."""
        if not hasattr(features, "inverse_indices_or_none"):
            raise InputError(f"expected a KeyedJaggedTensor, not {type(features).__name__}")
        if features.inverse_indices_or_none() or len(set(features.stride_per_key())) > 1:
            raise InputError("variable batch sizes (stride_per_key_per_rank) are not supported")
        batch = copy_batch(features, None, [])
        places = {name: at for at, name in enumerate(batch.features)}
        if missing := [name for name in self._features if name not in places]:
            raise InputError(f"the batch lacks the feature {missing[0]!r}")
        return batch, [places[name] for name in self._features]

    def _ids(self, inputs: Any) -> Ids:
        return _by_feature(*self._read(inputs))

    def _weight_keys(self) -> dict[str, str]:
        return {name: f"embedding_bags.{name}.weight" for name in self.cache.tables}


def _by_feature(batch: Recorded, places: list[int]) -> Ids:
    return {batch.features[at]: batch.ids[batch.bounds[at] : batch.bounds[at + 1]] for at in places}


def _check_supported(config: Any, table: TableConfig, is_weighted: bool) -> None:
    for name in _UNSUPPORTED:
        if getattr(config, name, None):
            raise InputError(f"{name}, which the table {table.name!r} sets, is not supported")
    if table.pooling not in (("sum",) if is_weighted else ("sum", "mean")):
        raise InputError(
            f"the table {table.name!r} has the pooling {table.pooling.upper()}, and needs SUM"
            + (" with is_weighted=True" if is_weighted else " or MEAN")
        )


def _common_dtype(tables: list[TableConfig]) -> str:
    dtypes = sorted({table.dtype for table in tables})
    if quantised := set(dtypes) - ELEMENT_BYTES.keys():
        raise InputError(f"the data_type {min(quantised).upper()} is not supported")
    if len(dtypes) == 1:
        return dtypes[0]
    warnings.warn(
        f"the tables' data_type differs ({', '.join(dtypes)}), so all are held as fp32; "
        "choose with dtype=, or make a collection for each type",
        stacklevel=3,
    )
    return "fp32"


def _init_range(config: Any, given: object) -> tuple[float, float]:
    if given is not None:
        return checked_range("init_range", given)
    # TorchRec turns `weight_init_min` and `weight_init_max` into such a function.
    bounds = getattr(config.init_fn, "keywords", {})
    uniform = getattr(config.init_fn, "func", None) is torch.nn.init.uniform_
    if not uniform or bounds.keys() != {"a", "b"}:
        raise InputError(
            f"the init_fn of the table {config.name!r} is not supported, since rows are made one "
            "at a time; give weight_init_min and weight_init_max, or init_range"
        )
    return checked_range(f"the initial range of {config.name!r}", (bounds["a"], bounds["b"]))
