"""Sixteen-lane vectors for Numba kernels.

The compiler cannot vectorise running sums or stable partitions by itself. These few operations
let kernels spell them out. They emit portable LLVM, which uses AVX-512 where there is any and
gives the same bits elsewhere. Lanes hold uint32, float32 or truth values. Arithmetic and
comparison operators work between two vectors; integer comparisons are unsigned.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

WIDTH = 16

_api: Any = extending
_I1, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
_ELEMENTS = {types.uint32: _I32, types.float32: ir.FloatType(), types.boolean: _I1}


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.vector = ir.VectorType(_ELEMENTS[dtype], WIDTH)
        self.suffix = f"v{WIDTH}{'f32' if dtype == types.float32 else 'i32'}"
        super().__init__(name=f"Lanes({dtype})")


INTEGERS, FLOATS, MASK = Lanes(types.uint32), Lanes(types.float32), Lanes(types.boolean)
_api.register_model(Lanes)(
    lambda manager, lanes: _api.models.PrimitiveModel(manager, lanes, lanes.vector)
)


class _Emitter:
    """An IR builder with the idioms that the operations share."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.ir = context, builder
        self.types, self.result = signature.args, signature.return_type

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def shuffle(self, first: Any, second: Any, picks: Any) -> Any:
        return self.ir.shuffle_vector(first, second, INTEGERS.vector(list(picks)))

    def repeat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, WIDTH)(None)
        return self.shuffle(self.ir.insert_element(empty, scalar, _I32(0)), empty, [0] * WIDTH)

    def first(self, count: Any) -> Any:
        return self.ir.icmp_signed("<", INTEGERS.vector(list(range(WIDTH))), self.repeat(count))

    def count(self, mask: Any) -> Any:
        return self.ir.ctpop(self.ir.zext(self.ir.bitcast(mask, _I16), _I32))

    def array(self, value: Any) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.ir, value)

    def inside(self, array: Any, start: Any) -> Any:
        return self.first(self.ir.trunc(self.ir.sub(self.array(array).nitems, start), _I32))

    def address(self, array: Any, start: Any) -> Any:
        return self.ir.gep(self.array(array).data, [start])

    def store(self, array: Any, start: Any, values: Any, mask: Any) -> None:
        name = f"llvm.masked.store.{self.types[2].suffix}.p0"
        self.call(name, ir.VoidType(), values, self.address(array, start), _I32(4), mask)


def _operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn an emitter into a function for kernels. `result` maps argument types to its type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def name() -> None: ...

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(_Emitter(context, builder, signature), *arguments)
            return context.get_dummy_value() if value is None else value

        name.__name__, name.__doc__ = emit.__name__, emit.__doc__
        _api.type_callable(name)(lambda context: result)
        _api.lower_builtin(name, types.VarArg(types.Any))(lower)
        return name

    return decorate


@_operation(lambda value: INTEGERS)
def integers(emit: _Emitter, value: Any) -> Any:
    """`value` in every lane, as uint32."""
    return emit.repeat(emit.context.cast(emit.ir, value, emit.types[0], types.uint32))


@_operation(lambda value: FLOATS)
def floats(emit: _Emitter, value: Any) -> Any:
    """`value` in every lane, as float32."""
    return emit.repeat(emit.context.cast(emit.ir, value, emit.types[0], types.float32))


@_operation(lambda array, start: MASK)
def inside(emit: _Emitter, array: Any, start: Any) -> Any:
    """Which of the sixteen positions from `start` lie within `array`."""
    return emit.inside(array, start)


@_operation(lambda array, start: Lanes(array.dtype))
def load(emit: _Emitter, array: Any, start: Any) -> Any:
    """array[start:start + 16], with zeros past the end."""
    vector, address = emit.result.vector, emit.address(array, start)
    name = f"llvm.masked.load.{emit.result.suffix}.p0"
    return emit.call(name, vector, address, _I32(4), emit.inside(array, start), vector(None))


@_operation(lambda array, start, values: types.none)
def store(emit: _Emitter, array: Any, start: Any, values: Any) -> None:
    """array[start:start + 16] = values, dropping lanes past the end."""
    emit.store(array, start, values, emit.inside(array, start))


@_operation(lambda array, start, values, keep: types.int64)
def append(emit: _Emitter, array: Any, start: Any, values: Any, keep: Any) -> Any:
    """Write values[keep] from array[start] on, and return the position after them."""
    name = f"llvm.experimental.vector.compress.{emit.types[2].suffix}"
    packed = emit.call(name, values.type, values, keep, values.type(ir.Undefined))
    count = emit.count(keep)
    emit.store(array, start, packed, emit.first(count))
    return emit.ir.add(start, emit.ir.zext(count, _I64))


@_operation(lambda array, positions: Lanes(array.dtype))
def gather(emit: _Emitter, array: Any, positions: Any) -> Any:
    """array.flat[positions], for positions below 2³¹."""
    base = emit.array(array).data
    offsets = emit.ir.sext(positions, ir.VectorType(_I64, WIDTH))
    addresses = emit.ir.gep(base, [_I64(0)])
    # LLVM takes a vector of offsets here, but llvmlite's builder accepts only scalars.
    addresses.indices, addresses.type = [offsets], ir.VectorType(base.type, WIDTH)
    vector, name = emit.result.vector, f"llvm.masked.gather.{emit.result.suffix}.v{WIDTH}p0"
    return emit.call(name, vector, addresses, _I32(4), MASK.vector([1] * WIDTH), vector(None))


@_operation(lambda mask, chosen, other: chosen)
def where(emit: _Emitter, mask: Any, chosen: Any, other: Any) -> Any:
    return emit.ir.select(mask, chosen, other)


@_operation(lambda values: FLOATS)
def running_sum(emit: _Emitter, values: Any) -> Any:
    """Cumulative sum across the lanes, in four doubling steps."""
    for shift in (1, 2, 4, 8):
        shifted = emit.shuffle(values.type(None), values, range(WIDTH - shift, 2 * WIDTH - shift))
        values = emit.ir.fadd(values, shifted)
    return values


@_operation(lambda values: values)
def last(emit: _Emitter, values: Any) -> Any:
    """The last lane in every lane."""
    return emit.shuffle(values, values, [WIDTH - 1] * WIDTH)


@_operation(lambda words, skipped, bits: FLOATS)
def field(emit: _Emitter, words: Any, skipped: Any, bits: Any) -> Any:
    """The signed integers in the `bits` that follow each word's `skipped` highest, as floats."""
    left, right = (emit.ir.trunc(count, _I32) for count in (skipped, emit.ir.sub(_I64(32), bits)))
    shifted = emit.ir.ashr(emit.ir.shl(words, emit.repeat(left)), emit.repeat(right))
    return emit.ir.sitofp(shifted, FLOATS.vector)


@_operation(lambda values: types.float32)
def largest(emit: _Emitter, values: Any) -> Any:
    for shift in (8, 4, 2, 1):
        other = emit.shuffle(values, values, (lane ^ shift for lane in range(WIDTH)))
        values = emit.ir.select(emit.ir.fcmp_ordered(">", other, values), other, values)
    return emit.ir.extract_element(values, _I32(0))


def _register(function: Any, result: Lanes | None, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return (result or left) if isinstance(left, Lanes) and left == right else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, signature.args[0] == FLOATS, *arguments)

    _api.type_callable(function)(lambda context: typer)
    _api.lower_builtin(function, Lanes, Lanes)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, real, *pair: getattr(builder, "f" * real + name)(*pair)


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, real, *pair: (builder.fcmp_ordered if real else builder.icmp_unsigned)(
        symbol, *pair
    )


for _function, _name in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.and_: "and_",
    operator.xor: "xor",
}.items():
    _register(_function, None, _arithmetic(_name))
for _test, _symbol in {operator.le: "<=", operator.gt: ">", operator.ne: "!="}.items():
    _register(_test, MASK, _comparison(_symbol))
