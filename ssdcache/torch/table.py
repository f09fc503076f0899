"""One table among a storage's, and the changes to it that need not hold it in memory."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.regions import Region, regions_of
from ssdcache.rows.updating import Update
from ssdcache.runtime.gradients import RowGradients
from ssdcache.runtime.lookup import Lookup, Term, apply_terms, keys_of, unread_rows
from ssdcache.torch.averaging import SharedGradients
from ssdcache.torch.fused import FusedOptimizer
from ssdcache.torch.storage import ModuleStorage
from ssdcache.torch.transfer import import_tables

# How far a table's scale may get from 1 before it is multiplied into the rows, which must then fit.
_MAX_SCALE = {"fp32": 2.0**30, "bf16": 2.0**30, "fp16": 2.0**3}
# After a kill, rows that were evicted since the scale was recorded are off by this factor at most.
_UNRECORDED_SCALE = 1.05


class ModuleTable:
    def __init__(self, storage: ModuleStorage, name: str, fused: FusedOptimizer | None) -> None:
        self.storage, self.name, self.fused = storage, name, fused
        config = storage.cache.tables[name]
        self.shape = config.height, config.dim
        self._number = list(storage.cache.tables).index(name)
        self._recorded_scale = self.region.scale
        self.aliases: WeakValueDictionary[int, Any] = WeakValueDictionary()  # detached weights

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleTable, (self.storage, self.name, self.fused)

    @property
    def region(self) -> Region:
        return self.storage.cache.engine.store.regions[self._number]

    def change_region(self, **fields: Any) -> None:
        self.storage.cache.engine.store.change_regions(self._with(self.region._replace(**fields)))

    def keys(self, ids: Array) -> Array:
        return self.storage.cache.keys(self.name, ids)

    def gradients(self, terms: list[Term]) -> RowGradients:
        if self.storage.ranks:
            return SharedGradients(self.storage.ranks, self.shape[1], terms)
        return RowGradients(self.storage.cache.engine, self.shape[1], terms)

    def look_up(
        self,
        ids: Array,
        offsets: Array | None = None,
        weights: Array | None = None,
        pooling: str = "sum",
    ) -> Lookup:
        bags = checked_bags(len(ids), offsets, weights, [self.shape[1]], [pooling])
        if self.storage.held:
            self.storage.require_whole()
        return self.storage.rows.look_up(self.name, self.keys(ids), bags)

    def assign(self, ids: Array, values: Array) -> None:
        """The rows keep their optimizer's state."""
        if len(ids) == self.shape[0]:
            self._require_not_resumed()
        engine = self.storage.cache.engine
        keys, values = self.storage.own_share(self.keys(ids), values)
        with self.storage.changing("assign to the weight"):
            self._descend([(unread_rows(engine, keys, self.shape[1]), values)], -1, kept=0)
        if len(ids) == self.shape[0]:
            self.storage.unreplaced.discard(self.name)

    def add(self, gradients: RowGradients, factor: float) -> None:
        self.storage.unapplied.stepped = True
        terms = gradients.terms_to_apply()
        with self.storage.stepping():
            self._descend(terms, -factor, kept=1)

    def draw(self, law: Region) -> None:
        """Forget every row, so that each is drawn anew by that law when it is first used."""
        self._require_not_resumed()

        def of_other_tables(keys: Array, values: Array) -> tuple[Array, Array]:
            other = regions_of(regions, keys) != self._number
            return keys[other], values[other]

        with self.storage.replacing([self.name], "initialise the weight", law) as of_rank_0:
            first_key, table, dim = self.region.place
            regions = self._with(of_rank_0._replace(first_key=first_key, table=table, dim=dim))
            self.storage.cache.engine.rewrite(regions=regions, change=of_other_tables)

    def replace(self, weights: Any) -> None:
        self._require_not_resumed()
        import_tables(self.storage, {self.name: weights})

    def multiply(self, factor: float) -> None:
        """Every row at once, through the table's scale."""
        self._require_not_resumed()
        engine = self.storage.cache.engine
        engine.store.require_writable()
        with (
            self.storage.changing("scale the weight"),
            engine.lock(),
            self.storage.copies.changing(),
        ):
            scale, limit = self.region.scale * factor, _MAX_SCALE[engine.store.shape.dtype]
            self.change_region(scale=scale)
            if not 1 / limit <= abs(scale) <= limit:
                engine.rewrite()
                self._recorded_scale = 1.0
            elif engine.saves_rows and self._has_drifted(scale):
                engine.run(engine.store.sync)
                self._recorded_scale = scale

    def _has_drifted(self, scale: float) -> bool:
        return not 1 / _UNRECORDED_SCALE <= scale / self._recorded_scale <= _UNRECORDED_SCALE

    def _descend(self, terms: Sequence[Term], rate: float, kept: float) -> None:
        engine, sgd = self.storage.cache.engine, OPTIMIZERS["sgd"]
        with (
            engine.lock(),
            self.storage.copies.changing(lambda: keys_of(each for each, _ in terms)),
        ):
            update = Update(sgd.rule(rate / self.region.scale, 1), 0.0, float(kept))
            apply_terms(engine, terms, update)
            for lookup, _ in terms:
                lookup.release()

    def _with(self, region: Region) -> list[Region]:
        regions = list(self.storage.cache.engine.store.regions)
        regions[self._number] = region
        return regions

    def _require_not_resumed(self) -> None:
        """A model initialises its weights whenever it is built, also when it is to resume."""
        if self.storage.resumed:
            raise InputError(
                f"{self.storage.cache.folder} holds trained rows, which this would overwrite. To "
                "go on with them, initialise only if the module's `is_new`; to start again, choose "
                "another path, or give none"
            )
