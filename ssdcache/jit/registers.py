"""Lets the compiler keep a kernel's `scalars` in registers.

A scalar lives in an array, and any store to any array might overwrite it, so every use reloads it.
A copy on the kernel's own stack cannot be aliased, and is optimised like a local variable.
"""

from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ssdcache.jit.scalars import SCALARS_MARK


def _borrow(_: Any, state: Any) -> Any:
    """The same nested tuples, with a private copy of each `scalars` in them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        borrowed = args[0]
        for path, kind in _scalars_in(state, []):
            array = context.make_array(kind)(
                context, builder, builder.extract_value(borrowed, path)
            )
            words = len(kind.dtype.fields)
            copy = cgutils.alloca_once(builder, cgutils.intp_t, words)
            _copy_words(builder, array.data, copy, words)
            array.data = builder.bitcast(copy, array.data.type)
            borrowed = builder.insert_value(borrowed, array._getvalue(), path)
        return borrowed

    return state(state), generate


def _give_back(_: Any, borrowed: Any, state: Any) -> Any:
    """Write the copies back. A kernel that borrowed must call this before it returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for path, kind in _scalars_in(state, []):
            source, target = (
                context.make_array(kind)(context, builder, builder.extract_value(each, path)).data
                for each in args
            )
            _copy_words(builder, source, target, len(kind.dtype.fields))

    return types.void(borrowed, state), generate


def _scalars_in(kind: Any, path: list[int]) -> Iterator[tuple[list[int], Any]]:
    if isinstance(kind, types.BaseTuple):
        for at, member in enumerate(kind):
            yield from _scalars_in(member, [*path, at])
    elif isinstance(kind, types.Array) and SCALARS_MARK in getattr(kind.dtype, "fields", ()):
        yield path, kind


def _copy_words(builder: Any, source: Any, target: Any, words: int) -> None:
    source, target = (
        builder.bitcast(each, cgutils.intp_t.as_pointer()) for each in (source, target)
    )
    for word in map(cgutils.intp_t, range(words)):
        builder.store(builder.load(builder.gep(source, [word])), builder.gep(target, [word]))


borrow = intrinsic(_borrow)
give_back = intrinsic(_give_back)
