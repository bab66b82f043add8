"""A SIMD vector of float32 for Numba, so that kernels read as arithmetic.

Kernels address memory through pointers: `pointer + n` steps over n elements. `load` and `store` convert
from and to the pointer's type, where uint16 means bfloat16, and touch only the first `count` lanes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .target import LANES

# These exist only inside compiled code, where Numba checks them.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


VECTOR = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def constant(kind: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(kind, [value] * kind.count)


def call(builder: ir.IRBuilder, name: str, returns: ir.Type, *values: ir.Value, **options: Any) -> ir.Value:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values, **options)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, constant(ir.VectorType(I32, lanes), 0))


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _lane_numbers() -> ir.Constant:
    return ir.Constant(INTS, list(range(LANES)))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", _lane_numbers(), broadcast(builder, builder.trunc(count, I32)))


def _memory(context: Any, builder: ir.IRBuilder, pointer: ir.Value, dtype: Any) -> tuple[Any, ir.Value, str]:
    kind = ir.VectorType(context.get_value_type(dtype), LANES)
    suffix = f"v{LANES}{'f' if dtype == types.float32 else 'i'}{dtype.bitwidth}.p0"
    return kind, builder.bitcast(pointer, kind.as_pointer()), suffix


def emit_load(context: Any, builder: ir.IRBuilder, pointer: ir.Value, dtype: Any, count: ir.Value) -> Any:
    kind, address, suffix = _memory(context, builder, pointer, dtype)
    slot = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(builder.load(address, align=1), slot)
        with partial:
            mask, zeros = _first_lanes(builder, count), constant(kind, 0)
            builder.store(
                call(builder, f"llvm.masked.load.{suffix}", kind, address, I32(1), mask, zeros), slot
            )
    raw = builder.load(slot)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(raw, INTS), constant(INTS, 16)), FLOATS)
    return raw if dtype == types.float32 else builder.sitofp(raw, FLOATS)


def emit_store(
    context: Any, builder: ir.IRBuilder, pointer: ir.Value, dtype: Any, value: ir.Value, count: ir.Value
) -> None:
    kind, address, suffix = _memory(context, builder, pointer, dtype)
    if dtype == types.uint16:
        rounded = builder.add(builder.bitcast(value, INTS), constant(INTS, 0x8000))
        value = builder.trunc(builder.lshr(rounded, constant(INTS, 16)), kind)
    elif dtype != types.float32:
        value = builder.trunc(builder.fptosi(_rint(builder, value), INTS), kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(value, address, align=1)
        with partial:
            mask = _first_lanes(builder, count)
            call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), value, address, I32(1), mask)


@intrinsic
def load(_typing: Any, pointer: Any, count: Any) -> Any:
    """The vector at `pointer`, with zeros past `count`."""

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        return emit_load(context, builder, values[0], pointer.dtype, values[1])

    return VECTOR(pointer, types.int64), emit


@intrinsic
def store(_typing: Any, pointer: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        emit_store(context, builder, values[0], pointer.dtype, values[1], values[2])

    return types.none(pointer, VECTOR, types.int64), emit


def _as_vectors(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> list[ir.Value]:
    return [
        value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _lowering(body: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Lower a function of vectors; scalar arguments are broadcast."""
    return lambda context, builder, *rest: body(builder, *_as_vectors(context, builder, *rest))


def _unary(body: Callable[..., ir.Value], returns: Any = VECTOR) -> Any:
    return intrinsic(lambda _typing, x: (returns(x), _lowering(body)))


def _binary(body: Callable[..., ir.Value]) -> Any:
    return intrinsic(lambda _typing, x, y: (VECTOR(x, y), _lowering(body)))


def _define_operator(instruction: str, *operators: Any) -> None:
    lower = _lowering(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))
    for function in operators:
        type_callable(function)(lambda _context: lambda x, y: VECTOR if VECTOR in (x, y) else None)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *pair)(lower)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


@type_callable(operator.add)
def _type_pointer_step(_context: Any) -> Any:
    return lambda x, y: x if isinstance(x, types.CPointer) and isinstance(y, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _step_pointer(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _select_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), yes, no)


def _rint(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, x)


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """exp(x) = 2^n exp(r) with |r| <= ln(2)/2. Below exp(-60) it is zero, which keeps denormals out."""
    high = constant(FLOATS, 88.0)
    x = _select_less(builder, high, x, high, x)
    # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    magic = constant(FLOATS, 1.5 * 2**23)
    shifted = multiply_add(builder, x, constant(FLOATS, 1 / math.log(2)), magic)
    rest = multiply_add(builder, builder.fsub(shifted, magic), constant(FLOATS, -math.log(2)), x)
    series = constant(FLOATS, 1 / math.factorial(6))
    for order in range(5, -1, -1):
        series = multiply_add(builder, series, rest, constant(FLOATS, 1 / math.factorial(order)))
    exponent = builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23))
    power = builder.bitcast(builder.add(exponent, constant(INTS, 127 << 23)), FLOATS)
    return _select_less(builder, x, constant(FLOATS, -60.0), constant(FLOATS, 0), builder.fmul(series, power))


def _sum(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(-0.0), x, fastmath=["reassoc"])


def _largest(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for step in range(int(math.log2(LANES))):
        other = builder.shuffle_vector(x, x, ir.Constant(INTS, [i ^ (1 << step) for i in range(LANES)]))
        x = _select_less(builder, x, other, other, x)
    return builder.extract_element(x, I32(0))


splat = _unary(lambda _builder, x: x)
exp = _unary(_exp)
rint = _unary(_rint)
sqrt = _unary(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x))
magnitude = _unary(lambda builder, x: call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x))
count_from = _unary(lambda builder, x: builder.fadd(x, builder.sitofp(_lane_numbers(), FLOATS)))
swap_pairs = _unary(
    lambda builder, x: builder.shuffle_vector(x, x, ir.Constant(INTS, [i ^ 1 for i in range(LANES)]))
)
total = _unary(_sum, types.float32)
largest = _unary(_largest, types.float32)
maximum = _binary(lambda builder, x, y: _select_less(builder, x, y, y, x))
minimum = _binary(lambda builder, x, y: _select_less(builder, y, x, y, x))
# The second vector moved up a lane, with the first's last lane before it.
shifted_in = _binary(
    lambda builder, x, y: builder.shuffle_vector(
        x, y, ir.Constant(INTS, list(range(LANES - 1, 2 * LANES - 1)))
    )
)


@intrinsic
def lanes_above(_typing: Any, x: Any, y: Any) -> Any:
    """A bit for each lane in which x > y."""

    def bits(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">", x, y), ir.IntType(LANES)), I64)

    return types.int64(x, y), _lowering(bits)


@intrinsic
def first_lane(_typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _context, builder, _signature, values: builder.cttz(
        values[0], ir.IntType(1)(1)
    )


@intrinsic(prefer_literal=True)
def stack_floats(_typing: Any, count: Any) -> Any:
    """Room for a constant number of floats, which the compiler can keep in registers."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, _values: Any) -> ir.Value:
        room = cgutils.alloca_once(builder, ir.ArrayType(FLOATS, count.literal_value // LANES))
        return builder.bitcast(room, F32.as_pointer())

    return types.CPointer(types.float32)(count), emit


@intrinsic
def prefetch(_typing: Any, pointer: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.none(pointer), emit


@intrinsic
def where_less(_typing: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    return VECTOR(a, b, yes, no), _lowering(_select_less)


@intrinsic
def uniform(_typing: Any, seed: Any, index: Any) -> Any:
    """Numbers in [0, 1) hashed from a seed and the indices from `index` on, so that they can be redrawn."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> ir.Value:
        key, start = (broadcast(builder, builder.trunc(value, I32)) for value in values)
        bits = builder.xor(builder.add(start, _lane_numbers()), key)
        for odd in (0x2545F491, 0x4F6CDD1D):
            bits = builder.mul(bits, constant(INTS, odd))
            bits = builder.xor(bits, builder.lshr(bits, constant(INTS, 15)))
        bits = builder.lshr(builder.mul(bits, constant(INTS, 0x2C1B3C6D)), constant(INTS, 8))
        return builder.fmul(builder.sitofp(bits, FLOATS), constant(FLOATS, 2.0**-24))

    return VECTOR(types.int64, types.int64), emit
