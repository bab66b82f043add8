"""Dot products of four bytes a lane, on each instruction set."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from .target import INTEGER_DOT, LANES
from .vector import I8, I16, I32, INTS, call, constant

_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
VNNI = INTEGER_DOT.endswith("vnni")
_PAIRWISE = INTEGER_DOT in ("avx2", "avx512")
NARROW = not (VNNI or INTEGER_DOT == "neon-dot")  # a lane keeps two sums of 16 bits, one for each pair
UNSIGNED_OFFSET = 0 if INTEGER_DOT == "neon-dot" else 128  # to be added to signed bytes that go as `unsigned`
# As assembly, because LLVM refuses the intrinsic unless it recognises the CPU.
_SDOT = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"


def no_sums() -> ir.Value:
    return constant(_SHORTS if NARROW else INTS, 0)


def _lanes(
    builder: ir.IRBuilder, vector: ir.Value, indices: range, other: ir.Value | None = None
) -> ir.Value:
    return builder.shuffle_vector(
        vector, other or vector, ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
    )


def add_dots(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Add to each lane's sum the dot product of its four bytes in the two vectors."""
    codes, x = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    if VNNI:
        # LLVM 22 retyped this intrinsic's operands from words to bytes, and upgrades the old form itself.
        words = [builder.bitcast(operand, INTS) for operand in (codes, x)]
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, *words)
    if _PAIRWISE:
        name = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
        return builder.add(sums, call(builder, f"llvm.x86.{name}", _SHORTS, codes, x))
    if INTEGER_DOT == "neon-dot":
        binding.initialize_native_asmparser()
        halves = []
        for start in (0, 4):
            part = _lanes(builder, sums, range(start, start + 4))
            operands = [_lanes(builder, operand, range(4 * start, 4 * start + 16)) for operand in (codes, x)]
            kind = ir.FunctionType(part.type, [value.type for value in (part, *operands)])
            halves.append(builder.asm(kind, _SDOT, "=w,0,w,w", [part, *operands], side_effect=False))
        return _lanes(builder, halves[0], range(8), halves[1])
    # Each 16-bit half of a lane holds two bytes: multiply the low ones and the high ones.
    codes, x, eight = builder.bitcast(codes, _SHORTS), builder.bitcast(x, _SHORTS), constant(_SHORTS, 8)
    low = builder.mul(builder.and_(codes, constant(_SHORTS, 255)), builder.ashr(builder.shl(x, eight), eight))
    return builder.add(
        sums, builder.add(low, builder.mul(builder.lshr(codes, eight), builder.ashr(x, eight)))
    )


def widened(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    if not NARROW:
        return sums
    if _PAIRWISE:
        name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
        return call(builder, f"llvm.x86.{name}", INTS, sums, constant(_SHORTS, 1))
    pairs, sixteen = builder.bitcast(sums, INTS), constant(INTS, 16)
    return builder.add(builder.ashr(pairs, sixteen), builder.ashr(builder.shl(pairs, sixteen), sixteen))


@intrinsic
def as_bytes(_typing: Any, pointer: Any) -> Any:
    return types.CPointer(types.int8)(pointer), lambda _c, builder, _s, values: builder.bitcast(
        values[0], I8.as_pointer()
    )
