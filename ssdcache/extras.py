"""Optional dependencies."""

from importlib import import_module
from typing import Any

from ssdcache.errors import InputError


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is not installed; from ssdcache's checkout, run: pip install '.[{extra}]'"
        ) from error
