"""The public surface as a set of lines: names, parameters, flags and JSON keys.

Run as a script on a released commit, it prints what goes into `tests/releases/COMMIT.txt`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np

import sim
import ssdcache
from sim.cli.main import run
from sim.cli.parser import build_parser

_PROTOCOLS = ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
_COMMANDS = {
    "generate": "generate --out t.parquet --table-rows 3000,40 --steps 60 --batch-size 64",
    "convert": "convert t.parquet --out t.npz",
    "inspect": "inspect t.parquet",
    "mrc": "mrc t.parquet",
    "simulate": "simulate t.parquet",
    "sweep": "simulate t.parquet --policy lru --prefetch none,lookahead:1 --cache 0,64",
    "job": "simulate t.parquet --ranks 2 --place hbm:0-1MiB:inf --details",
    "replay": "replay t.parquet --step-time 1us --device sata --verify --page-cache",
    "tune": "tune t.parquet --hit-rate 0.5 --export stats.json",
    "no tuning": "tune t.parquet --hit-rate 0.999 --policy fbgemm,lru",
}
# A program that leaves an option out relies on its default.
_DEFAULTS = re.compile(r"simulate\.runs\[\]\.config\.\w+")


def surface():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return {*_names(), *_flags(), *_documents(), *_statistics()}


def _names():
    for package in (ssdcache, sim):
        for name in package.__all__:
            yield from _describe(f"{package.__name__}.{name}", getattr(package, name))


def _describe(path, thing):
    yield path
    if inspect.isfunction(thing):
        yield from _parameters(path, thing)
    if not inspect.isclass(thing):
        return
    if issubclass(thing, Exception):
        yield from (f"{path} is a {base.__name__}" for base in thing.__mro__[1:-1])
        return
    # Steps, statistics and results are handed to users, who never make one.
    if path.startswith("ssdcache.") and thing not in (ssdcache.Step, ssdcache.StepStats):
        yield from _parameters(path, thing)
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    yield from (f"{path}.{field.name}" for field in fields if field.name[0] != "_")
    for name in dir(thing):
        if name[0] != "_" or name in _PROTOCOLS:
            yield from _describe(f"{path}.{name}", getattr(thing, name))


def _parameters(path, function):
    required = []
    parameters = inspect.signature(function).parameters.values()
    for at, parameter in enumerate(each for each in parameters if each.name != "self"):
        if parameter.kind == parameter.VAR_KEYWORD and path.startswith("sim."):
            yield from (f"{path}({name}=)" for name in _keywords(function, len(required)))
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        yield f"{path}({parameter.name}=)"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{path}({parameter.name}) at {at}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif isinstance(parameter.default, int | float | str | tuple):
            yield f"{path}({parameter.name}={parameter.default!r})"
    yield f"{path} requires ({', '.join(required)})"


def _keywords(function, positionals):
    try:
        function(*[np.arange(3), "out"][-positionals:], zzzz=1)
    except ssdcache.InputError as error:
        return str(error).partition("there are ")[2].split(", ")


def _flags():
    [commands] = build_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            value = "" if action.nargs == 0 else " VALUE"
            yield from (f"ssdcache {command} {flag}{value}" for flag in action.option_strings)
        required = [action.dest for action in parser._actions if action.required]
        yield f"ssdcache {command} requires ({', '.join(required)})"


def _documents():
    for name, command in _COMMANDS.items():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            run([*command.split(), "--json"])
        yield from _keys(name, json.loads(out.getvalue()))
    yield from _keys("export", json.loads(Path("stats.json").read_text()))


def _keys(path, node):
    if isinstance(node, list):
        for item in node:
            yield from _keys(f"{path}[]", item)
    elif isinstance(node, dict):
        for key, child in node.items():
            yield f"{path}.{key}"
            # The statistics of one metric stand for those of all.
            if not path.endswith("per_step") or key == "stall_ms":
                yield from _keys(f"{path}.{key}", child)
    elif _DEFAULTS.fullmatch(path):
        yield f"{path} = {node!r}"


def _statistics():
    windows = type("Windows", (list,), {"report": list.append})()
    options = {"dim": 4, "cache_rows": 32, "l2_rows": 8, "reporters": [windows]}
    with ssdcache.EmbeddingCache("rows.db", **options) as cache:
        [step] = cache.steps([np.arange(99)])
    yield from (f"step.stats.{name}" for name in step.stats)
    yield from (f"window.averages.{name}" for name in windows[0].averages)
    yield from (f"window.fbgemm_events.{name}" for name in windows[0].fbgemm_events())


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
