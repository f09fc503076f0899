"""Whose optimizer state the rows hold.

In PyTorch that state belongs to the optimizer, and here it lies in the rows. So it is cleared for a
new optimizer, and is set aside when other weights are loaded, in case its optimizer steps again.
An optimizer itself keeps only its count of steps, by which a loaded one is matched to loaded rows.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.errors import InputError, StateError, StoreError
from ssdcache.rows.codec import decode
from ssdcache.rows.regions import regions_of
from ssdcache.store.copying import open_to_copy
from ssdcache.store.scratch import Scratch
from ssdcache.torch.table_cache import TableCache

# An optimizer's `state` for one parameter.
State = dict[str, Any]


@dataclass(eq=False)
class _Owner:
    optimizer: weakref.ref[torch.optim.Optimizer]
    state: State
    final_steps: int | None = None  # once the rows no longer hold its state

    @property
    def alive(self) -> bool:
        """Loading an optimizer's state dict replaces its states."""
        optimizer = self.optimizer()
        return optimizer is not None and any(own is self.state for own in optimizer.state.values())


@dataclass(eq=False)
class _Aside:
    scratch: Scratch
    kind: str
    steps: int
    owner: _Owner | None


class _Place(Enum):
    NOWHERE = auto()
    THE_ROWS = auto()


class OptimizerStates:
    def __init__(self, cache: TableCache, new_scratch: Callable[[], Scratch]) -> None:
        self.warned_of_lazy_updates = False
        self._cache, self._new_scratch = cache, new_scratch
        self._numbers = {name: number for number, name in enumerate(cache.tables)}
        self._owners: dict[str, _Owner] = {}
        self._former: list[_Owner] = []
        self._aside: dict[str, _Aside] = {}
        scratches = self._scratches = set[Scratch]()
        cache.engine.on_close.append(lambda _: _close(scratches, set()))

    def adopt(
        self, optimizer: torch.optim.Optimizer, states: Mapping[str, State], kind: str
    ) -> None:
        """Before a step: make those tables' rows hold the optimizer's state, of that kind."""
        foreign = {name: state for name, state in states.items() if not self._owns(name, state)}
        if foreign:
            self._take_over(foreign, kind)
            self._owners |= {name: _Owner(weakref.ref(optimizer), s) for name, s in foreign.items()}
        for name in states.keys() & self._aside.keys():
            owner = self._aside[name].owner
            # A state dict may still be loaded after one step, with which some tools prime it.
            if not (owner and owner.alive) and steps_of(states[name]) > 0:
                del self._aside[name]
        _close(self._scratches, {aside.scratch for aside in self._aside.values()})

    def set_aside(self, names: Iterable[str], *, only_owned: bool = False) -> None:
        """Before those tables' state is overwritten."""
        owners = {name: self._owners.pop(name, None) for name in names}
        for former in filter(None, owners.values()):
            former.final_steps = steps_of(former.state)
        self._former = [each for each in (*self._former, *owners.values()) if each and each.alive]
        needed = {
            name: owner
            for name, owner in owners.items()
            if self._steps(name) and (not only_owned or (owner and owner.alive))
        }
        # Without it, only an optimizer that needs this state is refused.
        with suppress(StoreError):
            if needed:
                self._scratches.add(scratch := self._new_scratch())
                self._cache.checkpoint(scratch.path / "rows")
                for name, owner in needed.items():
                    self._aside[name] = _Aside(
                        scratch, self._cache.optimizer, self._steps(name), owner
                    )

    def _owns(self, name: str, state: State) -> bool:
        owner = self._owners.get(name)
        return owner is not None and owner.state is state and self._steps(name) == steps_of(state)

    def _steps(self, name: str) -> int:
        return self._cache.engine.store.regions[self._numbers[name]].steps

    def _take_over(self, states: Mapping[str, State], kind: str) -> None:
        cache = self._cache
        sources = {name: self._source(name, state, kind) for name, state in states.items()}
        stale = {name: source for name, source in sources.items() if source != _Place.THE_ROWS}
        if not stale or not (kind != cache.optimizer or cache.trained or self._any_steps()):
            return
        if kind != cache.optimizer:
            for name, owner in self._owners.items():
                if name not in states and owner.alive:
                    raise InputError(
                        f"a collection's tables share one kind of optimizer state, and {name!r} "
                        f"has that of {cache.optimizer}; make a collection for each optimizer"
                    )
        self.set_aside(cache.tables if kind != cache.optimizer else stale)
        self._clear(list(stale), kind)
        for name, source in stale.items():
            if isinstance(source, _Aside):
                self._copy_state(name, source.scratch.path / "rows", source.steps)

    def _any_steps(self) -> bool:
        return any(map(self._steps, self._numbers))

    def _source(self, name: str, state: State, kind: str) -> _Aside | _Place:
        """Where the state that the optimizer expects is."""
        steps, aside = steps_of(state), self._aside.get(name)
        if any(torch.is_tensor(value) and value.numel() > 1 for value in state.values()):
            raise StateError(
                "this optimizer's state was saved with PyTorch's own module, and cannot be moved "
                "into the rows; load the model's weights alone, and start a new optimizer"
            )
        if not steps:
            return _Place.NOWHERE
        if aside and aside.owner and aside.owner.state is state and aside.steps == steps:
            return aside
        # Some optimizers load a state dict in place, which shows in their count.
        if not any(each.state is state and each.final_steps == steps for each in self._former):
            if (self._steps(name), self._cache.optimizer) == (steps, kind):
                return _Place.THE_ROWS
            if aside and (aside.steps, aside.kind) == (steps, kind):
                return aside
        raise StateError(
            f"this optimizer has taken {steps} steps, but the rows hold the state of "
            f"{self._steps(name)} steps of {self._cache.optimizer}. Load the state dicts of the "
            "model and of the optimizer that were saved together, or start a new optimizer"
        )

    def _clear(self, names: list[str], kind: str) -> None:
        cache, numbers = self._cache, [self._numbers[name] for name in names]
        old = cache.engine.store.regions

        def cleared(keys: Array, values: Array) -> tuple[Array, Array]:
            values[np.isin(regions_of(old, keys), numbers), cache.dim :] = 0
            return keys, values

        regions = [
            region._replace(steps=0) if number in numbers or kind != cache.optimizer else region
            for number, region in enumerate(old)
        ]
        cache.engine.rewrite(kind, regions, cleared)

    def _copy_state(self, name: str, folder: Path, steps: int) -> None:
        cache, store, number = self._cache, self._cache.engine.store, self._numbers[name]
        cache.release_steps()
        with closing(open_to_copy(folder)) as source:
            for stored, rows in source.scan():
                own = regions_of(store.regions, stored) == number
                keys, state = stored[own], decode(source.shape, rows[own], with_state=True)
                state[:, : cache.dim] = cache.export_rows(keys)
                cache.import_rows(keys, state, with_state=True)
        regions = list(store.regions)
        regions[number] = regions[number]._replace(steps=steps)
        store.change_regions(regions)


def steps_of(state: State) -> int:
    return int(state.get("step", 0))


def _close(scratches: set[Scratch], needed: set[Scratch]) -> None:
    for scratch in scratches - needed:
        scratches.remove(scratch)
        scratch.close()
