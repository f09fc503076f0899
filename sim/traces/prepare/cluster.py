"""Runs the stages on Dask: a task for each share of the tables, which reads only their columns.

Where a format cannot be read by column, a task for each file first divides it among the shares.
Tasks leave what they make in a shared folder, so a worker that is lost costs only its own task.
"""

import os
import pickle
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sim.support.cluster import Workers, connected
from sim.support.cores import one_ahead
from sim.support.files import readers_of
from sim.support.progress import Progress
from sim.support.scratch import scratch_folder
from sim.traces.formats import FORMATS
from sim.traces.formats.files import errors_naming, is_compressed
from sim.traces.formats.sheet import Batch, Input, Sheet, read_named
from sim.traces.prepare.numbering import Numbered
from sim.traces.prepare.stages import NumberedChunk, Stages
from ssdcache.errors import Error

# Each is an open file, while a file is divided and while the shares are joined.
_MOST_SHARES = 64


class _Folder(NamedTuple):
    path: Path
    file_mode: int

    @contextmanager
    def new_file(self) -> Iterator[tuple[Path, Callable[[object], None]]]:
        """A task may run twice at once, so each run has files of its own."""
        path = self.path / os.urandom(16).hex()

        @contextmanager
        def writing() -> Iterator[None]:
            try:
                yield
            except OSError as error:
                raise Error(f"cannot write in {self.path}: {error.strerror}") from error

        def save(item: object) -> None:
            with writing():
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
                file.flush()

        with writing():
            path.touch(0o600, exist_ok=False)
            path.chmod(self.file_mode)
        with path.open("wb") as file:
            yield path, save


class Cluster:
    def __init__(self, workers: Workers, folder: _Folder, files: list[Path]) -> None:
        self._workers = workers
        self._folder = folder
        self._files = files

    def run(
        self, stages: Stages, inputs: Sequence[Input], progress: Progress
    ) -> Generator[NumberedChunk, None, None]:
        """As `stages.run(inputs)`, but the chunks may be cut elsewhere."""
        count = min(2 * self._workers.threads(), _MOST_SHARES)
        # Only the reader knows how far a limit takes it, and what it has counted on the way.
        limited = stages.cutter.max_steps is not None
        shares = stages.extractor.shares(inputs[0], 1 if limited else max(count, 1))
        own_inputs = [inputs] * len(shares)
        if not self._files or not (limited or self._reads_by_column(inputs[0].format)):
            columns = [share.columns for share in shares]
            calls = [partial(_divide, each, columns, self._folder) for each in inputs]
            if self._files:
                divided = self._workers.run(calls, partial(progress, "Reading files"))
            else:
                divided = [call() for call in calls]
            own_inputs = list(zip(*divided, strict=True))
        done = self._workers.run(
            [
                partial(_prepare, stages._replace(extractor=share), own, self._folder)
                for share, own in zip(shares, own_inputs, strict=True)
            ],
            partial(progress, "Preparing tables"),
        )
        paths = [path for path, _ in done]
        for divided_file in set(self._folder.path.iterdir()) - set(paths):
            divided_file.unlink()
        stages.extractor.join([own.extractor for _, own in done])
        vars(stages.cutter).update(vars(done[0][1].cutter))
        order = [table.name for table in stages.extractor.tables]
        with closing(_joined(paths, order)) as chunks, closing(one_ahead(chunks)) as ahead:
            yield from ahead

    def _reads_by_column(self, name: str) -> bool:
        return FORMATS[name].by_column and not any(map(is_compressed, self._files))


@contextmanager
def open_cluster(address: str, shared_dir: str, files: list[Path]) -> Iterator[Cluster]:
    """Workers often run as another user, so whoever can read the trace may add files to the folder.

    Those are pickles. Nobody can replace another's, and we load only those that a task names.
    """
    with scratch_folder(shared_dir, "--shared-dir") as folder, connected(address) as workers:
        readers = readers_of(files, folder)
        folder.chmod(stat.S_ISVTX | stat.S_ISGID | 0o700 | readers >> 1 | readers >> 2)
        workers.check(files, "all workers must see the trace at the same path")
        advice = "give a --shared-dir that all workers see at the same path"
        workers.check([folder], advice, os.W_OK)
        yield Cluster(workers, _Folder(folder, 0o600 | readers), files)


def _divide(source: Input, shares: list[list[str]], folder: _Folder) -> list[Input]:
    """For each share, an input that has only its columns."""
    names = list(dict.fromkeys(name for share in shares for name in share))
    with ExitStack() as stack, errors_naming(source.name):
        files = [stack.enter_context(folder.new_file()) for _ in shares]
        sheet = source.open()
        read = stack.enter_context(read_named(sheet, names))
        for samples, columns in stack.enter_context(closing(one_ahead(read))):
            found = dict(zip(names, map(_compact, columns), strict=True))
            for share, (_, save) in zip(shares, files, strict=True):
                save(Batch(samples, [found[name] for name in share]))
    return [
        source._replace(open=partial(_divided_sheet, path, share, sheet.warnings))
        for share, (path, _) in zip(shares, files, strict=True)
    ]


def _compact(column: Any) -> Any:
    """Arrow would pickle a slice with all that it was cut from."""
    return pa.concat_arrays([column]) if isinstance(column, pa.Array) else column


def _divided_sheet(path: Path, names: list[str], warnings: list[str]) -> Sheet:
    def read(positions: list[int]) -> Generator[Batch, None, None]:
        for samples, columns in _loaded(path):
            yield Batch(samples, [columns[position] for position in positions])

    return Sheet(names=names, read=read, warnings=warnings)


def _prepare(stages: Stages, inputs: Sequence[Input], folder: _Folder) -> tuple[Path, Stages]:
    stages = deepcopy(stages)  # a worker that runs a task again has the same arguments
    with folder.new_file() as (path, save), closing(stages.run(inputs)) as chunks:
        for chunk in chunks:
            save(chunk)
    return path, stages


def _loaded(path: Path) -> Generator[Any, None, None]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _joined(paths: Iterable[Path], order: list[str]) -> Generator[NumberedChunk, None, None]:
    """The shares have the same steps, in chunks of different sizes."""
    with ExitStack() as stack:
        shares = [stack.enter_context(closing(_loaded(path))) for path in paths]
        chunks: list[Any] = [next(share, None) for share in shares]
        used = [0] * len(shares)
        while all(chunks):
            steps = min(chunk[0] - first for chunk, first in zip(chunks, used, strict=True))
            parts: dict[str, Numbered] = {}
            for at, ((size, tables), first) in enumerate(zip(chunks, used, strict=True)):
                parts |= {name: own.part(first, first + steps) for name, own in tables.items()}
                used[at] += steps
                if used[at] == size:
                    chunks[at], used[at] = next(shares[at], None), 0
            yield steps, {name: parts[name] for name in order if name in parts}
        if any(chunks):
            raise Error("the workers read different numbers of steps; did the trace change?")
