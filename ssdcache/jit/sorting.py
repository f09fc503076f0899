"""Sorts a few integers in vector registers, with no branch to mispredict. For kernels only."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ssdcache.jit.intrinsics import in_every_lane

WAYS, WAY_BITS = 32, 5
LANES = 8
# The lanes whose numbers differ by each of these in turn are compared: a bitonic network.
_MASKS = (1, 3, 1, 7, 2, 1, 15, 4, 2, 1, 31, 8, 4, 2, 1)


def _rank_ways(_: Any, stamps: Any, above: Any, then: Any, ranking: Any) -> Any:
    """Sorts `WAYS` stamps into entries of `cost << (WAY_BITS + 1) | way`. A tie never swaps.

    A stamp costs its magnitude or, if it exceeds `above`, costs `then`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, target = (
            _vector_at(context, builder, *pair, WAYS)
            for pair in ((stamps, args[0]), (ranking, args[3]))
        )
        vector = source.type.pointee

        def each(values: Iterable[int]) -> Any:
            return ir.Constant(vector, list(values))

        limit, raised = (in_every_lane(builder, vector, arg) for arg in args[1:3])
        own = builder.load(source, align=4)
        costs = builder.select(
            builder.icmp_signed("<", own, each([0] * WAYS)), builder.neg(own), own
        )
        costs = builder.select(builder.icmp_signed(">", own, limit), raised, costs)
        entries = builder.shl(costs, each([WAY_BITS + 1] * WAYS))
        entries = builder.or_(entries, each(range(WAYS)))
        for mask in _MASKS:
            upper = [lane > lane ^ mask for lane in range(WAYS)]
            # The spare bit settles a tie before the way can.
            entries = builder.or_(entries, each(WAYS * is_upper for is_upper in upper))
            others = builder.shuffle_vector(entries, entries, _lanes(n ^ mask for n in range(WAYS)))
            least, most = (
                builder.select(builder.icmp_signed(order, entries, others), entries, others)
                for order in "<>"
            )
            picks = _lanes(lane + WAYS * is_upper for lane, is_upper in enumerate(upper))
            entries = builder.and_(builder.shuffle_vector(least, most, picks), each([~WAYS] * WAYS))
        builder.store(entries, target, align=4)

    return types.void(stamps, stamps.dtype, stamps.dtype, ranking), generate


def _insert_in_order(_: Any, keys: Any, rows: Any, held: Any, key: Any, row: Any) -> Any:
    """Of `LANES` keys and their rows, the first `held` ascend. Returns the pair that falls out."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = [
            _vector_at(context, builder, *pair, LANES)
            for pair in ((keys, args[0]), (rows, args[1]))
        ]
        olds = [builder.load(place, align=4) for place in places]
        news = [
            in_every_lane(builder, old.type, new) for old, new in zip(olds, args[3:], strict=True)
        ]
        numbers = ir.Constant(olds[0].type, list(range(LANES)))
        in_use = builder.icmp_signed("<", numbers, in_every_lane(builder, numbers.type, args[2]))
        stays = builder.and_(in_use, builder.icmp_signed("<", olds[0], news[0]))
        one_up, last = _lanes([LANES, *range(LANES - 1)]), cgutils.int32_t(LANES - 1)
        fallen = []
        for place, old, new in zip(places, olds, news, strict=True):
            moving = _blend(builder, stays, new, old)
            moved = builder.shuffle_vector(moving, new, one_up)
            builder.store(_blend(builder, stays, old, moved), place, align=4)
            fallen.append(builder.extract_element(moving, last))
        return context.make_tuple(builder, signature.return_type, fallen)

    pair = types.int64, types.uint32
    return types.Tuple(pair)(keys, rows, types.int64, *pair), generate


def _blend(builder: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """By arithmetic: a select would become a masked store, which some processors do slowly."""
    change = builder.and_(builder.sub(chosen, otherwise), builder.sext(condition, chosen.type))
    return builder.add(otherwise, change)


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, lanes: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, ir.VectorType(data.type.pointee, lanes).as_pointer())


def _lanes(numbers: Iterable[int]) -> Any:
    listed = list(numbers)
    return ir.Constant(ir.VectorType(cgutils.int32_t, len(listed)), listed)


rank_ways = intrinsic(_rank_ways)
insert_in_order = intrinsic(_insert_in_order)
