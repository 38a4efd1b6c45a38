"""The two moves of lanes that only AVX-512 has instructions for: packing and gathering.

Elsewhere LLVM would move the lanes one by one, through its slowest instructions.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import types

from grf_kernels.arrays import HALF, WIDTH
from grf_kernels.compiler.emitter import I16, I32, I64, Emitter, Lanes

Piece = tuple[Any, Any]  # a vector whose first lanes are the kept ones, and their number


def _pack_by_table(emit: Emitter, values: Any, keep: Any, lanes: Lanes) -> Iterator[Piece]:
    """On AVX2. A table gives the order for each mask of one register."""
    words, per_lane = Lanes(types.uint32, HALF).vector, lanes.dtype.bitwidth // 32
    width = HALF // per_lane
    orders = [
        sorted(range(HALF), key=lambda word: not bits >> word // per_lane & 1)
        for bits in range(2**width)
    ]
    content = b"".join(word.to_bytes(4, "little") for word in itertools.chain(*orders))
    table = emit.table(f"packing order {width}", content)
    all_bits = emit.ir.zext(emit.ir.bitcast(keep, I16), I64)
    for first in range(0, WIDTH, width):
        chunk = emit.shuffle(values, values, range(first, first + width))
        bits = emit.ir.and_(emit.ir.lshr(all_bits, I64(first)), I64(2**width - 1))
        entry = emit.ir.gep(table, [I64(0), emit.ir.mul(bits, I64(4 * HALF))])
        order = emit.ir.load(emit.ir.bitcast(entry, words.as_pointer()), align=1)
        packed = emit.call("llvm.x86.avx2.permd", words, emit.ir.bitcast(chunk, words), order)
        yield emit.ir.bitcast(packed, chunk.type), emit.ir.ctpop(bits)


def pack(emit: Emitter, values: Any, keep: Any, lanes: Lanes) -> Iterator[Piece]:
    """values[keep], a register at a time."""
    if emit.has("avx2") and not emit.has_masks:
        yield from _pack_by_table(emit, values, keep, lanes)
        return
    # LLVM would pack sixteen doubles through memory.
    part = Lanes(lanes.dtype, WIDTH * 32 // lanes.dtype.bitwidth)
    name, width = f"llvm.experimental.vector.compress.{part.suffix}", part.vector.count
    for first in range(0, WIDTH, width):
        picks = range(first, first + width)
        chunk, kept = emit.shuffle(values, values, picks), emit.shuffle(keep, keep, picks)
        packed = emit.call(name, part.vector, chunk, kept, part.vector(ir.Undefined))
        yield packed, emit.ir.ctpop(emit.ir.zext(emit.ir.bitcast(kept, ir.IntType(width)), I64))


def _gather_by_loads(emit: Emitter, base: Any, positions: Any) -> Any:
    values = emit.result.vector(ir.Undefined)
    for lane in range(WIDTH):
        position = emit.ir.extract_element(positions, I32(lane))
        address = emit.ir.gep(base, [emit.ir.zext(position, I64)])
        value = emit.ir.load(emit.ir.bitcast(address, values.type.element.as_pointer()), align=1)
        values = emit.ir.insert_element(values, value, I32(lane))
    return values


def gather(emit: Emitter, base: Any, positions: Any) -> Any:
    """base[positions], as the operation's result type."""
    if not emit.has_masks:
        return _gather_by_loads(emit, base, positions)
    offsets = emit.ir.sext(positions, ir.VectorType(I64, WIDTH))
    addresses = emit.ir.gep(base, [I64(0)])
    # LLVM takes a vector of offsets here, but llvmlite's builder accepts only scalars.
    addresses.indices, addresses.type = [offsets], ir.VectorType(base.type, WIDTH)
    vector, name = emit.result.vector, f"llvm.masked.gather.{emit.result.suffix}.v{WIDTH}p0"
    addresses = emit.ir.bitcast(addresses, ir.VectorType(vector.element.as_pointer(), WIDTH))
    everywhere = Lanes(types.boolean).vector([1] * WIDTH)
    return emit.call(name, vector, addresses, I32(1), everywhere, vector(None))
