"""In place of TorchRec's `EmbeddingBagCollection`."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import numpy as np
import torch
import torchrec

from ssdcache.batches import Recorded, TableConfig, copy_batch, describe_tables
from ssdcache.errors import InputError
from ssdcache.rows.regions import Region, checked_range
from ssdcache.rows.shape import ELEMENT_BYTES
from ssdcache.torch.autograd import eager
from ssdcache.torch.embedding import EmbeddingBag
from ssdcache.torch.module import CachedModule
from ssdcache.torch.options import ModuleOptions, output_like, row_dtype
from ssdcache.torch.table import ModuleTable
from ssdcache.torch.table_cache import Ids, first_keys
from ssdcache.torch.tensors import host_floats
from ssdcache.torch.transfer import export_tables, import_tables, new_tables
from ssdcache.torch.weight import Weight, looked_up

_UNDRAWN = 0.0, 0.0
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


class EmbeddingBagCollection(CachedModule, torchrec.EmbeddingBagCollection):  # type: ignore[misc]
    """TorchRec's collection, with the rows of all its tables in one store.

    `dtype` and `init_range`, if given, replace what the tables' configs say.
    """

    def __init__(
        self,
        tables: Iterable[Any],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        dtype: torch.dtype | str | None = None,
        **options: Unpack[ModuleOptions],
    ) -> None:
        torch.nn.Module.__init__(self)
        configs = list(tables)
        described = describe_tables(configs)
        if not described:
            raise InputError("a collection needs at least one table")
        for config, table in zip(configs, described, strict=True):
            _check_supported(config, table, is_weighted)
        held_as = _common_dtype(described) if dtype is None else row_dtype(dtype, path)
        held = [table._replace(dtype=held_as) for table in described]
        ranges = [_init_range(config, options.get("init_range")) for config in configs]
        starts = first_keys(held)
        regions = [
            Region(starts[table.name], *(bounds or _UNDRAWN), table.name, table.dim)
            for table, bounds in zip(held, ranges, strict=True)
        ]
        weights = self._open(held, regions, path, output_like(device, dtype), options)
        self.embedding_bags = torch.nn.ModuleDict(
            {
                table.name: EmbeddingBag.of_collection(weight, table.pooling)
                for table, weight in zip(held, weights, strict=True)
            }
        )
        try:
            for config, bounds, weight in zip(configs, ranges, weights, strict=True):
                if self.is_new and not bounds:
                    config.init_fn(weight)
        except BaseException:
            self.cache.abandon()
            raise
        for config, table in zip(configs, described, strict=True):
            # As TorchRec's collection does. Its models read the features from the configs.
            config.feature_names = config.feature_names or list(table.features)
        self._embedding_bag_configs, self._is_weighted = configs, is_weighted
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
        self._storage.begin_call()
        scales = None if weights is None else host_floats("per-sample weights", weights)
        lookup = self._storage.rows.lookup_features(_by_feature(batch, order), offsets, scales)
        tables = list(self._weights().values())
        counts = [len(table.features) for table in self.cache.tables.values()]
        values = looked_up(lookup, tables, counts, weights, training=self.training)
        values = values.to(features.device(), tables[0].dtype)
        return torchrec.KeyedTensor(keys=self._names, length_per_key=self._dims, values=values)

    def import_weights(self, weights: Mapping[str, Any]) -> None:
        """Stream whole tables in, by name, from tensors, arrays or memory maps."""
        import_tables(self._storage, weights)

    def export_weights(self, out: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """Every table by name, as a new float32 tensor. Or fill those that `out` has."""
        outs = new_tables(self.cache, self.cache.tables) if out is None else out
        return export_tables(self._storage, outs)

    @property
    def device(self) -> torch.device:
        return next(iter(self._weights().values())).device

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

    def _tables(self) -> dict[str, ModuleTable]:
        return {f"embedding_bags.{name}.weight": own.table for name, own in self._weights().items()}

    def _weights(self) -> dict[str, Weight]:
        weights: dict[str, Any] = {name: bag.weight for name, bag in self.embedding_bags.items()}
        for weight in weights.values():
            if not (isinstance(weight, Weight) and weight.table.storage is self._storage):
                raise InputError("a collection's weights cannot be computed, or be another's")
        return weights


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


def _init_range(config: Any, given: object) -> tuple[float, float] | None:
    """None if its `init_fn` is not simply uniform."""
    if given is not None:
        return checked_range("init_range", given)
    # TorchRec turns `weight_init_min` and `weight_init_max` into such a function.
    bounds = getattr(config.init_fn, "keywords", {})
    uniform = getattr(config.init_fn, "func", None) is torch.nn.init.uniform_
    if not uniform or bounds.keys() != {"a", "b"}:
        return None
    return checked_range(f"the initial range of {config.name!r}", (bounds["a"], bounds["b"]))
