"""Reads batches and table configs out of whatever holds them, without importing PyTorch."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.rows.shape import TABLE_DTYPES


class Recorded(NamedTuple):
    """Feature i has `ids[bounds[i]:bounds[i + 1]]`."""

    features: list[str]
    ids: Array
    bounds: Array
    samples: int


class TableConfig(NamedTuple):
    """Its fields are a recording's keys."""

    name: str
    features: list[str]
    height: int
    dim: int
    dtype: str
    pooling: str


def copy_batch(batch: Any, offsets: Any, features: list[str]) -> Recorded:
    if isinstance(batch, Recorded):
        return batch
    if offsets is not None:
        if not features:
            raise InputError("to record indices and offsets, give the recorder its `features`")
        return _jagged(features, batch, np.diff(_integers("offsets", offsets).reshape(-1)))
    if hasattr(batch, "keys") and hasattr(batch, "lengths"):
        names = [str(key) for key in _got(batch.keys)]
        strides = _got(getattr(batch, "stride_per_key", None))
        return _jagged(
            names, _got(batch.values), _integers("lengths", _got(batch.lengths)), strides
        )
    if isinstance(batch, Mapping):
        columns = {str(name): _integers(str(name), values) for name, values in batch.items()}
    else:
        matrix = _integers("a batch", batch)
        tables = [matrix] if matrix.ndim == 1 else list(matrix.swapaxes(0, 1))
        if features and len(features) != len(tables):
            raise InputError(
                f"the batch has {len(tables)} tables, and the recorder {len(features)}"
            )
        columns = dict(zip(features or map(str, range(len(tables))), tables, strict=True))
    if not columns:
        raise InputError("a batch needs at least one feature")
    ids = np.concatenate(list(columns.values()), axis=None, dtype=np.int64, casting="unsafe")
    bounds = np.cumsum([0, *(column.size for column in columns.values())])
    return Recorded(list(columns), ids, bounds, min(map(len, columns.values())))


def describe_tables(configs: Iterable[Any]) -> list[TableConfig]:
    tables = [
        config if isinstance(config, TableConfig) else _describe(config) for config in configs
    ]
    if len({table.name for table in tables}) < len(tables):
        raise InputError("two of the tables have the same name")
    return tables


def _describe(config: Any) -> TableConfig:
    """From an `EmbeddingBagConfig` or, which has no pooling, an `EmbeddingConfig`."""
    try:
        if getattr(config, "use_virtual_table", False):
            raise InputError(
                f"{config.name!r} is a virtual table (use_virtual_table), which is not modelled"
            )
        pooling = getattr(config, "pooling", None)
        return TableConfig(
            name=str(config.name),
            features=[str(name) for name in config.feature_names or [config.name]],
            height=whole_number(f"the height of {config.name}", config.num_embeddings, 1),
            dim=whole_number(f"the dim of {config.name}", config.embedding_dim, 1),
            dtype=one_of(f"data type of {config.name}", config.data_type.name, TABLE_DTYPES),
            pooling=pooling.name.lower() if pooling else "none",
        )
    except AttributeError as error:
        raise InputError(f"`tables` takes TorchRec's table configs: {error}") from error


def _jagged(features: list[str], values: Any, lengths: Array, strides: Any = None) -> Recorded:
    ids, lengths = _integers("values", values).astype(np.int64).reshape(-1), lengths.reshape(-1)
    strides = strides or [len(lengths) // max(len(features), 1)] * len(features)
    if not features or sum(strides) != len(lengths):
        raise InputError(f"{len(lengths)} bags do not divide among {len(features)} features")
    sizes = [int(own.sum()) for own in np.split(lengths, np.cumsum(strides)[:-1])]
    if sum(sizes) != len(ids) or lengths.min(initial=0) < 0:
        raise InputError(
            f"the bags' lengths add up to {sum(sizes)}, but there are {len(ids)} values"
        )
    return Recorded(features, ids, np.cumsum([0, *sizes]), max(strides))


def _got(member: Any) -> Any:
    return member() if callable(member) else member


def _integers(name: str, values: Any) -> Array:
    try:
        array = np.atleast_1d(np.asarray(values.cpu() if hasattr(values, "cpu") else values))
    except ValueError as error:
        raise InputError(
            f"{name} must be an array; give ragged bags flat, or with offsets"
        ) from error
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers, not {array.dtype}")
    return array
