"""FBGEMM's and TorchRec's layout: indices with offsets or lengths, feature by feature."""

from collections.abc import Generator, Mapping

import numpy as np

from sim.options import ReadOptions
from sim.support.units import counted
from sim.tables import MAX_TABLES
from sim.traces.formats.sheet import Batch, Jagged, Sheet, batch_slices, guess_warning
from ssdcache.arrays import Array
from ssdcache.errors import InputError

# What TorchRec and FBGEMM call the features' own batch sizes.
STRIDES = ("stride_per_key_per_rank", "stride_per_key", "batch_size_per_feature_per_rank")


def is_jagged(arrays: Mapping[str, Array]) -> bool:
    return bool({"indices", "values"} & arrays.keys() and {"offsets", "lengths"} & arrays.keys())


def jagged_sheet(arrays: Mapping[str, Array], options: ReadOptions) -> Sheet:
    """One batch of the file: all the bags of the first feature, then those of the next."""
    indices = arrays["indices" if "indices" in arrays else "values"]
    if indices.ndim != 1:
        raise InputError(f"the indices must have one dimension, not the shape {indices.shape}")
    offsets, strides = _offsets(arrays, len(indices)), _strides(arrays)
    names = _feature_names(arrays, options, len(offsets) - 1, strides)
    rest, closed = indices[offsets[-1] :], options.include_last_offset
    fits = {end: _fit(len(offsets) - end, names, strides) for end in (True, False)}
    is_padding = len(rest) > (rest[:1] == 0).sum() and rest.min() == rest.max() in (0, -1)
    warnings = []
    if "lengths" in arrays:
        if len(rest) and not is_padding:
            raise InputError(
                f"the lengths do not add up: they cover {offsets[-1]:,} of {len(indices):,} indices"
            )
        closed = True
    elif closed is None:
        closed = not fits[False] or (fits[True] and (is_padding or not len(rest)))
        if len(rest) or not closed:
            warnings.append(_guess_at_the_end(closed, len(rest), fits))
    if not closed:
        offsets = np.append(offsets, len(indices))
    bags = len(offsets) - 1
    if not _fit(bags, names, strides):
        sizes = f", whose batch sizes add up to {sum(strides):,}" if strides else ""
        raise InputError(
            f"the offsets or lengths do not add up: {bags:,} bags do not divide among "
            f"{len(names)} tables{sizes}"
        )
    strides = strides or [bags // len(names)] * len(names)
    samples, firsts = max(strides), np.cumsum([0, *strides])

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        for part in batch_slices(samples, (len(indices) + len(offsets)) / max(samples, 1)):
            columns = []
            for position in positions:
                bounds = _bounds(offsets[firsts[position] :], strides[position], samples, part)
                columns.append(Jagged(indices[bounds[0] : bounds[-1]], bounds - bounds[0]))
            yield Batch(part.stop - part.start, columns)

    sizes = f"{min(strides):,} to {samples:,}" if min(strides) < samples else f"{samples:,}"
    notes = [f"jagged, {counted(len(names), 'feature')} of {sizes} samples"]
    if indices.dtype.kind == "f" and indices.max(initial=0) > (most := _exact_up_to(indices)):
        warnings.append(
            f"The indices are floats that are exact only up to {most:,}, and some are larger, "
            "so distinct IDs may have merged. Save them as integers."
        )
    return Sheet(names=names, read=read, all_ids=True, prunes=True, notes=notes, warnings=warnings)


def _guess_at_the_end(closed: bool, rest: int, fits: dict[bool, bool]) -> str:
    ends = {
        True: ("--include-last-offset", f"are whole, and the last {rest:,} indices are unused"),
        False: ("--no-include-last-offset", f"lack their closing entry, after a bag of {rest:,}"),
    }
    choices = {ends[closed][0]: "to confirm it"}
    if fits[not closed]:
        choices[ends[not closed][0]] = f"if they {ends[not closed][1]}"
    return guess_warning(f"It is a guess that the offsets {ends[closed][1]}", choices)


def _bounds(offsets: Array, bags: int, samples: int, part: slice) -> Array:
    """A feature with fewer bags than there are samples has them spread evenly over the samples."""
    if bags == samples:
        return offsets[part.start : part.stop + 1]
    return np.asarray(offsets[-(-np.arange(part.start, part.stop + 1) * bags // samples)])


def _fit(bags: int, names: list[str], strides: list[int]) -> bool:
    if strides:
        return len(strides) == len(names) and sum(strides) == bags
    return bags % len(names) == 0


def _exact_up_to(floats: Array) -> int:
    """A type that was widened on loading says what it could hold."""
    own = 2 ** (np.finfo(floats.dtype).nmant + 1)
    noted: Mapping[str, int] = floats.dtype.metadata or {}
    return noted.get("exact_up_to", own)


def _strides(arrays: Mapping[str, Array]) -> list[int]:
    """Each feature's bags, over all ranks, if the file gives them."""
    name = next((name for name in STRIDES if name in arrays and arrays[name].size), None)
    if name is None:
        return []
    if arrays[name].dtype.kind not in "iu" or arrays[name].min() < 0:
        raise InputError(f"{name} must be whole numbers")
    return list(map(int, arrays[name].reshape(len(arrays[name]), -1).sum(1)))


def _offsets(arrays: Mapping[str, Array], lookups: int) -> Array:
    """They may end before the indices do."""
    found = {}
    for name in filter(arrays.__contains__, ("offsets", "lengths")):
        values = arrays[name].reshape(-1)
        if values.dtype.kind not in "iu":
            raise InputError(f"the {name} must be integers, not {values.dtype}")
        if name == "lengths":
            values = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        found[name] = values = values.astype(np.int64, copy=False)
        if not len(values) or values[0] != 0 or values[-1] > lookups:
            span = f"from {values[0]:,} to {values[-1]:,}" if len(values) else "nowhere"
            raise InputError(f"the {name} do not add up: they run {span}, over {lookups:,} indices")
        if (falls := values[1:] < values[:-1]).any():
            raise InputError(f"the {name} give bag {falls.argmax():,} a negative length")
    if len(found) == 2 and not any(
        np.array_equal(found["offsets"], found["lengths"][:stop]) for stop in (None, -1)
    ):
        raise InputError("the offsets and the lengths disagree")
    return found.popitem()[1]


def _feature_names(
    arrays: Mapping[str, Array], options: ReadOptions, bags: int, strides: list[int]
) -> list[str]:
    if "keys" in arrays:
        return [str(key) for key in arrays["keys"].astype(str).reshape(-1)] or ["0"]
    if strides:
        count = len(strides)
    elif "lengths" in arrays and arrays["lengths"].ndim == 2:
        count = len(arrays["lengths"])
    elif options.num_tables:
        count = options.num_tables
    elif "stride" in arrays and arrays["stride"].size == 1:
        # Rounded up, since offsets without their closing entry show one bag too few.
        count = max(-(-bags // max(int(arrays["stride"].item()), 1)), 1)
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
