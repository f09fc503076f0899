"""How policies and prefetchers are spelled: `NAME:key=value`, where NAME may be a user's file."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError

USERS_MODULE = "ssdcache_users_file"
Arguments = tuple[tuple[str, Any], ...]
_numbers = count()


class Parameter(NamedTuple):
    """It takes one of `words` or, with `most`, a whole number. The first word is its default."""

    words: tuple[str, ...] = ()
    default: int | None = None
    least: int = 1
    most: int | None = None

    def checked(self, name: str, value: object) -> int | str:
        if self.most is None or (self.words and isinstance(value, str)):
            return one_of(name, value, self.words)
        return whole_number(name, value, self.least, self.most)


@dataclass(frozen=True)
class UsersFile:
    """As it was when it was named, so that an edit cannot change a cache that is running."""

    path: str
    source: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.path


class Spelled(NamedTuple):
    name: str
    given: dict[str, Any]  # a value that stands alone has the key ""

    def read_file(self) -> UsersFile | None:
        if not self.name.endswith(".py"):
            return None
        path = Path(self.name).resolve()
        try:
            return UsersFile(str(path), path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error

    def arguments(self, parameters: Mapping[str, Parameter]) -> Arguments:
        """All that are declared, with their defaults."""
        if unknown := self.given.keys() - parameters.keys():
            takes = ", ".join(f"{key}=" for key in parameters if key) or "no parameters"
            what = min(unknown) or self.given[""]
            raise InputError(f"{self.name} does not take {what!r}; it takes {takes}")
        return tuple(
            (key, own.checked(f"{self.name}'s {key or 'number'}", self.given[key]))
            if key in self.given
            else (key, own.words[0] if own.words else own.default)
            for key, own in parameters.items()
        )


def split(text: str) -> Spelled:
    name, *parts = (part.strip() for part in text.split(":"))
    pairs = [part.rpartition("=")[::2] for part in parts]
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"{text} gives a parameter twice")
    return Spelled(name, {key: _value(value) for key, value in pairs})


def joined(name: str, arguments: Arguments, parameters: Mapping[str, Parameter]) -> str:
    """Without the defaults, so that one scheme has one name."""
    defaults = dict(Spelled(name, {}).arguments(parameters))
    shown = (
        f"{key}={value}" if key else str(value)
        for key, value in arguments
        if not key or key not in defaults or value != defaults[key]
    )
    return ":".join([name, *shown])


def users_create(file: UsersFile, *positional: Any, **given: Any) -> Callable[[], Any]:
    """The call of the file's `create`, whose arguments are checked at once."""
    create = getattr(users_module(file), "create", None)
    if not callable(create):
        raise InputError(f"{file} must define a function `create`")
    try:
        inspect.signature(create).bind(*positional, **given)
    except TypeError as error:
        raise InputError(f"`create` in {file}: {error}") from error

    def call() -> Any:
        try:
            return create(*positional, **given)
        except Exception as error:
            raise InputError(f"`create` in {file} failed: {error!r}") from error

    return call


@functools.cache
def users_module(file: UsersFile) -> ModuleType:
    module = ModuleType(f"{USERS_MODULE}_{next(_numbers)}")
    module.__file__, sys.modules[module.__name__] = file.path, module
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise InputError(f"{file} failed: {error!r}") from error
    return module


def _value(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
