"""What `TraceRecorder` wrote. The ranks of one job merge by step number into its global batches."""

import json
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sim.options import ReadOptions
from sim.support.cores import spread
from sim.support.parsers import choice, whole
from sim.support.units import counted, listing
from sim.tables import TableSpec, table_spec
from sim.traces.formats.files import open_bytes
from sim.traces.formats.sheet import BATCH_CELLS, Batch, Input, Runs, Sheet
from sim.traces.merging import ranks_on_a_host
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.recorder import FORMAT, METADATA_KEY, SCHEMA
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.shape import SHARDINGS

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Keeping track of a feature's list takes about as much memory as this many IDs.
_CELLS_OF_A_LIST = 32


class _Step(NamedTuple):
    number: int
    samples: int
    cells: int
    ids: dict[str, list[tuple[Array, int]]]  # by feature: each rank's, with their checksum


def open_sheets(paths: list[Path], options: ReadOptions) -> list[Input]:
    name = str(paths[0] if len(paths) == 1 else paths[0].parent)
    return [Input("recording", name, lambda: _merged(list(map(_Rank, paths))))]


def is_other_stream(path: Path) -> bool:
    """Whether it is a sound Arrow stream that something else wrote."""
    with suppress(OSError, pa.ArrowException), open_bytes(path) as file:
        return METADATA_KEY not in (pa.ipc.open_stream(file).schema.metadata or {})
    return False


class _Rank:
    def __init__(self, path: Path) -> None:
        self._path = path
        with pa.memory_map(bytes(path)) as file:
            schema = pa.ipc.open_stream(file).schema
            self.finished = file.read_at(8, max(file.size() - 8, 0)) == _END_OF_STREAM
        try:
            self.description = json.loads((schema.metadata or {})[METADATA_KEY])
            if self.description["format"] > FORMAT or not schema.equals(SCHEMA):
                raise InputError(f"{path.name} has a newer format; upgrade ssdcache")
            self.rank, self.world_size = (
                int(self.description[key]) for key in ("rank", "world_size")
            )
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path.name} is an Arrow stream, but no recording") from error
        self.features: dict[str, None] = {}
        self.times: dict[int, float | None] = {}  # by step
        for batch in self.batches():
            self.features |= dict.fromkeys(batch["feature"].to_pylist())
            self.times[batch["step"][0].as_py()] = batch["step_time_ms"][0].as_py()

    def batches(self) -> Iterator[Any]:
        with pa.memory_map(bytes(self._path)) as file:
            try:
                for batch in pa.ipc.open_stream(file):
                    batch.validate(full=True)
                    yield batch
            except (OSError, pa.ArrowInvalid):
                # A job that died may have left half a step at the end, and only there.
                if self.finished or file.tell() < file.size():
                    raise


def _merged(ranks: list[_Rank], per_step: int | None = None) -> Sheet:
    ranks = sorted(ranks, key=lambda rank: rank.rank)
    world_size, found = ranks[0].world_size, [rank.rank for rank in ranks]
    if len(set(found)) < len(found) or any(rank.world_size != world_size for rank in ranks):
        raise InputError("these recordings are of more than one job; give one job's at a time")
    if len(found) < world_size:
        missing = islice((str(rank) for rank in range(world_size) if rank not in found), 20)
        raise InputError(
            f"the job has {world_size} ranks, and there is no recording of rank {listing(missing)}"
        )
    steps = min((list(rank.times) for rank in ranks), key=len)
    for rank in ranks:
        if list(rank.times)[: len(steps)] != steps:
            raise InputError(f"rank {rank.rank} recorded other step numbers than the rest")
    tables, sources = _tables(ranks)
    recorded = dict.fromkeys(name for rank in ranks for name in rank.features)
    used = set(sources.values())
    unused = [name for name in recorded if name not in used]
    sources |= {name: name for name in unused}

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        in_turn = zip(steps, *(rank.batches() for rank in ranks), strict=False)
        singles = chain.from_iterable(own for _, *own in in_turn)
        # A last step that lacks some ranks' batches is left out.
        groups = zip(*[singles] * (per_step or world_size), strict=False)
        names, waiting, cells = [None, *sources.values()], [], 0
        for step, batches in zip(count() if per_step else steps, groups, strict=False):
            waiting.append(_step(step, batches))
            cells += waiting[-1].cells
            if cells >= BATCH_CELLS:
                yield _batch(waiting, [names[position] for position in positions])
                waiting, cells = [], 0
        if waiting:
            yield _batch(waiting, [names[position] for position in positions])

    sheet = Sheet(names=["step", *sources], read=read, all_ids=True, prunes=True, tables=tables)
    sheet.not_ids = dict.fromkeys(unused if tables else (), "in no table")
    for rank in ranks:
        sheet.heights |= rank.description["heights"]
        sheet.dims |= rank.description["dims"]
    slowest = (max(rank.times[step] or 0 for rank in ranks) for step in steps)
    sheet.step_time_ms = statistics.median([time for time in slowest if time > 0] or [0]) or None
    sheet.world_size, sheet.for_ranks = per_step or world_size, partial(_merged, ranks)
    sheet.ranks_per_host = _agreed(ranks, "ranks_per_host", whole(1))
    if per_step:
        sheet.ranks_per_host = ranks_on_a_host(world_size, sheet.ranks_per_host)
    sheet.optimizer = _agreed(ranks, "optimizer", choice(OPTIMIZERS))
    sheet.sharding = _agreed(ranks, "sharding", choice(SHARDINGS))
    how = f"regrouped for {per_step:,}, each with its recorded batch" if per_step else ""
    sheet.notes.append(f"{counted(world_size, 'rank')} {how or 'merged by step'}")
    if per_step and len(steps) * world_size < per_step:
        raise InputError(f"the recording has too few batches for one step of {per_step:,} ranks")
    if not all(rank.finished and len(rank.times) == len(steps) for rank in ranks):
        sheet.warnings.append(
            f"The recording is unfinished; the {counted(len(steps), 'step')} that "
            "every rank wrote are used."
        )
    return sheet


def _agreed(ranks: list[_Rank], key: str, parse: Callable[[str, Any], Any]) -> Any:
    """A rank that holds no table knows no optimizer, and a last host may have fewer ranks."""
    values = [parse(key, value) for rank in ranks if (value := rank.description.get(key))]
    if key != "ranks_per_host" and len(set(values)) > 1:
        raise InputError(f"the ranks recorded different {key}s: {listing(sorted(set(values)))}")
    return max(values, default=None)


def _tables(ranks: list[_Rank]) -> tuple[list[TableSpec], dict[str, str]]:
    """The declared tables, and for each of their columns the feature that it is read from.

    A feature that several tables look up gives each a column, named as TorchRec names it.
    """
    declared = ranks[0].description.get("tables", [])
    if any(rank.description.get("tables", []) != declared for rank in ranks):
        raise InputError("the ranks were given different tables")
    users = Counter(feature for table in declared for feature in table["features"])
    tables = []
    sources: dict[str, str] = {}
    for table in declared:
        own = {f if users[f] == 1 else f"{f}@{table['name']}": f for f in table["features"]}
        fields = {key: value for key, value in table.items() if key != "name"}
        tables.append(table_spec(table["name"], fields | {"features": list(own)}))
        sources |= own
    return tables, sources


def _step(number: int, batches: Iterable[Any]) -> _Step:
    ids, samples, cells = defaultdict(list), 0, 0
    for batch in batches:
        values, bounds = np.from_dlpack(batch["ids"].values), batch["ids"].offsets.to_pylist()
        for at, (name, checksum) in enumerate(
            zip(batch["feature"].to_pylist(), batch["crc32"].to_pylist(), strict=True)
        ):
            ids[name].append((values[bounds[at] : bounds[at + 1]], checksum))
        samples += batch["samples"][0].as_py()
        cells += len(values) + _CELLS_OF_A_LIST * len(bounds)
    return _Step(number, max(samples, 1), cells + samples, ids)


def _batch(steps: list[_Step], features: list[str | None]) -> Batch:
    """None stands for the column of steps."""
    samples = [step.samples for step in steps]
    # Bags are not recorded: a step's first sample stands for them all.
    sample_of = cache(partial(np.repeat, np.cumsum([0, *samples[:-1]])))

    def column(feature: str | None) -> Any:
        if feature is None:
            return np.repeat([step.number for step in steps], samples)
        parts, lengths = [np.zeros(0, np.int64)], [0] * len(steps)
        for at, step in enumerate(steps):
            for ids, checksum in step.ids.get(feature, ()):
                if zlib.crc32(ids.data) != checksum:
                    raise InputError(f"step {step.number} fails its checksum")
                parts.append(ids)
                lengths[at] += len(ids)
        return Runs(np.concatenate(parts), sample_of(tuple(lengths)))

    return Batch(sum(samples), spread(column, features, sum(step.cells for step in steps)))
