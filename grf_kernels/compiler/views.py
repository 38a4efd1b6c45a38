"""Slices, copies and sums for inner loops.

Numba's own slices wrap negative ends and clamp long ones, which costs more than the work on a
small node's column.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, config, types
from numba.np import arrayobj

from grf_kernels.arrays import WIDTH
from grf_kernels.compiler import lanes
from grf_kernels.compiler.emitter import I32, I64, Emitter, operation
from grf_kernels.compiler.jit import step

_numba: Any = (config, arrayobj)


def _array(emit: Emitter, data: Any, *shape: Any) -> Any:
    view = emit.context.make_array(emit.result)(emit.context, emit.ir)
    strides = [I64(emit.result.dtype.bitwidth // 8)]
    for size in shape[:0:-1]:
        strides.insert(0, emit.ir.mul(strides[0], size))
    _numba[1].populate_array(view, data, list(shape), strides, strides[-1], meminfo=None)
    return view._getvalue()


def _view(emit: Emitter, array: Any, data: Any, start: Any, *shape: Any) -> Any:
    """The items from `data`[start], where `data` points into the last axis of `array`."""
    if _numba[0].BOUNDSCHECK:
        size = functools.reduce(emit.ir.mul, shape)
        limit = emit.ir.add(cgutils.unpack_tuple(emit.ir, array.shape)[-1], I64(1))
        for end in (start, size, emit.ir.add(start, size)):
            inside = emit.ir.select(emit.ir.icmp_signed("<", end, I64(0)), limit, end)
            cgutils.do_boundscheck(emit.context, emit.ir, inside, limit)
    return _array(emit, emit.ir.gep(data, [start]), *shape)


@operation(lambda array, start, size: array)
def part(emit: Emitter, array: Any, start: Any, size: Any) -> Any:
    """array[start:start + size]"""
    array = emit.array(array)
    return _view(emit, array, array.data, emit.cast(start, 1), emit.cast(size, 2))


@operation(lambda array, index, start, size: types.Array(array.dtype, 1, "C"))
def line(emit: Emitter, array: Any, index: Any, start: Any, size: Any) -> Any:
    """array[index, start:start + size]"""
    array = emit.array(array)
    offset = emit.ir.mul(emit.cast(index, 1), cgutils.unpack_tuple(emit.ir, array.shape)[1])
    data = emit.ir.gep(array.data, [offset])
    return _view(emit, array, data, emit.cast(start, 2), emit.cast(size, 3))


@operation(lambda array, start, shape: types.Array(array.dtype, len(shape), "C"))
def shaped(emit: Emitter, array: Any, start: Any, shape: Any) -> Any:
    """As much of array[start:] as fills this shape."""
    array, sizes = emit.array(array), cgutils.unpack_tuple(emit.ir, shape)
    return _view(emit, array, array.data, emit.cast(start, 1), *sizes)


@operation(lambda address, size: types.Array(types.uint32, 1, "C"))
def indices_at(emit: Emitter, address: Any, size: Any) -> Any:
    return _array(emit, emit.ir.inttoptr(address, I32.as_pointer()), emit.cast(size, 1))


@operation(lambda address: types.none)
def prefetch(emit: Emitter, address: Any) -> None:
    pointer = emit.ir.inttoptr(address, cgutils.voidptr_t)
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@step
def copy(source: Any, out: Any) -> None:
    out = part(out, 0, len(source))
    for start in range(0, len(source), WIDTH):
        lanes.store(out, start, lanes.load(source, start))


@step
def divide(source: Any, sides: Any, cut: int, out: Any) -> None:
    """A stable partition of `source` into `out`. Those whose side is odd go last, from `cut` on.

    All three arrays are padded. What follows `out` is kept.
    """
    beyond = lanes.read(out, len(out))
    for side in range(2):
        end = side * cut
        for start in range(0, len(out), WIDTH):
            wanted = lanes.read(sides, start) & 1 == side
            end = lanes.pour(out, end, lanes.read(source, start), wanted)
    lanes.write(out, len(out), beyond)


@step
def copy_padded(source: Any, out: Any) -> None:
    """A quicker `copy`, for arrays that are followed by padding."""
    for start in range(0, len(source), WIDTH):
        lanes.write(out, start, lanes.read(source, start))


@step
def take(source: Any, positions: Any, out: Any) -> None:
    """out = source[positions]. Plain loads beat the gather instruction."""
    for index in range(len(positions)):
        out[index] = source[positions[index]]


@step
def sum_of(values: Any) -> float:
    """From first to last, which fixes the rounding."""
    total = 0.0
    for value in values:
        total += value
    return total


@operation(lambda value: types.int64)
def bit_length(emit: Emitter, value: Any) -> Any:
    return emit.ir.sub(I64(64), emit.ir.ctlz(emit.cast(value, 0), cgutils.false_bit))
