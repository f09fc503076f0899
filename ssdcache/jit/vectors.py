"""Loops over one row, in vector instructions. The intrinsics are for kernels only.

The compiler shapes a loop of unknown length for thousands of elements, and on a row the setting up
then costs more than the work. It also orders a sum to suit the processor. These loops are never
unrolled, round alike everywhere, and stop at the end of the shorter array.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ssdcache.arrays import LINE_BYTES
from ssdcache.jit.intrinsics import emit_prefetch, in_every_lane

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LINE_BYTES // 4)
_index = cgutils.intp_t


class _Pair:
    """Two contiguous float32 arrays, gone through in whole vectors and then one by one."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self._builder = builder
        self._arrays = [
            context.make_array(signature.args[at])(context, builder, args[at]) for at in (0, -1)
        ]
        lengths = [array.nitems for array in self._arrays]
        length = builder.select(builder.icmp_signed("<", *lengths), *lengths)
        whole = builder.and_(length, _index(-_VECTOR.count))
        self._spans = {_VECTOR: (_index(0), whole, _VECTOR.count), _FLOAT: (whole, length, 1)}

    @contextmanager
    def loop(self, kind: Any) -> Iterator[tuple[Any, list[Any]]]:
        """Gives the address in the first array, and the values in both."""
        builder = self._builder
        with _plain_loop(builder, *self._spans[kind]) as at:
            places = [
                builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer())
                for array in self._arrays
            ]
            yield places[0], [builder.load(place, align=4) for place in places]


def _scaling(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def typed(_: Any, target: Any, scale: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pair = _Pair(context, builder, signature, args)
            scales = {_VECTOR: in_every_lane(builder, _VECTOR, args[1]), _FLOAT: args[1]}
            for kind, factor in scales.items():
                with pair.loop(kind) as (place, (old, new)):
                    builder.store(combine(builder, old, builder.fmul(factor, new)), place, align=4)

        return _floats(target, source) and (types.void(target, types.float32, source), generate)

    return intrinsic(typed)


def _dot(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = _Pair(context, builder, signature, args)

        def add_products(initial: Any) -> Any:
            total = cgutils.alloca_once_value(builder, initial)
            with pair.loop(initial.type) as (_, factors):
                builder.store(builder.fadd(builder.load(total), builder.fmul(*factors)), total)
            return builder.load(total)

        sums = add_products(ir.Constant(_VECTOR, None))
        while half := sums.type.count // 2:
            mask = ir.VectorType(cgutils.int32_t, half)
            halves = (ir.Constant(mask, list(range(start, start + half))) for start in (0, half))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, lanes) for lanes in halves))
        return add_products(builder.bitcast(sums, _FLOAT))

    return _floats(first, second) and (types.float32(first, second), generate)


def _prefetch_first(_: Any, array: Any, count: Any) -> Any:
    """Start loading `array[:count]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        start, stop = (builder.ptrtoint(at, _index) for at in (data, builder.gep(data, [args[1]])))
        with _plain_loop(builder, builder.and_(start, _index(-LINE_BYTES)), stop, LINE_BYTES) as at:
            emit_prefetch(builder, builder.inttoptr(at, cgutils.voidptr_t))

    return types.void(array, types.intp), generate


def _floats(*arrays: Any) -> bool | None:
    """None tells numba that the types do not fit."""
    return all(each.layout == "C" and each.dtype == types.float32 for each in arrays) or None


@contextmanager
def _plain_loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    with cgutils.for_range_slice(builder, start, stop, _index(step)) as (at, _):
        yield at
        last_block = builder.block
    module = builder.module
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", cgutils.int32_t(1)]),
    ]
    # LLVM wants a loop's node to begin with itself.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *hints)
    last_block.terminator.set_metadata("llvm.loop", node)


set_scaled = _scaling(lambda builder, old, new: new)
"""`target[:] = scale * source`, given in that order."""
add_scaled = _scaling(lambda builder, old, new: builder.fadd(old, new))
"""`target += scale * source`."""
dot = intrinsic(_dot)
prefetch_first = intrinsic(_prefetch_first)
