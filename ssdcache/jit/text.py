"""Goes through text many bytes at a time. For kernels only, and nothing here checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ssdcache.jit.intrinsics import in_every_lane

BLOCK_BYTES = 32
_BLOCK = ir.VectorType(ir.IntType(8), BLOCK_BYTES)


def _places_of(_: Any, data: Any, start: Any, first: Any, second: Any) -> Any:
    """A bit for each byte of the block from `start` that is one of those two, the first lowest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = builder.load(_block_at(context, builder, data, *args[:2]), align=1)
        wanted = (in_every_lane(builder, _BLOCK, byte) for byte in args[2:])
        found = builder.or_(*(builder.icmp_unsigned("==", block, each) for each in wanted))
        return builder.zext(builder.bitcast(found, ir.IntType(BLOCK_BYTES)), ir.IntType(64))

    return types.int64(data, types.int64, types.uint8, types.uint8), generate


def _copy_block(_: Any, source: Any, start: Any, target: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        block = builder.load(_block_at(context, builder, source, *args[:2]), align=1)
        builder.store(block, _block_at(context, builder, target, *args[2:]), align=1)

    return types.void(source, types.int64, target, types.int64), generate


def _block_at(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), _BLOCK.as_pointer())


places_of = intrinsic(_places_of)
copy_block = intrinsic(_copy_block)
