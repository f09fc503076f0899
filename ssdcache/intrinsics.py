"""Processor instructions that numba does not expose. For kernels only."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# How many items ahead a loop asks for the memory that it will need.
AHEAD = 16


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]`. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        offset = context.cast(builder, args[1], index, types.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        int32 = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, as_data = int32(0), int32(3), int32(1)
        builder.call(instruction, [address, for_reading, keep_close, as_data])

    return types.void(array, index), generate


def _popcount(_: Any, word: Any) -> Any:
    """The number of set bits in a 64-bit word."""
    return types.int64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


prefetch = intrinsic(_prefetch)
popcount = intrinsic(_popcount)
