"""Keeps copies of a table's rows in step with the table, so that they can stand for views of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.runtime.keyed_engine import KeyedEngine
from ssdcache.torch.tensors import host_floats


class Rows(Protocol):
    def read_rows(self, ids: Array) -> torch.Tensor: ...

    def write_rows(self, ids: Array, values: Array) -> None: ...

    def keys(self, ids: Array) -> Array: ...


class Copy:
    def __init__(self, of: Rows, ids: Array) -> None:
        self.of, self.ids, self.values = of, ids, of.read_rows(ids)
        self.span = range(ids.min(), ids.max() + 1) if len(ids) else range(0)
        self._original = self.values.detach().clone()
        self._own_users = self._users()

    @property
    def is_viewed(self) -> bool:
        return self._users() > self._own_users

    def write_back(self) -> bool:
        """Only the elements that were changed, since another view may have changed others."""
        values, original = self.values.detach(), self._original
        if torch.equal(values, original):
            return False
        changed = (values != original) & ~(values.isnan() & original.isnan())
        rows = changed.any(1)
        if len(ids := self.ids[rows.cpu().numpy()]):
            with torch.no_grad():
                merged = torch.where(changed[rows], values[rows], self.of.read_rows(ids))
            self._original = values.clone()
            self.of.write_rows(ids, host_floats("weights", merged))
        return len(ids) > 0

    def refresh(self, keys: Array | None) -> None:
        """Those keys' rows, or all."""
        stale = (
            np.ones(len(self.ids), bool) if keys is None else np.isin(self.of.keys(self.ids), keys)
        )
        if stale.any():
            with torch.inference_mode():
                at, rows = torch.from_numpy(stale), self.of.read_rows(self.ids[stale])
                self.values.data[at] = self._original[at] = rows

    def _users(self) -> int:
        storage = self.values.untyped_storage()
        return int(torch._C._storage_Use_Count(storage._cdata))


class Copies:
    """Those of one storage that something still views, as `weight.data[0].zero_()` does."""

    def __init__(self, engine: KeyedEngine) -> None:
        # It has views written back before it saves, unless they may be of other ranks' rows.
        self.engine: KeyedEngine | None = engine
        self._viewed: list[Copy] = []
        self._suspended = False

    def add(self, copy: Copy) -> None:
        self._viewed.append(copy)
        if self.engine and not self.engine.temporary:  # it keeps the cache from counting as dropped
            self.engine.before_saving = self.write_back

    def write_back(self, ids: Array | None = None) -> None:
        """Before rows are read, write back what views have changed in them."""
        if self._suspended or not self._viewed:
            return
        due = self._viewed
        if ids is not None and len(ids):
            low, high, last = ids.min(), ids.max(), self._viewed[-1]
            due = [c for c in due if c is last or (low < c.span.stop and c.span.start <= high)]
        self._suspended = True
        try:
            written = [copy for copy in due if copy.write_back()]
            if unused := {copy for copy in due if not copy.is_viewed}:
                self._viewed = [copy for copy in self._viewed if copy not in unused]
            for source in written:
                for copy in self._viewed:
                    copy.write_back()
                    copy.refresh(source.of.keys(source.ids))
        finally:
            self._suspended = False
        if self.engine and not self._viewed:
            self.engine.before_saving = None

    @contextmanager
    def changing(self, keys: Callable[[], Array | None] = lambda: None) -> Iterator[None]:
        """Around a change of the rows of some keys, or of all."""
        self.write_back()
        yield
        self.refresh(keys)

    def refresh(self, keys: Callable[[], Array | None] = lambda: None) -> None:
        if self._viewed and not self._suspended:
            changed = keys()
            for copy in self._viewed:
                copy.refresh(changed)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """While no rows can be read."""
        before, self._suspended = self._suspended, True
        try:
            yield
        finally:
            self._suspended = before
