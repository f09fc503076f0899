"""How options are declared. One declaration gives a flag, its help and a typed keyword."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import update_wrapper
from typing import Any, ClassVar, Generic, ParamSpec, Self, TypeVar, dataclass_transform, get_args

from sim.support.parsers import Parser
from ssdcache.errors import InputError

_Given = TypeVar("_Given")
_Parsed = TypeVar("_Parsed")
_Group = TypeVar("_Group", bound="OptionGroup")
_Result = TypeVar("_Result")
_Call = ParamSpec("_Call")


class Option(Generic[_Given, _Parsed]):
    """Users give a `_Given`, or None for the default, and the code reads a `_Parsed`.

    Without `help` it is a keyword only. Braces in `help` name a list that the command line fills.
    """

    def __init__(
        self, parse: Parser[_Parsed], placeholder: str = "", help: str = "", default: Any = None
    ) -> None:
        self.parse = parse
        self.placeholder = placeholder
        self.help = help
        self.default = default

    def __set_name__(self, group: type, name: str) -> None:
        self.name, self.flag = name, f"--{name.replace('_', '-')}"
        self.given_type = get_args(inspect.get_annotations(group)[name])[0]

    def __get__(self, options: "OptionGroup", group: type) -> _Parsed:
        parsed: _Parsed = vars(options)[self.name]
        return parsed

    def __set__(self, options: "OptionGroup", value: _Given | None) -> None:
        written = self.default if value is None else value
        vars(options)[self.name] = None if written is None else self.parse(self.flag, written)


@dataclass_transform(kw_only_default=True)
class OptionGroup:
    """A group of `Option`s, which are parsed when it is made. Groups combine by inheritance.

    Annotations without a value, in a class that is not `kw_only`, are positional arguments.
    """

    title: ClassVar[str] = ""
    declared: ClassVar[dict[str, Option[Any, Any]]] = {}
    positional: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        own = {name: member for name, member in vars(cls).items() if isinstance(member, Option)}
        bases = [base for base in cls.__bases__ if issubclass(base, OptionGroup)]
        cls.declared = {k: v for base in bases for k, v in base.declared.items()} | own
        cls.positional = {k: v for base in bases[::-1] for k, v in base.positional.items()}
        cls.positional |= {} if kw_only else inspect.get_annotations(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        for name in keywords.keys() - self.declared.keys() - self.positional.keys():
            close = get_close_matches(name, self.declared, 1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"there are {', '.join(self.declared)}"
            )
            raise InputError(f"unknown option {name!r}; {hint}")
        bound = self.signature().bind(*arguments, **keywords).arguments
        for name in [*self.positional, *self.declared]:
            setattr(self, name, bound.get(name))
        self._given = {k: v for k, v in bound.items() if k in self.declared and v is not None}

    @classmethod
    def signature(cls) -> inspect.Signature:
        new = inspect.Parameter
        parameters = [
            new(name, new.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in cls.positional.items()
        ]
        parameters += [
            new(name, new.KEYWORD_ONLY, default=option.default, annotation=option.given_type | None)
            for name, option in cls.declared.items()
        ]
        return inspect.Signature(parameters)

    def given(self) -> dict[str, Any]:
        """As the user wrote them, without those that were left to their defaults."""
        return dict(self._given)

    def only(self, group: type[_Group]) -> _Group:
        part = object.__new__(group)
        vars(part).update({name: vars(self)[name] for name in group.declared})
        part._given = {name: v for name, v in self._given.items() if name in group.declared}
        return part

    def changed(self, **keywords: Any) -> Self:
        other = self.only(type(self))
        for name, value in keywords.items():
            setattr(other, name, value)
        other._given |= keywords
        return other


def takes(
    options: Callable[_Call, _Group],
) -> Callable[[Callable[[_Group], _Result]], Callable[_Call, _Result]]:
    """Turns a function of an `OptionGroup` into one of its keywords, for editors and `help`."""

    def decorate(function: Callable[[_Group], _Result]) -> Callable[_Call, _Result]:
        def call(*arguments: _Call.args, **keywords: _Call.kwargs) -> _Result:
            return function(options(*arguments, **keywords))

        signature = options.signature().replace(  # type: ignore[attr-defined]
            return_annotation=function.__annotations__["return"]
        )
        update_wrapper(call, function, ("__module__", "__name__", "__qualname__", "__doc__"))
        vars(call)["__signature__"] = signature
        return call

    return decorate
