"""Processor instructions that numba does not expose. For kernels only."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic

# How many items ahead a loop asks for the memory that it will need.
AHEAD = 16
FAR_AHEAD = 64  # for a loop that does little but wait for one cache line an item
GROUP = 16


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]`. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        offset = context.cast(builder, args[1], index, types.intp)
        emit_prefetch(builder, builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t))

    return types.void(array, index), generate


def _sum_first(_: Any, values: Any, start: Any, count: Any) -> Any:
    """Of the `GROUP` uint32 values from `start`, the sum of the first `count`, without a branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = cgutils.int32_t
        vector = ir.VectorType(int32, GROUP)
        data = context.make_array(values)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())
        limit = in_every_lane(builder, vector, builder.trunc(args[2], int32))
        wanted = builder.icmp_signed("<", ir.Constant(vector, list(range(GROUP))), limit)
        kept = builder.and_(builder.load(address, align=4), builder.sext(wanted, vector))
        name, kind = f"llvm.vector.reduce.add.v{GROUP}i32", ir.FunctionType(int32, [vector])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [kept])

    return types.uint32(values, types.int64, types.int64), generate


def _count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


def _view_at(_: Any, address: Any, like: Any) -> Any:
    """An array with the type and shape of `like`, in the memory at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(like)(context, builder, args[1])
        view.data = builder.inttoptr(args[0], view.data.type)
        return view._getvalue()

    return like(types.int64, like), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    int32 = cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, keep_close, as_data = int32(0), int32(3), int32(1)
    builder.call(instruction, [address, for_reading, keep_close, as_data])


def in_every_lane(builder: Any, vector: Any, value: Any) -> Any:
    lanes = ir.Constant(vector, None)
    for lane in range(vector.count):
        lanes = builder.insert_element(lanes, value, cgutils.int32_t(lane))
    return lanes


view_at = intrinsic(_view_at)
sum_first = intrinsic(_sum_first)
count_bits = intrinsic(_count_bits)
prefetch = intrinsic(_prefetch)
trailing_zeros = numbers.trailing_zeros
