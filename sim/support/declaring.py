"""How options are declared. One declaration gives a flag, its help and a typed keyword."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import update_wrapper
from itertools import product
from typing import Any, ClassVar, Generic, ParamSpec, Self, TypeVar, dataclass_transform, get_args

from sim.support.parsers import Parser, as_list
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
        values: list[_Parsed] = options.values(self.name)
        if len(values) > 1:
            raise InputError(f"{self.flag} takes one value in this command")
        return values[0]

    def __set__(self, options: "OptionGroup", value: _Given | None) -> None:
        written = self.default if value is None else value
        if written is None:
            vars(options)[self.name] = [None]
        else:
            items = self.items(written) if options.sweeps else [written]
            vars(options)[self.name] = [self.parse(self.flag, item) for item in items]

    def items(self, written: Any) -> list[Any]:
        return [written]


class Swept(Option[_Given, _Parsed]):
    """A setting of a run. A command that sweeps takes a sequence or a comma list of them."""

    def items(self, written: Any) -> list[Any]:
        if re.fullmatch(r"\d{1,3}(,\d{3})+", str(written)):
            with suppress(InputError):  # unless it takes one number that is written so
                self.parse(self.flag, written)
                return [written]
        items = as_list(self.flag, written)
        for item in items[1:]:
            if isinstance(item, str) and re.match(r"0\d", item):
                raise InputError(f"{self.flag} cannot be {item!r}; write a number without commas")
        return items


@dataclass_transform(kw_only_default=True)
class OptionGroup:
    """A group of `Option`s, which are parsed when it is made. Groups combine by inheritance.

    Annotations without a value, in a class that is not `kw_only`, are positional arguments.
    """

    title: ClassVar[str] = ""
    sweeps: ClassVar[bool] = False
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

    def values(self, name: str) -> list[Any]:
        """All that were listed for an option, where reading it gives the only one."""
        listed: list[Any] = vars(self)[name]
        return listed

    def combinations(self, *names: str) -> Iterator[Self]:
        """A copy for each choice of one value for those options. The last changes fastest."""
        for chosen in product(*map(self.values, names)):
            other = self.only(type(self))
            vars(other).update({name: [one] for name, one in zip(names, chosen, strict=True)})
            yield other

    def only(self, group: type[_Group]) -> _Group:
        """What that group declares and this one does not has its default."""
        part = object.__new__(group)
        for name in group.declared:
            if name in self.declared:
                vars(part)[name] = self.values(name)
            else:
                setattr(part, name, None)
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
