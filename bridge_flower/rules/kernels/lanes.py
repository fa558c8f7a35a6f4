"""A cache line of floats as one value in compiled code.

The compiler vectorises inner loops only. With this type an outer loop can walk the coordinates
while the inner one walks the rows, and keeps its running values in registers. LLVM maps it to
whatever vector instructions the processor has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped, unused-ignore]
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LINE = 64
"""Bytes in a cache line."""

_INT = ir.IntType(32)

# Its hints keep the first parameter, which numba supplies and callers do not.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = 8 * LINE // dtype.bitwidth
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        vector = ir.VectorType(element, lanes.count)
        super().__init__(manager, lanes, vector)  # type: ignore[no-untyped-call]


@intrinsic
def pointer(_typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(address), emit


@intrinsic
def splat(_typing: Any, value: Any) -> Any:
    """Return `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = context.get_value_type(signature.return_type)(ir.Undefined)
        for lane in range(signature.return_type.count):
            lanes = builder.insert_element(lanes, arguments[0], _INT(lane))
        return lanes

    return Lanes(value)(value), emit


@intrinsic
def load(_typing: Any, address: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], arguments[1].type.as_pointer()), align=1)

    return like(address, like), emit


@intrinsic
def store(_typing: Any, address: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        builder.store(arguments[1], target, align=1)

    return types.void(address, lanes), emit


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Ask for a line that will soon be read. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_l2, as_data = _INT(0), _INT(2), _INT(1)
        target = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(hint, [target, for_reading, into_l2, as_data])

    return types.void(address), emit


def _lanewise(operation: Any) -> Any:
    def typer(_typing: Any, x: Any, y: Any) -> Any:
        return x(x, y), lambda context, builder, signature, pair: operation(builder, *pair)

    return intrinsic(typer)


def _call(builder: Any, name: str, operands: list[Any], flags: tuple[str, ...] = ()) -> Any:
    """Call one of LLVM's lanewise intrinsics."""
    kind = operands[0].type
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(kind, [kind] * len(operands)),
        f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}",
    )
    return builder.call(function, operands, fastmath=flags)


def _sums(builder: Any, vectors: list[Any]) -> list[Any]:
    """Sum each vector by halves, several side by side. Their number is a power of two."""
    count, sums = vectors[0].type.count, len(vectors)
    while count := count // 2:
        if len(vectors) > 1:
            pairs, width = zip(vectors[::2], vectors[1::2], strict=True), 2 * vectors[0].type.count
        else:
            pairs, width = zip(vectors, vectors, strict=True), vectors[0].type.count
        low = [lane for lane in range(width) if lane % (2 * count) < count]
        halves = [ir.VectorType(_INT, len(low))([k + skip for k in low]) for skip in (0, count)]
        vectors = [
            builder.fadd(*(builder.shuffle_vector(*pair, half) for half in halves))
            for pair in pairs
        ]
    return [builder.extract_element(vectors[0], _INT(k)) for k in range(sums)]


@intrinsic
def total(_typing: Any, lanes: Any) -> Any:
    """Return the sum of the lanes."""
    return lanes.dtype(lanes), lambda context, builder, signature, x: _sums(builder, list(x))[0]


@intrinsic
def totals(_typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return four totals, for little more than the cost of one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, _sums(builder, list(arguments)))

    return types.UniTuple(a.dtype, 4)(a, b, c, d), emit


@intrinsic
def add_product(_typing: Any, total: Any, x: Any, y: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "fmuladd", [*arguments[1:], arguments[0]])

    return total(total, x, y), emit


@intrinsic
def add_pair_products(_typing: Any, total: Any, x: Any, y: Any) -> Any:
    """Take each int32 of x and y as two int16, and add both products. x86 has it as one step."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = 2 * signature.return_type.count
        narrow, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(_INT, count)
        both = builder.mul(*(builder.sext(builder.bitcast(v, narrow), wide) for v in arguments[1:]))
        halves = [ir.VectorType(_INT, count // 2)([*range(k, count, 2)]) for k in (0, 1)]
        sums = builder.add(*(builder.shuffle_vector(both, both, half) for half in halves))
        return builder.add(arguments[0], sums)

    return total(total, x, y), emit


@intrinsic
def as_floats(_typing: Any, integers: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(arguments[0], context.get_value_type(signature.return_type))

    return Lanes(types.float32)(integers), emit


add = _lanewise(ir.IRBuilder.fadd)
subtract = _lanewise(ir.IRBuilder.fsub)
multiply = _lanewise(ir.IRBuilder.fmul)
divide = _lanewise(ir.IRBuilder.fdiv)
add_square = _lanewise(lambda builder, x, y: _call(builder, "fmuladd", [y, y, x]))
# A compare and select would do, but a store of one becomes a masked store, which crawls on AVX2.
lesser = _lanewise(lambda builder, x, y: _call(builder, "minnum", [x, y], ("nnan", "nsz")))
greater = _lanewise(lambda builder, x, y: _call(builder, "maxnum", [x, y], ("nnan", "nsz")))
