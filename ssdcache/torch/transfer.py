"""Whole tables on their way into a store and out of it, in pieces so that memory stays bounded."""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ssdcache.arrays import Array, as_floats
from ssdcache.errors import InputError
from ssdcache.rows.buffers import check_fits_in_memory
from ssdcache.rows.codec import decode_scaled
from ssdcache.torch.storage import ModuleStorage
from ssdcache.torch.table_cache import TableCache
from ssdcache.torch.tensors import host_floats


def import_tables(storage: ModuleStorage, sources: Mapping[str, Any]) -> None:
    """From whatever has a shape and can be sliced, all or none. The optimizer's state restarts."""
    cache, store = storage.cache, storage.cache.engine.store
    _check_shapes(cache, sources)

    def pieces() -> Iterator[tuple[Array, Array]]:
        for name, source in sources.items():
            padding = cache.dim - cache.tables[name].dim
            for rows, keys in cache.pieces(name):
                with torch.no_grad():
                    piece = source[rows]
                values = host_floats("weights", piece) if torch.is_tensor(piece) else piece
                values = as_floats("weights", values, (len(keys), cache.tables[name].dim))
                keys, values = storage.own_share(keys, values)
                yield keys, np.pad(values, ((0, 0), (0, padding))) if padding else values
                _unmap_pages(source)

    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The pieces are read on another thread, which would not wait for this one's stream.
        torch.cuda.synchronize()
    # A weight of this storage could not be read while the import holds it.
    own = {
        n: each[:] for n, each in sources.items() if getattr(each, "copies", 0) is storage.copies
    }
    sources = {**sources, **own}
    with storage.replacing(list(sources)):
        cache.release_steps()
        cache.engine.load(pieces())
        regions = zip(cache.tables, store.regions, strict=True)
        store.change_regions([r._replace(steps=0) if n in sources else r for n, r in regions])


def export_tables(storage: ModuleStorage, outs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Initial rows first, and the stored ones over them: a scan is far faster than many reads."""
    cache, store = storage.cache, storage.cache.engine.store
    storage.require_whole()
    storage.copies.write_back()
    _check_shapes(cache, outs)
    for name, out in outs.items():
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise InputError(f"the array for the table {name!r} is read-only")
    for name, out in outs.items():
        for rows, keys in cache.pieces(name):
            initial = decode_scaled(store.shape, store.regions, keys, store.initial(keys))
            _assign(out, rows, initial[:, : cache.tables[name].dim])
    for keys, values in (storage.ranks or cache).export_all():
        for name, out in outs.items():
            ids, table = keys - cache.first_keys[name], cache.tables[name]
            own = (ids >= 0) & (ids < table.height)
            _assign(out, ids[own], values[own, : table.dim])
    return outs


def new_tables(cache: TableCache, names: Iterable[str]) -> dict[str, torch.Tensor]:
    tables = [cache.tables[name] for name in names]
    height = sum(table.height for table in tables)
    size = sum(4 * table.height * table.dim for table in tables)
    check_fits_in_memory(height, size // height, "without a memory map as `out`, an export")
    return {t.name: torch.empty(t.height, t.dim, dtype=torch.float32, device="cpu") for t in tables}


def _check_shapes(cache: TableCache, arrays: Mapping[str, Any]) -> None:
    if not isinstance(arrays, Mapping):
        raise InputError("give a dict with an array for each table that you mean")
    for name, array in arrays.items():
        if name not in cache.tables:
            raise InputError(f"unknown table {name!r}; there are {', '.join(cache.tables)}")
        wanted = cache.tables[name].height, cache.tables[name].dim
        shape, dtype = tuple(getattr(array, "shape", ())), getattr(array, "dtype", type(array))
        if shape != wanted or "float" not in str(dtype):
            raise InputError(
                f"the table {name!r} needs floats of shape {wanted}, not {dtype} of shape {shape}"
            )


def _assign(out: Any, rows: slice | Array, values: Array) -> None:
    with torch.no_grad():
        out[rows] = torch.from_numpy(values).to(out) if torch.is_tensor(out) else values
    _unmap_pages(out)


def _unmap_pages(array: object) -> None:
    """Or the pieces of a memory map would count as this process's, until the system ran short."""
    # A copy-on-write map's changes are in its pages alone, and would be lost.
    if isinstance(array, np.memmap) and array.mode != "c":
        base = array.base
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap):
            base.madvise(mmap.MADV_DONTNEED)
