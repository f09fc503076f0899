"""Reads a trace: files or arrays, to sheets, to blocks, to steps, to a prepared `Trace`."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import DEFAULT_BATCH_SIZE, ReadOptions, SampleOptions
from sim.support.progress import Progress, silent
from sim.support.units import counted, show_share
from sim.traces.formats import Input, inputs_of
from sim.traces.formats.files import DAMAGE, find_files
from sim.traces.formats.memory import memory_sheet
from sim.traces.merging import steps_in_batch, with_batch_size
from sim.traces.prepare import mlperf
from sim.traces.prepare.ahead import one_ahead
from sim.traces.prepare.batching import StepCutter
from sim.traces.prepare.block import Block
from sim.traces.prepare.builder import TraceBuilder
from sim.traces.prepare.extraction import Extractor
from sim.traces.prepare.ordering import sort_blocks
from sim.traces.sampling import sampled
from sim.traces.saved import is_prepared, open_prepared
from sim.traces.trace import Reading, Trace
from ssdcache.checks import one_of
from ssdcache.errors import InputError


def read_trace(source: Any, options: ReadOptions, progress: Progress = silent) -> Trace:
    """`source` is a path, several, arrays, a data frame, or a trace that is already prepared."""
    rate = options.sample if isinstance(options, SampleOptions) else None
    options = options.only(ReadOptions)
    if options.tables and options.table_rows:
        raise InputError("--tables and --table-rows both give heights; use one of them")
    if isinstance(source, Trace):
        return _from_prepared(source, options, rate)
    if options.model:
        one_of("--model", options.model, [mlperf.NAME])
    files = files_of(source)
    for file in files:
        with _blaming(str(file)):
            if not file.stat().st_size and len(files) == 1:
                raise InputError("the file is empty")
            if is_prepared(file):
                if len(files) > 1:
                    raise InputError("a prepared trace cannot be joined with other files")
                return _from_prepared(open_prepared(file), options, rate)
    inputs = [Input("arrays", "the arrays", lambda: memory_sheet(source))]
    read = partial(_read, inputs_of(files, options, _blaming) if files else inputs, files, progress)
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
    paths = [source] if isinstance(source, str | os.PathLike) else source
    named = isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
    return find_files(paths) if named else []


def _read(
    inputs: list[Input],
    files: list[Path],
    progress: Progress,
    options: ReadOptions,
    rate: float | None,
) -> Trace:
    with _blaming(inputs[0].name):
        first = inputs[0].open()
        extractor = Extractor(first, options)
    chosen = extractor.selection

    def blocks() -> Generator[Block, None, None]:
        for number, each in enumerate(inputs):
            with _blaming(each.name):
                yield from extractor.blocks(each.open() if number else first)

    batch_size = options.batch_size or (mlperf.BATCH_SIZE if options.model else DEFAULT_BATCH_SIZE)
    cutter, builder = StepCutter(batch_size, options.max_steps), TraceBuilder(rate)
    with closing(blocks()) as unsorted, closing(one_ahead(unsorted)) as ahead:
        ordered = sort_blocks(ahead, extractor.sort_keys) if extractor.sort_keys else ahead
        for chunk in cutter.chunks(ordered):
            builder.add(chunk, extractor.tables)
            progress("Reading steps", builder.steps, options.max_steps)

    with _blaming(
        inputs[0].name if len(inputs) == 1 else f"{inputs[0].name} and the files after it"
    ):
        if chosen.step and _out_of_order(cutter.labels, named_step=not options.step_column):
            if len(inputs) > 1 or options.order_by:
                raise InputError(
                    f"the values of {chosen.step!r} come back or go down, so the steps are not "
                    f"in order; --order-by {chosen.step} merges and sorts them"
                )
            return _read(inputs, files, progress, options.changed(order_by=chosen.step), rate)
        for parser in extractor.parsers.values():
            parser.check_lists()
        prepared = builder.finish(extractor.tables)
        if not len(prepared["rows"]):
            raise InputError("there are no lookups")
    notes = [*first.notes, *_notes(extractor, options)]
    notes.append(
        f"a step for each value of {chosen.step!r}"
        if chosen.step
        else f"{counted(batch_size, 'sample')} a step"
    )
    reading = Reading(
        format=inputs[0].format,
        files=list(map(str, files)),
        options=_as_json(options)
        | ({} if chosen.step else {"batch_size": batch_size})
        | ({"sample": rate} if rate else {}),
        left_out=chosen.left_out,
        notes=notes,
        warnings=[*first.warnings, *_warnings(extractor)],
    )
    return Trace(
        **prepared,
        reading=reading,
        samples=None if chosen.table else cutter.samples,
        skipped_lookups=sum(parser.skipped for parser in extractor.parsers.values()),
        step_time_ms=first.step_time_ms,
        batch_size=None if chosen.table and chosen.step else cutter.usual_size(),
    )


def _from_prepared(trace: Trace, options: ReadOptions, rate: float | None) -> Trace:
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
    given = {
        name: getattr(options, name)
        for name in options.declared
        if getattr(options, name) is not None
    }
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


def _notes(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    for parser in extractor.parsers.values():
        if parser.lists:
            yield f"{counted(parser.lists, 'cell')} of {parser.column!r} split as lists"
    if options.order_by:
        yield f"sorted by {extractor.selection.order!r}"


def _warnings(extractor: Extractor) -> Iterator[str]:
    if extractor.expanded:
        yield (
            f"Synthetic: --model expanded each sample from 26 lookups to MLPerf's "
            f"{sum(mlperf.MULTI_HOT_SIZES)}. The added rows are a hash of the real ones."
        )
    for parser in extractor.parsers.values():
        if parser.has_stray_text():
            yield (
                f"Column {parser.column!r} holds integers, but for "
                f"{counted(parser.others, 'cell')} read as "
                "other IDs. Check for a row of totals or units."
            )
        if padding := parser.likely_padding():
            yield (
                f"ID {padding[0]} is {show_share(padding[1])} of the lookups in {parser.column!r}. "
                f"If it is padding, drop it with --padding-id={padding[0]}."
            )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Put the file's name on whatever goes wrong in reading it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except UnicodeError as error:
        raise InputError(
            f"{name}: it is not text in the expected encoding ({error}); "
            "give --encoding, such as cp1252 or utf-16, or --format"
        ) from error
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"{name}: {cause}") from error
