"""Lets kernels call the methods of our named tuples.

They get a numba type of their own, so that the tuples of the program around us are left alone.
"""

import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from numba import types
from numba.core import boxing
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, overload_method, register_model, typeof_impl, unbox

from ssdcache.jit.decorators import INLINED, UNCACHED
from ssdcache.jit.sources import source_checksum

_Class = TypeVar("_Class", bound=type)
# Numba binds a method's parameters by its name. So each method is known to it under an alias
# that spells them out, and two classes may give one name different parameters.
_aliases: dict[tuple[type, str], str] = {}
_foreign_classes = count()


class TupleWithMethods(types.NamedTuple):  # type: ignore[misc]
    pass


class _Ours(tuple[Any, ...], metaclass=ABCMeta):
    """Classes join this, and not numba's own table, which another thread may be reading."""


class _Methods(AttributeTemplate):  # type: ignore[misc]
    key = TupleWithMethods

    def generic_resolve(self, kind: Any, name: str) -> Any:
        alias = _aliases.get((kind.instance_class, name))
        return alias and self.context.resolve_getattr(kind, alias)


class _PassedWhole(models.TupleModel):  # type: ignore[misc]
    """Numba would spell out each field of each array at every call, which is slow to compile."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    from_argument = as_argument


register_model(TupleWithMethods)(_PassedWhole)
unbox(TupleWithMethods)(boxing.unbox_tuple)
infer_getattr(_Methods)


def inline_methods(cls: _Class) -> _Class:
    """For a `NamedTuple` of arrays. A kernel is compiled, and cached, for each class it meets.

    A large tuple compiles faster with this even if it has no methods, as it is then passed whole.
    """
    # Numba tells tuples apart by their names, both when it dispatches and on the disk.
    if cls.__module__.partition(".")[0] in ("ssdcache", "sim"):
        cls.__name__ += f"_{source_checksum(Path(inspect.getfile(cls))):08x}"
    else:
        cls.__name__ += f"_{UNCACHED}{next(_foreign_classes)}"
    _Ours.register(cls)
    for name, method in vars(cls).items():
        if callable(method) and not name.startswith("_"):
            alias = f"{name}({', '.join(inspect.signature(method).parameters)})"
            if alias not in _aliases.values():
                _dispatch_on_class(alias, name, method)
            _aliases[cls, name] = alias
    return cls


def _type_of(value: tuple[Any, ...], context: Any) -> TupleWithMethods:
    return TupleWithMethods([typeof_impl(member, context) for member in value], type(value))


typeof_impl.register(_Ours)(_type_of)


def _dispatch_on_class(alias: str, name: str, example: Callable[..., Any]) -> None:
    @functools.wraps(example)
    def choose(self: Any, *_: Any) -> Any:
        return getattr(self.instance_class, name)

    overload_method(TupleWithMethods, alias, jit_options=INLINED, strict=False)(choose)
