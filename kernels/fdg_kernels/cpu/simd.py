"""A vector of 16 floats for Numba, with arithmetic operators, loads and stores.

Numba's auto-vectoriser cannot keep sums in registers or transpose, and the kernels need both. LLVM lowers
these vectors to what the machine has: one AVX-512 register, two of AVX2, or four of NEON.
A plain number stands for a vector of that number. Nothing here checks bounds.
NumPy has no bfloat16, so an array of uint16 holds those, and one of uint32 holds pairs of them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import DTypeLike, NDArray

from ..definitions import Floats

LANES = 16
# Eight vectors of sums fit the registers of AVX-512. Elsewhere they spill, so the kernels keep four.
WIDE = bool(binding.get_host_cpu_features().get("avx512f"))
SECOND = LANES * WIDE  # the offset of a block's second vector; the compiler drops it if there is none

Vector = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_FUSABLE = ("contract", "nsz")


def kernel(function: Function) -> Function:
    """Compiles a function that allocates nothing. Without the runtime, Numba counts no references."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(function))


def inline(function: Function) -> Function:
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))


def round_up(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


def aligned_empty(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(*shape: int) -> Floats:
    zeros = aligned_empty(np.float32, *shape)
    zeros.fill(0)
    return zeros


class _VectorType(types.Type):
    pass


_vector = _VectorType("fdg_float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _FLOATS)


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(function))


def _broadcast(builder: Any, value: Any, vector_type: Any) -> Any:
    first = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _vector:
        return value
    return _broadcast(builder, context.cast(builder, value, value_type, types.float32), _FLOATS)


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *vectors: _call(builder, f"llvm.{name}.v16f32", _FLOATS, *vectors)


def _lanewise(emit: Callable[..., Any], *operands: Any, returns: Any = _vector) -> tuple[Any, Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair) for pair in pairs))

    return returns(*operands), generate


def _unary(emit: Callable[..., Any], returns: Any = _vector) -> Callable[..., Any]:
    return _intrinsic(lambda _, a: _lanewise(emit, a, returns=returns))


def _binary(emit: Callable[..., Any]) -> Callable[..., Any]:
    return _intrinsic(lambda _, a, b: _lanewise(emit, a, b))


def _select_if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _sum_lanes(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), vector)


def _max_lanes(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), vector)


def _as_exponent(builder: Any, whole: Any) -> Any:
    biased = builder.add(builder.fptosi(whole, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)


splat = _unary(lambda _, vector: vector)
absolute = _unary(_llvm("fabs"))
floor = _unary(_llvm("floor"))
sqrt = _unary(_llvm("sqrt"))
sum_lanes = _unary(_sum_lanes, returns=types.float32)
max_lanes = _unary(_max_lanes, returns=types.float32)
_power_of_two = _unary(_as_exponent)
minimum = _binary(lambda builder, a, b: _select_if_less(builder, a, b, a, b))
maximum = _binary(lambda builder, a, b: _select_if_less(builder, b, a, a, b))
if_less = _intrinsic(lambda _, a, b, then, otherwise: _lanewise(_select_if_less, a, b, then, otherwise))


def _define_operator(instruction: str, *operators: Any) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSABLE))
    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None
        )


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


def emit_index(context: Any, builder: Any, index_type: Any, index: Any) -> list[Any]:
    pairs = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    return [context.cast(builder, value, value_type, types.intp) for value, value_type in pairs]


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """The address of `array[index]`, from an intrinsic's first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    index = emit_index(context, builder, index_type, values[1])
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


def emit_load(builder: Any, address: Any, dtype: Any) -> Any:
    stored = {types.uint8: _BYTES, types.uint16: _HALVES}.get(dtype, _FLOATS)
    vector = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
    if stored is _HALVES:
        return builder.bitcast(builder.shl(builder.zext(vector, _INTS), _INTS([16] * LANES)), _FLOATS)
    return builder.uitofp(vector, _FLOATS) if stored is _BYTES else vector


def emit_store(builder: Any, address: Any, dtype: Any, value: Any, is_second: bool = False) -> None:
    """A pair takes two stores. The first also clears the second's place."""
    if dtype == types.uint8:
        rounded = _call(builder, "llvm.lrint.v16i32.v16f32", _INTS, value)
        # LLVM turns a clamp at both ends into saturating packs.
        capped = _call(builder, "llvm.smin.v16i32", _INTS, rounded, _INTS([255] * LANES))
        value = builder.trunc(_call(builder, "llvm.smax.v16i32", _INTS, capped, _INTS(None)), _BYTES)
    elif dtype != types.float32:
        value = _call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _HALVES, value)
    if dtype == types.uint32:
        value = builder.zext(value, _INTS)
        if is_second:
            first = builder.load(builder.bitcast(address, _INTS.as_pointer()), align=1)
            value = builder.or_(first, builder.shl(value, _INTS([16] * LANES)))
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The 16 values that start at `array[index]`. Pairs stay as they are, for `multiply_add`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_load(builder, _address(context, builder, signature, values), array.dtype)

    return _vector(array, index), generate


@_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Writes 16 values from `array[index]` on. For bytes they round, and stop at 0 and 255."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, _address(context, builder, signature, values), array.dtype, values[2])

    return types.void(array, index, vector), generate


@_intrinsic
def multiply_add(_: Any, total: Any, vector: Any, factor: Any) -> Any:
    """total + vector * factor. For pairs, which need AVX-512 BF16, it adds both products."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if factor == types.uint32:
            pairs = builder.bitcast(values[1], _INTS), _broadcast(builder, values[2], _INTS)
            return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, values[0], *pairs)
        product = builder.fmul(values[1], _as_vector(context, builder, values[2], factor), flags=_FUSABLE)
        return builder.fadd(values[0], product, flags=_FUSABLE)

    return _vector(total, vector, factor), generate


@_intrinsic
def transpose(_: Any, tile: Any) -> Any:
    """Transposes a contiguous (16, 16) array of floats in place, by four rounds of interleaving."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.bitcast(context.make_array(tile)(context, builder, values[0]).data, _FLOATS.as_pointer())
        addresses = [builder.gep(start, [ir.IntType(32)(row)]) for row in range(LANES)]
        rows = [builder.load(address, align=4) for address in addresses]
        half = LANES // 2
        zips = [_INTS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
        for _ in range(4):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for address, row in zip(addresses, rows, strict=True):
            builder.store(row, address, align=4)

    return types.void(tile), generate


@inline
def clamp(vector: Vector, highest: float) -> Vector:
    return minimum(maximum(vector, 0.0), highest)


@inline
def exp2(vector: Vector, is_rough: bool) -> Vector:
    """Of numbers up to 0, to the precision of float32, or `is_rough` to that of bfloat16.

    It stops at 2 ** -64, since the processor is slow on products that underflow.
    """
    clamped = if_less(vector, -64.0, -64.0, vector)  # A NaN stays one.
    whole = floor(clamped + 0.5)
    x = (clamped - whole) * math.log(2)
    rest = splat(1 / 6) if is_rough else 1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))
    return (1 + x * (1 + x * (1 / 2 + x * rest))) * _power_of_two(whole)
