"""What `prefetched` returns: a loader whose batches find their rows in memory."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from ssdcache.torch.storage import ModuleStorage
from ssdcache.torch.table_cache import Ids, Reach

_Batch = TypeVar("_Batch")
# Validation displaces a batch's rows now and then. So many batches in a row are a mistake.
_WASTED_BATCHES = 10
_IN_MEMORY = (list, tuple, np.ndarray, torch.Tensor, TensorDataset)


class Prefetched(Generic[_Batch]):
    """It has its loader's length, and each loop over it is a new epoch if that is so of the loader.

    `next` takes batches from one pass, which later loops then continue until `close`.
    """

    def __init__(
        self,
        storage: ModuleStorage,
        loader: Iterable[_Batch],
        ids_of: Callable[[_Batch], Ids],
        lookahead: int | None,
    ) -> None:
        self._loader = loader
        reach = storage.cache.reach(lookahead, _is_inert(loader))
        # Not a method: a pass that referred to this object would outlive a `break`.
        self._new_pass = partial(_one_pass, storage, loader, ids_of, reach)
        self._pass = self._new_pass() if isinstance(loader, Iterator) else None

    def __iter__(self) -> Iterator[_Batch]:
        return self._pass or self._new_pass()

    def __next__(self) -> _Batch:
        self._pass = self._pass or self._new_pass()
        return next(self._pass)

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __bool__(self) -> bool:
        return bool(self._loader)

    def close(self) -> None:
        """End the pass that `next` began, and unpin its rows."""
        if self._pass:
            self._pass.close()
            self._pass = None


def _is_inert(loader: object) -> bool:
    """Whether each pass starts afresh, and runs none of the user's code in this process.

    Such code could draw from the model's random numbers, or keep a position for a checkpoint.
    Workers that persist would begin the next pass with other random numbers after a `break`.
    """
    if type(loader) is not DataLoader:
        return type(loader) in _IN_MEMORY
    batching = loader.batch_sampler
    sampler: object = loader.sampler if batching is None else batching
    while type(sampler) is BatchSampler:
        sampler = sampler.sampler
    return (
        type(sampler).__module__.startswith("torch.")
        and getattr(sampler, "generator", None) is None  # it is drawn from until the pass ends
        and not isinstance(loader.dataset, IterableDataset)
        and loader.num_workers > 0  # or the loop's own writes to the dataset would be seen late
        and not loader.persistent_workers
    )


def _shares_memory(loader: object) -> bool:
    """Each tensor from a worker holds a file descriptor and shared memory, unless it is pinned."""
    return (
        type(loader) is DataLoader
        and loader.num_workers > 0
        and not (loader.pin_memory and torch.cuda.is_available())
    )


def _one_pass(
    storage: ModuleStorage, loader: Iterable[_Batch], ids_of: Callable[[_Batch], Ids], reach: Reach
) -> Generator[_Batch, None, None]:
    """Warns if the module is called with other IDs than were prefetched, batch after batch."""
    if sum(reach) > 1 and _shares_memory(loader):
        loader = map(deepcopy, loader)
    wasted, cache = 0, storage.rows
    with closing(cache.prefetched(loader, ids_of, reach)) as batches:
        for batch in batches:
            served, fetched = cache.served_lookups, cache.fetched_lookups
            yield batch
            in_vain = cache.served_lookups == served and cache.fetched_lookups > fetched
            wasted = wasted + 1 if in_vain else 0
            if wasted == _WASTED_BATCHES:
                warnings.warn(
                    f"the rows prefetched for {wasted} batches in a row were not used, so each "
                    "call waited for its own; `ids` must give what the module is called with",
                    stacklevel=2,
                )
