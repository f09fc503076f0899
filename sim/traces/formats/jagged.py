"""FBGEMM's and TorchRec's layout: indices with offsets or lengths, feature by feature."""

from collections.abc import Generator, Mapping

import numpy as np

from sim.options import ReadOptions
from sim.tables import MAX_TABLES
from sim.traces.formats.sheet import Batch, Jagged, Sheet, batch_slices
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_FLOAT32_EXACT = 2**24


def is_jagged(arrays: Mapping[str, Array]) -> bool:
    return bool({"indices", "values"} & arrays.keys() and {"offsets", "lengths"} & arrays.keys())


def jagged_sheet(arrays: Mapping[str, Array], options: ReadOptions) -> Sheet:
    """One batch of the file, in which bag `feature * samples + sample` holds that sample's IDs."""
    indices = arrays["indices" if "indices" in arrays else "values"]
    if indices.ndim != 1:
        raise InputError(f"the indices must have one dimension, not the shape {indices.shape}")
    offsets = _offsets(arrays, len(indices))
    names = _feature_names(arrays, options, len(offsets) - 1)
    samples, extra = divmod(len(offsets) - 1, len(names))
    if extra:
        raise InputError(f"{len(offsets) - 1:,} bags do not divide among {len(names)} tables")

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        for part in batch_slices(samples, (len(indices) + len(offsets)) / max(samples, 1)):
            columns = []
            for first in (position * samples for position in positions):
                bounds = offsets[first + part.start : first + part.stop + 1]
                columns.append(Jagged(indices[bounds[0] : bounds[-1]], bounds - bounds[0]))
            yield Batch(part.stop - part.start, columns)

    notes = [f"jagged, {len(names):,} features of {samples:,} samples"]
    sheet = Sheet(names=names, read=read, all_ids=True, pruned_id="-1", notes=notes)
    if indices.dtype == np.float32 and indices.max(initial=0) > _FLOAT32_EXACT:
        sheet.warnings.append(
            "Some float32 indices are above 2^24, so distinct IDs may have merged."
        )
    return sheet


def _offsets(arrays: Mapping[str, Array], lookups: int) -> Array:
    found = {}
    for name in {"offsets", "lengths"} & arrays.keys():
        values = arrays[name].reshape(-1)
        if values.dtype.kind not in "iu":
            raise InputError(f"the {name} must be integers, not {values.dtype}")
        if name == "lengths":
            values = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        found[name] = values = values.astype(np.int64, copy=False)
        if len(values) < 2 or values[0] != 0 or values[-1] != lookups:
            span = f"from {values[0]:,} to {values[-1]:,}" if len(values) else "nowhere"
            raise InputError(f"the {name} do not add up: they run {span}, over {lookups:,} indices")
        if (falls := values[1:] < values[:-1]).any():
            raise InputError(f"the {name} give bag {falls.argmax():,} a negative length")
    if len(found) == 2 and not np.array_equal(found["offsets"], found["lengths"]):
        raise InputError("the offsets and the lengths disagree")
    return found.popitem()[1]


def _feature_names(arrays: Mapping[str, Array], options: ReadOptions, bags: int) -> list[str]:
    if "keys" in arrays:
        return [str(key) for key in arrays["keys"].astype(str).reshape(-1)] or ["0"]
    if "lengths" in arrays and arrays["lengths"].ndim == 2:
        count = len(arrays["lengths"])
    elif options.num_tables:
        count = options.num_tables
    elif "stride" in arrays and arrays["stride"].size == 1:
        count = max(bags // max(int(arrays["stride"].item()), 1), 1)
    elif options.tables:
        count = len(options.tables.features)
    elif len(options.table_rows or ()) > 1 and not options.columns:
        count = len(options.table_rows or ())
    else:
        raise InputError(
            f"it does not say how many tables its {bags:,} bags are of; give --num-tables"
        )
    if options.num_tables not in (None, count) or count > MAX_TABLES:
        raise InputError(f"it has {count:,} tables; check --num-tables (at most {MAX_TABLES:,})")
    return [str(number) for number in range(count)]
