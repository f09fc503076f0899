"""Imports that wait: exports, so that `--help` need not load numba, and optional dependencies."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ssdcache.errors import InputError


def lazy_exports(package: str, **modules: str) -> Callable[[str], object]:
    """A module-level `__getattr__` that finds each name in the submodule given for it."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find


def import_extra(module: str, extra: str, failure: type[Exception] = InputError) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise failure(
            f"{module} is not installed; from ssdcache's checkout, run: pip install '.[{extra}]'"
        ) from error
