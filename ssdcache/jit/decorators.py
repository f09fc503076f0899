"""How this project compiles with numba: the one place that sets its options.

Kernels never allocate: their callers hand in every array. That lets them run without reference
counting, whose atomic operations would otherwise dominate loops over named tuples of arrays.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit, types
from numba.extending import overload_method, register_jitable

from ssdcache.arrays import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}
# A kernel may call helpers from its own file and from these folders only.
_HELPER_FOLDERS = ("jit", "rows", "planner")
_registered_methods: set[str] = set()


def kernel(function: _Function) -> _Function:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    # Numba notices edits to a kernel's own file only. Its cache files are named after the
    # function, so this suffix retires them when a helper or a policy changes too.
    function.__qualname__ += f"_{_library_checksum():08x}"
    try:
        return cast(_Function, njit(cache=True, nogil=True, **_OPTIONS)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(_Function, njit(nogil=True, **_OPTIONS)(function))


def inline(function: _Function) -> _Function:
    """A helper that kernels inline. It stays callable as plain Python."""
    return cast(_Function, register_jitable(**_INLINED)(function))


def inline_methods(cls: _Class) -> _Class:
    """Let kernels call the methods of a `NamedTuple` of arrays.

    A kernel is compiled, and cached on disk, for each class that it is called with. Methods of
    the same name must have the same parameters in every class.
    """
    for name, method in vars(cls).items():
        if callable(method) and not name.startswith("_") and name not in _registered_methods:
            _registered_methods.add(name)
            _dispatch_on_class(name, method)
    return cls


def _dispatch_on_class(name: str, example: Callable[..., Any]) -> None:
    @functools.wraps(example)
    def choose(self: Any, *_: Any) -> Any:
        return getattr(self.instance_class, name, None)

    # Numba lets a function return a view only if it counts references. The arrays that a kernel
    # passes it have no counter, so nothing is counted even then.
    options = {**_INLINED, "_nrt": example.__annotations__.get("return") == Array}
    overload_method(types.BaseNamedTuple, name, jit_options=options, strict=False)(choose)


@functools.cache
def _library_checksum() -> int:
    library = Path(__file__).parents[1]
    files = (file for folder in _HELPER_FOLDERS for file in (library / folder).rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(files)))
