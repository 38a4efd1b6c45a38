"""Sixteen-lane vectors for Numba kernels.

The compiler cannot vectorise running sums or stable partitions by itself. These few operations
let kernels spell them out. They emit portable LLVM, which uses AVX-512 where there is any and
gives the same bits elsewhere. Lanes hold uint32, float32, float64 or truth values. Operators work
between two vectors, or a vector and a number, which is cast to the vector's type. Integer
comparisons and shifts are unsigned.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import types

from grf_kernels.arrays import HALF, WIDTH
from grf_kernels.compiler import scattered
from grf_kernels.compiler.emitter import I16, I32, I64, Emitter, Lanes, operation, overload_operator
from grf_kernels.compiler.jit import step

INTEGERS, MASK = Lanes(types.uint32), Lanes(types.boolean)
SINGLES, DOUBLES = Lanes(types.float32), Lanes(types.float64)


def _converter(lanes: Lanes) -> Any:
    def convert(emit: Emitter, value: Any) -> Any:
        """A number in every lane; or, to reals, integer lanes read as signed."""
        if emit.types[0] == INTEGERS:
            return emit.ir.sitofp(value, lanes.vector)
        return emit.spread(value, 0, lanes.dtype)

    return operation(lambda value: lanes)(convert)


integers, singles, doubles = map(_converter, (INTEGERS, SINGLES, DOUBLES))


@operation(lambda values: INTEGERS)
def rounded(emit: Emitter, values: Any) -> Any:
    """The nearest signed integers."""
    whole = emit.call(f"llvm.rint.{emit.types[0].suffix}", values.type, values)
    return emit.ir.fptosi(whole, INTEGERS.vector)


@operation(lambda start: INTEGERS)
def counting(emit: Emitter, start: Any) -> Any:
    """start, start + 1, …"""
    return emit.ir.add(emit.spread(start, 0, types.uint32), INTEGERS.vector(list(range(WIDTH))))


@operation(lambda array, start: MASK)
def inside(emit: Emitter, array: Any, start: Any) -> Any:
    """Which of the sixteen positions from `start` lie within `array`."""
    return emit.first(emit.left(array, start))


def _widened(array: Any, where: Any) -> Lanes:
    return INTEGERS if array.dtype == types.uint8 else Lanes(array.dtype)


@operation(_widened)
def load(emit: Emitter, array: Any, start: Any) -> Any:
    """array[start:start + 16], with zeros past the end. Bytes are widened."""
    values = emit.load(array, start, stored := Lanes(emit.types[0].dtype))
    return values if stored == emit.result else emit.ir.zext(values, INTEGERS.vector)


@operation(lambda array, start: Lanes(array.dtype, HALF))
def load_half(emit: Emitter, array: Any, start: Any) -> Any:
    """`load` for eight lanes, which suits short lists of doubles."""
    return emit.load(array, start, emit.result)


@operation(lambda array, start, values: types.none)
def store(emit: Emitter, array: Any, start: Any, values: Any) -> None:
    """array[start:start + 16] = values, dropping lanes past the end."""
    count = emit.left(array, start, values.type.count)
    # Without masks a partial store is slow, so it is kept for the array's end.
    partial = emit.ir.icmp_unsigned("<", count, I64(values.type.count + emit.has_masks))
    with emit.ir.if_else(partial) as (cut, whole):
        with cut:
            emit.store(array, start, values, count)
        with whole:
            emit.write(array, start, values)


@operation(_widened)
def read(emit: Emitter, array: Any, start: Any) -> Any:
    """A quicker `load`, for an array that is followed by padding."""
    stored = Lanes(emit.types[0].dtype)
    values = emit.ir.load(emit.address(array, start, stored.vector), align=1)
    return values if stored == emit.result else emit.ir.zext(values, INTEGERS.vector)


@operation(lambda array, start: Lanes(array.dtype, 2))
def read_pair(emit: Emitter, array: Any, start: Any) -> Any:
    """array[start:start + 2]"""
    return emit.ir.load(emit.address(array, start, emit.result.vector), align=1)


@operation(lambda array, start, values: types.none)
def write(emit: Emitter, array: Any, start: Any, values: Any) -> None:
    """A quicker `store`, for an array that is followed by padding. Bytes are narrowed."""
    if emit.types[0].dtype == types.uint8:
        values = emit.ir.trunc(values, Lanes(types.uint8).vector)
    emit.write(array, start, values)


@operation(lambda array, start, values, keep: types.int64)
def append(emit: Emitter, array: Any, start: Any, values: Any, keep: Any) -> Any:
    """Write values[keep] from array[start] on, and return the position after them."""
    for packed, count in scattered.pack(emit, values, keep, emit.types[2]):
        emit.store(array, start, packed, count)
        start = emit.ir.add(start, count)
    return start


@operation(lambda array, start, values, keep: types.int64)
def pour(emit: Emitter, array: Any, start: Any, values: Any, keep: Any) -> Any:
    """A quicker `append`, which may overwrite all of array[start:start + 16]."""
    for packed, count in scattered.pack(emit, values, keep, emit.types[2]):
        emit.write(array, start, packed)
        start = emit.ir.add(start, count)
    return start


@operation(_widened)
def gather(emit: Emitter, array: Any, positions: Any) -> Any:
    """array[positions], for positions below 2³¹. From bytes, the four that start at each."""
    return scattered.gather(emit, emit.array(array).data, positions)


@operation(lambda: types.int64)
def _longest_to_permute(emit: Emitter) -> Any:
    return I64(256 if emit.has_masks else 0)


@operation(lambda low, high, positions: INTEGERS)
def _permute(emit: Emitter, low: Any, high: Any, positions: Any) -> Any:
    """[*low, *high][positions % 32], on processors that have the instruction."""
    name = "llvm.x86.avx512.vpermi2var.d.512"
    return emit.call(name, low.type, low, positions, high) if emit.has_masks else low


@step
def look_up(table: Any, positions: Any) -> Any:
    """`gather` from padded integers. A short table is searched in registers, which is quicker."""
    if len(table) > _longest_to_permute():
        return gather(table, positions)
    values = _permute(read(table, 0), read(table, WIDTH), positions)
    for start in range(2 * WIDTH, len(table), 2 * WIDTH):
        later = _permute(read(table, start), read(table, start + WIDTH), positions)
        values = where(positions >= start, later, values)
    return values


@operation(lambda mask, chosen, other: chosen if isinstance(chosen, Lanes) else other)
def where(emit: Emitter, mask: Any, chosen: Any, other: Any) -> Any:
    """One of the two may be a number."""
    dtype = emit.result.dtype
    return emit.ir.select(mask, emit.spread(chosen, 1, dtype), emit.spread(other, 2, dtype))


@operation(lambda left, right: left)
def larger(emit: Emitter, left: Any, right: Any) -> Any:
    return emit.choose(">", left, right)


@operation(lambda left, right: left)
def smaller(emit: Emitter, left: Any, right: Any) -> Any:
    return emit.choose("<", left, right)


@operation(lambda values: values.dtype)
def largest(emit: Emitter, values: Any) -> Any:
    return emit.fold(values, lambda *halves: emit.choose(">", *halves))


@operation(lambda values: values.dtype)
def smallest(emit: Emitter, values: Any) -> Any:
    return emit.fold(values, lambda *halves: emit.choose("<", *halves))


@operation(lambda values: values.dtype)
def total(emit: Emitter, values: Any) -> Any:
    return emit.fold(values, lambda *halves: emit.arithmetic("add", *halves))


@operation(lambda mask: types.int64)
def first_true(emit: Emitter, mask: Any) -> Any:
    """The lowest lane that is set, or 16."""
    lane = emit.ir.cttz(emit.ir.bitcast(mask, I16), ir.IntType(1)(0))
    return emit.ir.zext(lane, I64)


@operation(lambda values: values)
def running_sum(emit: Emitter, values: Any) -> Any:
    """Cumulative sum across the lanes, in four doubling steps."""
    # Given zeros that it can see, LLVM shifts them in with a slower instruction.
    zeros = emit.repeat(emit.hide(I32(0)))
    zeros = zeros if emit.result == INTEGERS else emit.ir.sitofp(zeros, values.type)
    for shift in (1, 2, 4, 8):
        shifted = emit.shuffle(zeros, values, range(WIDTH - shift, 2 * WIDTH - shift))
        values = emit.arithmetic("add", values, shifted)
    return values


@operation(lambda values: values)
def last(emit: Emitter, values: Any) -> Any:
    """The last lane in every lane."""
    return emit.shuffle(values, values, [WIDTH - 1] * WIDTH)


@operation(lambda values, earlier: values)
def previous(emit: Emitter, values: Any, earlier: Any) -> Any:
    """Each lane's predecessor. The first one's is the last lane of `earlier`."""
    return emit.shuffle(earlier, values, range(WIDTH - 1, 2 * WIDTH - 1))


@operation(lambda values: values)
def reverse(emit: Emitter, values: Any) -> Any:
    return emit.shuffle(values, values, reversed(range(WIDTH)))


def _network(*distances: int) -> Any:
    """At each step, lanes i and i xor distance swap if they are out of order."""

    def sort(emit: Emitter, values: Any) -> Any:
        for distance in distances:
            other = emit.shuffle(values, values, (lane ^ distance for lane in range(WIDTH)))
            lower = MASK.vector([int(lane < lane ^ distance) for lane in range(WIDTH)])
            values = emit.ir.select(lower, *(emit.choose(sign, values, other) for sign in "<>"))
        return values

    return operation(lambda values: values)(sort)


sort = _network(1, 3, 1, 7, 2, 1, 15, 4, 2, 1)
sort_bitonic = _network(8, 4, 2, 1)  # for lanes that rise and then fall, or a rotation of such


@operation(lambda packed, skipped, bits: INTEGERS)
def field(emit: Emitter, packed: Any, skipped: Any, bits: Any) -> Any:
    """The signed integers in the `bits` that follow each lane's `skipped` highest."""
    left, right = (emit.ir.trunc(count, I32) for count in (skipped, emit.ir.sub(I64(32), bits)))
    return emit.ir.ashr(emit.ir.shl(packed, emit.repeat(left)), emit.repeat(right))


_ARITHMETIC = {name: name for name in ("add", "sub", "mul", "and_", "or_", "xor")}
_ARITHMETIC |= {"iadd": "add", "isub": "sub", "imul": "mul"}
for _name, _llvm in (_ARITHMETIC | {"truediv": "div", "lshift": "shl", "rshift": "lshr"}).items():
    overload_operator(getattr(operator, _name), None, Emitter.arithmetic, _llvm)
for _name, _llvm in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
    overload_operator(getattr(operator, _name), MASK, Emitter.compare, _llvm)
