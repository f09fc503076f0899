"""Spells out a command for the user to run next."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sim.options import ReadOptions
from sim.support.declaring import Option, OptionGroup
from sim.support.parsers import repeated, switch
from sim.traces.read import paths_of
from sim.traces.trace import Trace

WHOLE_TRACE = "TRACE"  # stands for one that was not given as files, or only as a sample


def command_line(
    command: type[OptionGroup], source: Any, trace: Trace | None, flags: Mapping[str, Any]
) -> str:
    """It reads `trace` from `source` as it was read before."""
    paths = [os.fspath(path) for path in paths_of(source)]
    read = trace.reading.options if trace and not paths else {}  # of one that was read beforehand
    flags = {
        **{name: value for name, value in read.items() if name in ReadOptions.declared},
        **flags,
    }
    if not (paths and trace) or (trace.sample and "sample" not in trace.reading.options):
        paths = [WHOLE_TRACE]
    paths = [f"./{path}" if path.startswith("-") else path for path in paths]
    words = (
        word for name, value in flags.items() for word in _words(command.declared[name], value)
    )
    return shlex.join(["ssdcache", command.__name__.lower(), *paths, *words])


def _words(option: Option[Any, Any], value: Any) -> Iterator[str]:
    if value is None:
        return
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(map(str, value if several else [value]))
    for text in items if option.parse is repeated else [",".join(items)]:
        if option.parse is switch:
            yield option.flag if switch(option.flag, text) else f"--no-{option.flag[2:]}"
        else:
            yield from [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]
