"""Reads a trace: files or arrays, to sheets, to blocks, to steps, to a prepared `Trace`."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sim.options import DEFAULT_BATCH_SIZE, Convert, JobOptions, ReadOptions, SampleOptions
from sim.support.progress import Progress, silent
from sim.support.units import counted, listing
from sim.traces.formats import inputs_of
from sim.traces.formats.files import errors_naming, find_files, natural_key, side_files
from sim.traces.formats.memory import memory_sheet
from sim.traces.formats.partitions import with_partitions
from sim.traces.formats.sheet import Input, Sheet
from sim.traces.merging import for_ranks, steps_in_batch, with_batch_size
from sim.traces.prepare import mlperf
from sim.traces.prepare.batching import StepCutter
from sim.traces.prepare.builder import TraceBuilder
from sim.traces.prepare.extraction import Extractor, UnfitColumnsError
from sim.traces.prepare.remarks import notes_on, warnings_on
from sim.traces.prepare.selection import Selection
from sim.traces.prepare.stages import Stages
from sim.traces.sampling import sampled
from sim.traces.saved import is_prepared, open_prepared
from sim.traces.trace import Reading, Trace
from ssdcache.checks import one_of
from ssdcache.errors import InputError

if TYPE_CHECKING:
    from sim.traces.prepare.cluster import Cluster

# Is shown the first file's sheet, and what took IDs from it, once the trace has been read.
Examiner = Callable[[Sheet, Extractor], None]


class _Source(NamedTuple):
    inputs: list[Input]
    files: list[Path]
    aside: list[Path]  # files that were named, or lie in a named folder, but are no data
    progress: Progress
    ranks: int | None  # of the job, if each is to keep its recorded batch
    cluster: "Cluster | None"
    examine: Examiner | None


def read_trace(
    source: Any, options: ReadOptions, progress: Progress = silent, examine: Examiner | None = None
) -> Trace:
    """`source` is a path, several, arrays, a data frame, or a trace that is already prepared."""
    keeps_batches = isinstance(options, JobOptions) and not options.batch_size
    ranks = set(options.values("ranks")) if keeps_batches else {None}
    only = next(iter(ranks)) if len(ranks) == 1 else None
    trace = _read_source(source, options, progress, only, examine)
    if len(ranks) > 1 and trace.world_size and not trace.rebatched:
        raise InputError(
            "each of these --ranks would make another global batch of the recording; give one at a "
            "time, or one --batch-size for all"
        )
    return trace


def _read_source(
    source: Any,
    options: ReadOptions,
    progress: Progress,
    ranks: int | None,
    examine: Examiner | None,
) -> Trace:
    rate = options.sample if isinstance(options, SampleOptions) else None
    call, options = options, options.only(ReadOptions)
    remote = call if isinstance(call, Convert) and (call.cluster or call.shared_dir) else None
    if remote and not remote.cluster:
        raise InputError("--shared-dir is for a --cluster; give that too, or leave it out")
    if options.tables and options.table_rows:
        raise InputError("--tables and --table-rows both give heights; use one of them")
    if isinstance(source, Trace):
        return _from_prepared(for_ranks(source, ranks), options, rate, remote)
    if options.model:
        one_of("--model", options.model, [mlperf.NAME])
    files = files_of(source)
    aside = side_files(files)
    files = sorted(set(files) - set(aside), key=lambda file: natural_key(str(file)))
    for file in files:
        with errors_naming(file):
            if not file.stat().st_size and len(files) == 1:
                raise InputError("the file is empty")
            if is_prepared(file):
                if len(files) > 1:
                    raise InputError("a prepared trace cannot be joined with other files")
                return _from_prepared(for_ranks(open_prepared(file), ranks), options, rate, remote)
    inputs = [Input("arrays", "the arrays", lambda: memory_sheet(source))]
    if files:
        # Workers have another working directory.
        found = [file.absolute() for file in files] if remote else files
        inputs = with_partitions(inputs_of(found, options), paths_of(source))
    with _cluster_for(remote, files) as cluster:
        opened = _Source(inputs, files, aside, progress, ranks, cluster, examine)
        return _read_batches(opened, options, rate)


def _cluster_for(call: Convert | None, files: list[Path]) -> AbstractContextManager[Any]:
    if not (call and call.cluster):
        return nullcontext()
    from sim.traces.prepare.cluster import open_cluster

    folder = call.shared_dir or str(Path(call.out).parent)
    return open_cluster(call.cluster, folder, [file.absolute() for file in files])


def _read_batches(source: _Source, options: ReadOptions, rate: float | None) -> Trace:
    read = partial(_read_fit_columns, source)
    trace = read(options, None if rate == 1 else rate)
    together = steps_in_batch(trace, options.batch_size)
    # Only now is the recorded size known. Steps must be merged before they are counted or sampled.
    if together > 1 and (trace.sample or options.max_steps):
        most = options.max_steps and options.max_steps * together
        longer = read(options.changed(max_steps=most), None)
        trace = replace(longer, reading=replace(longer.reading, options=trace.reading.options))
    return _at_rate(with_batch_size(trace, options.batch_size), rate)


def files_of(source: Any) -> list[Path]:
    """The files that `source` names. Arrays name none."""
    return find_files(paths_of(source))


def paths_of(source: Any) -> list[Any]:
    paths = [source] if isinstance(source, str | os.PathLike) else source
    named = isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
    return list(paths) if named else []


def _read_fit_columns(source: _Source, options: ReadOptions, rate: float | None) -> Trace:
    """A column that was wrongly guessed to hold IDs costs a fresh start, and not the run."""
    unfit: dict[str, str] = {}
    while True:
        try:
            return _read(source, options, rate, unfit)
        except UnfitColumnsError as error:
            unfit |= error.faults


def _read(
    source: _Source, options: ReadOptions, rate: float | None, unfit: dict[str, str]
) -> Trace:
    inputs = source.inputs
    with errors_naming(inputs[0].name):
        first = inputs[0].open()
        if source.ranks and first.for_ranks and source.ranks != first.world_size:
            first = first.for_ranks(source.ranks)
        extractor = Extractor(first, options, unfit)
    chosen = extractor.selection
    apart = len(inputs) > 1 and not options.order_by and _lies_apart(first, chosen)
    if apart and chosen.step and (chosen.step in first.partitions or not options.step_column):
        return _read(source, options.changed(order_by=chosen.step), rate, unfit)

    batch_size = options.batch_size or (mlperf.BATCH_SIZE if options.model else DEFAULT_BATCH_SIZE)
    cutter, builder = StepCutter(batch_size, options.max_steps), TraceBuilder(rate)
    stages = Stages(extractor, cutter, rate)
    if source.cluster:
        chunks = source.cluster.run(stages, inputs, source.progress)
    else:
        chunks = stages.run([inputs[0]._replace(open=lambda: first), *inputs[1:]])
    with closing(chunks):
        for chunk in chunks:
            builder.add(*chunk)
            source.progress("Reading steps", builder.steps, options.max_steps)

    with errors_naming(inputs[0].name + (" and the files after it" if len(inputs) > 1 else "")):
        if chosen.step and _out_of_order(cutter.labels, named_step=not options.step_column):
            if len(inputs) > 1 or options.order_by:
                raise InputError(
                    f"the values of {chosen.step!r} come back or go down, so the steps are not "
                    f"in order; --order-by {chosen.step} merges and sorts them"
                )
            return _read(source, options.changed(order_by=chosen.step), rate, unfit)
        extractor.finish()
        prepared = builder.finish(extractor.tables)
        if not len(prepared["rows"]):
            raise InputError("there are no lookups")
        if source.examine:
            source.examine(first, extractor)
    notes = [*first.notes, *notes_on(extractor, options)]
    if source.aside:
        notes.append(f"passed over {listing((file.name for file in source.aside), 3)}")
    warnings = list(warnings_on(extractor, first, options))
    if apart and not chosen.step and first.partitions[0] != "rank":
        warnings.append(
            f"The folders of {first.partitions[0]!r} were read one after another, which is hardly "
            "the order of a job's lookups. To interleave them, give --step-column or --order-by."
        )
    usual = None if chosen.table and chosen.step else cutter.usual_size()
    if chosen.step:
        size = f", of {counted(usual, 'sample')}" if usual else ""
        notes.append(f"a step for each value of {chosen.step!r}{size}")
    else:
        notes.append(f"{counted(batch_size, 'sample')} a step")
    reading = Reading(
        format=inputs[0].format,
        files=list(map(str, source.files)),
        options=_as_json(options)
        | ({} if chosen.step else {"batch_size": batch_size})
        | ({"sample": rate} if rate else {}),
        left_out=chosen.left_out,
        notes=notes,
        warnings=warnings,
    )
    return Trace(
        **prepared,
        reading=reading,
        samples=None if chosen.table else cutter.samples,
        skipped_lookups=sum(parser.met["skipped"] for parser in extractor.parsers.values()),
        step_time_ms=first.step_time_ms,
        world_size=first.world_size,
        ranks_per_host=first.ranks_per_host,
        optimizer=first.optimizer,
        sharding=first.sharding,
        batch_size=usual,
    )


def _from_prepared(
    trace: Trace, options: ReadOptions, rate: float | None, remote: Convert | None
) -> Trace:
    if remote:
        raise InputError("the trace is already prepared, so leave --cluster out")
    fixed = _as_json(options)
    if not (trace.sample and steps_in_batch(trace, options.batch_size) > 1):
        fixed.pop("batch_size", None)
    if given := [options.declared[name].flag for name in fixed]:
        raise InputError(
            f"the steps and keys of a prepared trace are fixed, so {', '.join(given)} cannot "
            "apply; convert the original again"
        )
    return _at_rate(with_batch_size(trace, options.batch_size), rate)


def _at_rate(trace: Trace, rate: float | None) -> Trace:
    if rate is None or rate == trace.rate:
        return trace
    if trace.sample:
        raise InputError(
            f"the trace is already a sample of {trace.rate:g}; leave --sample out, or convert "
            "the original again"
        )
    reading = replace(trace.reading, options=trace.reading.options | {"sample": rate})
    return replace(sampled(trace, rate), reading=reading)


def _as_json(options: ReadOptions) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in options.declared}
    given = {name: value for name, value in values.items() if value is not None}
    return given | ({"tables": options.tables.path} if options.tables else {})


def _out_of_order(labels: list[Any], named_step: bool) -> bool:
    """Any grouping must keep its groups together. A column named `step` must also count up."""
    steps = np.concatenate(labels or [np.zeros(0, np.int64)])
    if named_step and (steps < 0).any() and (steps >= 0).any():
        raise InputError(
            f"the step column has numbers, but step {(steps < 0).argmax():,} is not one"
        )
    if named_step and (steps >= 0).all():
        return bool((np.diff(steps) < 0).any())
    return len(np.unique(steps)) < len(steps)


def _lies_apart(sheet: Sheet, chosen: Selection) -> bool:
    """Whether folders cut the trace by table, feature or rank, so that a step lies in several."""
    outer = takewhile(lambda name: name != chosen.step, sheet.partitions)
    apart = [name in (chosen.table, *chosen.features, "rank") for name in outer]
    return bool(apart) and all(apart)
