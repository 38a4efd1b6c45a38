"""The machinery that turns a few lines of LLVM into an operation for kernels (see lanes.py)."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types

from grf_kernels.arrays import WIDTH

_api: Any = extending
I1, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
_ELEMENTS = {
    types.uint32: (I32, "i32"),
    types.uint8: (ir.IntType(8), "i8"),
    types.float32: (ir.FloatType(), "f32"),
    types.float64: (ir.DoubleType(), "f64"),
    types.boolean: (I1, "i1"),
}


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        element, name = _ELEMENTS[dtype]
        self.dtype = dtype
        self.vector, self.suffix = ir.VectorType(element, width), f"v{width}{name}"
        super().__init__(name=f"Lanes({dtype}, {width})")


_api.register_model(Lanes)(
    lambda manager, lanes: _api.models.PrimitiveModel(manager, lanes, lanes.vector)
)


def _is_real(values: Any) -> bool:
    return not isinstance(values.type.element, ir.IntType)


class Emitter:
    """An IR builder with the idioms that the operations share."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.ir = context, builder
        self.types, self.result = signature.args, signature.return_type

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def has(self, feature: str) -> bool:
        """Whether the processor that is compiled for has it."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")

    @property
    def has_masks(self) -> bool:
        """Whether it has AVX-512's registers of bits, which make any instruction conditional."""
        return self.has("avx512f")

    def table(self, name: str, content: bytes) -> Any:
        """A pointer to constant bytes."""
        return self.context.insert_unique_const(
            self.ir.module, name, cgutils.make_bytearray(content)
        )

    def hide(self, value: Any) -> Any:
        """The same integer, of which LLVM then knows nothing."""
        hidden = self.ir.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)
        hidden.attributes |= {"readnone", "nounwind"}
        return hidden

    def cast(self, value: Any, position: int, dtype: Any = types.int64) -> Any:
        """The argument at this position, as another scalar type."""
        return self.context.cast(self.ir, value, self.types[position], dtype)

    def shuffle(self, first: Any, second: Any, picks: Iterable[int]) -> Any:
        picks = list(picks)
        return self.ir.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))

    def repeat(self, scalar: Any, width: int = WIDTH) -> Any:
        empty = ir.VectorType(scalar.type, width)(None)
        return self.shuffle(self.ir.insert_element(empty, scalar, I32(0)), empty, [0] * width)

    def spread(self, value: Any, position: int, dtype: Any) -> Any:
        """The argument at this position as lanes. A number is cast, and repeated."""
        is_lanes = isinstance(self.types[position], Lanes)
        return value if is_lanes else self.repeat(self.cast(value, position, dtype))

    def arithmetic(self, instruction: str, left: Any, right: Any) -> Any:
        return getattr(self.ir, "f" * _is_real(left) + instruction)(left, right)

    def compare(self, symbol: str, left: Any, right: Any) -> Any:
        compare = self.ir.fcmp_ordered if _is_real(left) else self.ir.icmp_unsigned
        return compare(symbol, left, right)

    def choose(self, symbol: str, left: Any, right: Any) -> Any:
        """The larger, for ">", or the smaller."""
        return self.ir.select(self.compare(symbol, left, right), left, right)

    def fold(self, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine halves until one lane is left. The order is fixed, and so is the rounding."""
        while half := values.type.count // 2:
            halves = (self.shuffle(values, values, range(at, at + half)) for at in (0, half))
            values = combine(*halves)
        return self.ir.extract_element(values, I32(0))

    def first(self, count: Any, width: int = WIDTH) -> Any:
        """The mask of the first `count` lanes, for a count of 0 to 16."""
        count = self.ir.trunc(count, I32)
        if not self.has_masks:
            rising = ir.VectorType(I32, width)(list(range(width)))
            return self.ir.icmp_signed("<", rising, self.repeat(count, width))
        bits = self.ir.sub(self.ir.shl(I32(1), count), I32(1))
        return self.ir.bitcast(self.ir.trunc(bits, ir.IntType(width)), ir.VectorType(I1, width))

    def array(self, value: Any) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.ir, value)

    def left(self, array: Any, start: Any, width: int = WIDTH) -> Any:
        """How many of the `width` positions from `start` lie within the array."""
        left = self.ir.sub(self.array(array).nitems, start)
        return self.call("llvm.umin.i64", I64, left, I64(width))

    def address(self, array: Any, start: Any, vector: Any) -> Any:
        return self.ir.bitcast(self.ir.gep(self.array(array).data, [start]), vector.as_pointer())

    def load(self, array: Any, start: Any, lanes: Lanes) -> Any:
        """With zeros past the array's end."""
        name, vector = f"llvm.masked.load.{lanes.suffix}.p0", lanes.vector
        address, count = self.address(array, start, vector), self.left(array, start, vector.count)
        arguments = address, I32(1), self.first(count, vector.count), vector(None)
        if self.has_masks or lanes.dtype != types.uint8:
            return self.call(name, vector, *arguments)
        # Masked bytes would be loaded one by one.
        slot = cgutils.alloca_once(self.ir, vector)
        with self.ir.if_else(self.ir.icmp_unsigned("==", count, I64(WIDTH))) as (whole, cut):
            with whole:
                self.ir.store(self.ir.load(address, align=1), slot)
            with cut:
                self.ir.store(vector(None), slot)
                cgutils.raw_memcpy(self.ir, slot, address, count, 1)
        return self.ir.load(slot)

    def store(self, array: Any, start: Any, values: Any, count: Any) -> None:
        """Only the first `count` lanes."""
        name = f"llvm.masked.store.{Lanes(self.types[0].dtype, values.type.count).suffix}.p0"
        address = self.address(array, start, values.type)
        mask = self.first(count, values.type.count)
        self.call(name, ir.VoidType(), values, address, I32(1), mask)

    def write(self, array: Any, start: Any, values: Any) -> None:
        self.ir.store(values, self.address(array, start, values.type), align=1)


def _lower(function: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit(Emitter(context, builder, signature), *values)
        return context.get_dummy_value() if value is None else value

    _api.lower_builtin(function, *arguments)(lower)


def operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn an emitter into a function for kernels. `result` maps argument types to its type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def name() -> None: ...

        name.__name__, name.__doc__ = emit.__name__, emit.__doc__
        _api.type_callable(name)(lambda context: result)
        _lower(name, (types.VarArg(types.Any),), emit)
        return name

    return decorate


def overload_operator(function: Any, result: Lanes | None, emit: Any, name: str) -> None:
    """Define it as emit(emitter, name, left, right), for lanes and either their like or a number.

    By default the result has the type of those lanes.
    """

    def typer(left: Any, right: Any) -> Any:
        lanes, other = (left, right) if isinstance(left, Lanes) else (right, left)
        fits = isinstance(lanes, Lanes) and (other == lanes or isinstance(other, types.Number))
        return (result or lanes) if fits else None

    def apply(emitter: Emitter, left: Any, right: Any) -> Any:
        dtype = next(kind.dtype for kind in emitter.types if isinstance(kind, Lanes))
        return emit(emitter, name, emitter.spread(left, 0, dtype), emitter.spread(right, 1, dtype))

    _api.type_callable(function)(lambda context: typer)
    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        _lower(function, pair, apply)
