"""PyTorch's type rules, and its operations that the library has as well.

An operand is a Scalar or a Python number, and at least one is a Scalar. Floats of 16 bits are
computed as float32. In a score mod only a cast rounds to fewer bits, as in compiled PyTorch. A mask
mod rounds as eager PyTorch does, since there a last bit decides whether a key is seen.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from ._derivatives import with_gradient_of
from ._dtypes import (
    BOOLEAN,
    FLOAT,
    HALF_DTYPES,
    INTEGER,
    KINDS,
    NUMBER_TYPES,
    dtype_of_number,
    kind_of,
    literal,
    promote_types,
)
from ._program import Trace, TraceError, unsupported
from ._recording import unrecorded
from ._registry import Function, elementwise
from ._values import Scalar, own

# No position reaches this, as far as the wrapping of int32 is concerned.
_POSITION_MAGNITUDE = 2**29


def position(trace: Trace, name: str) -> Scalar:
    trace.magnitudes[name] = _POSITION_MAGNITUDE
    return Scalar(trace, name, torch.int64)


def _dtype_of(trace: Trace, value: Any) -> torch.dtype:
    if type(value) is Scalar:
        return own(trace, value).dtype
    if type(value) not in NUMBER_TYPES:
        raise unsupported(f"an operand of type {type(value).__name__}")
    return dtype_of_number(value)


def _is_number(value: Any) -> bool:
    return type(value) is not Scalar or value.text in value.trace.numbers


def _promoted(trace: Trace, x: Any, y: Any) -> torch.dtype:
    first, second = _dtype_of(trace, x), _dtype_of(trace, y)
    if KINDS[first] != KINDS[second]:
        return max(first, second, key=KINDS.__getitem__)
    if first is second or _is_number(y):
        return first
    return second if _is_number(x) else promote_types(first, second)


def _text_for(value: Any, dtype: torch.dtype) -> str:
    """An operand of an operation in `dtype`. The library promotes to all but float64 as we do."""
    if type(value) is not Scalar:
        return literal(value)
    if dtype is torch.float64 or (dtype in HALF_DTYPES and value.trace.is_mask):
        return cast(value, dtype).text
    return value.text


def unify(x: Any, y: Any) -> tuple[Trace, str, str, torch.dtype]:
    """The trace, the text of both operands, and the dtype of an operation between them."""
    trace = x.trace if type(x) is Scalar else y.trace
    if type(x) is type(y) and x.dtype is y.dtype and y.trace is trace:
        return trace, x.text, y.text, x.dtype
    dtype = _promoted(trace, x, y)
    return trace, _text_for(x, dtype), _text_for(y, dtype), dtype


def constant(trace: Trace, number: Any, dtype: torch.dtype | None = None) -> Scalar:
    """A Python number as a tensor of `dtype`, or of the dtype that PyTorch would choose."""
    natural = _dtype_of(trace, number)
    dtype = dtype or natural
    if dtype is torch.bool:
        return Scalar(trace, literal(bool(number)), dtype)
    if KINDS[dtype] == FLOAT:
        pattern = "double({})" if dtype is torch.float64 else "float({})"
        return Scalar(trace, trace.emit(pattern, literal(number)), dtype)
    return store(Scalar(trace, literal(number), natural), dtype)


def same_type(x: Any, y: Any) -> tuple[Scalar, Scalar]:
    """Both operands as Scalars of their common dtype."""
    trace = x.trace if type(x) is Scalar else y.trace
    dtype = _promoted(trace, x, y)
    first, second = (
        store(v, dtype) if type(v) is Scalar else constant(trace, v, dtype) for v in (x, y)
    )
    return first, second


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if KINDS[dtype] == FLOAT else torch.get_default_dtype()


def as_float(x: Scalar) -> Scalar:
    return store(x, float_dtype(x.dtype))


def _magnitude(trace: Trace, text: str) -> float:
    digits = text.strip("(-)")
    return int(digits) if digits.isdigit() else trace.magnitudes.get(text, math.inf)


def _narrowed(trace: Trace, text: str, dtype: torch.dtype, seldom: bool = False) -> Scalar:
    """An integer as a `dtype`, wrapped as in PyTorch unless it is sure to fit.

    Steps that need 64 bits are slow. An int32 that `seldom` overflows takes a form that needs them
    only in the tiles where it may.
    """
    limits = torch.iinfo(dtype)
    if dtype is torch.int64 or (limits.min and _magnitude(trace, text) <= limits.max):
        return Scalar(trace, text, dtype)
    if seldom and dtype is torch.int32:
        name = trace.emit("{0}-(((({0}>>31)+1)>>1)<<32)", text)
    else:
        name = trace.emit(f"({{}}+{-limits.min})%{2**limits.bits}-{-limits.min}", text)
    trace.magnitudes[name] = max(-limits.min, limits.max)
    return Scalar(trace, name, dtype)


def _emit_integer(trace: Trace, pattern: str, bound: Function, *operands: str) -> str:
    """Records an integer operation, whose magnitude is at most `bound` of its operands'."""
    name = trace.emit(pattern, *operands)
    magnitude = bound([_magnitude(trace, text) for text in operands])
    if magnitude < math.inf:
        trace.magnitudes[name] = magnitude
    return name


def fit(trace: Trace, pattern: str, dtype: torch.dtype, bound: Function, *operands: str) -> Scalar:
    """Records an operation whose result may overflow `dtype`."""
    if KINDS[dtype] != INTEGER:
        return Scalar(trace, trace.emit(pattern, *operands), dtype)
    text = _emit_integer(trace, pattern, bound, *operands)
    return _narrowed(trace, text, dtype, seldom=bound not in (math.prod, _unbounded))


def _unbounded(_: Any) -> float:
    return math.inf


def _twice(magnitudes: list[float]) -> float:
    return 2 * max(magnitudes) + 1


@elementwise("store")
def store(x: Scalar, dtype: torch.dtype) -> Scalar:
    """`x` as a `dtype`, without rounding a float to fewer than 32 bits."""
    trace, text, source, target = x.trace, x.text, KINDS[x.dtype], kind_of(dtype)
    if dtype is x.dtype:
        return Scalar(trace, text, dtype)
    if dtype is torch.float64:
        return Scalar(trace, trace.emit("double({})", trace.numbers.get(text, text)), dtype)
    if source != target or x.dtype is torch.float64:
        text = trace.emit(("bool({})", "int({})", "float({})")[target], text)
    if target != INTEGER or source == BOOLEAN:
        return Scalar(trace, text, dtype)
    if source == INTEGER:
        have, room = torch.iinfo(x.dtype), torch.iinfo(dtype)
        if room.min <= have.min and have.max <= room.max:
            return Scalar(trace, text, dtype)
    return _narrowed(trace, text, dtype)


def cast(x: Scalar, dtype: torch.dtype) -> Scalar:
    """Tensor.to(dtype)."""
    if dtype is torch.float8_e4m3fn:
        raise unsupported(f"a cast to {dtype}")
    result = store(x, dtype)
    return result if x.dtype in (dtype, torch.bool) else round_to_dtype(result)


@elementwise("round_to_dtype")
def round_to_dtype(input: Scalar) -> Scalar:
    if input.dtype not in HALF_DTYPES:
        return input
    x, limits = store(input, torch.float32), torch.finfo(input.dtype)
    # If log2 errs across an integer, x is so near a power of two that either step rounds it there.
    unit = abs(x).log2().floor().clamp(round(math.log2(limits.tiny)), 126).exp2()
    steps = where(abs(x) < 2.0**127, constant(x.trace, 1 / limits.eps, x.dtype), 0.5 / limits.eps)
    rounded = (x / unit * steps).round() / steps * unit
    rounded = where(abs(rounded) > limits.max, x * math.inf, rounded)
    return store(with_gradient_of(rounded, x), input.dtype)


@elementwise("add")
def add(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    trace, x, y, dtype = unify(input, other if alpha is None else other * alpha)
    return fit(trace, "{}|{}" if dtype is torch.bool else "{}+{}", dtype, sum, x, y)


@elementwise("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    trace, x, y, dtype = unify(input, other if alpha is None else other * alpha)
    if dtype is torch.bool:
        raise TraceError("booleans cannot be subtracted: use `^` or `~`")
    return fit(trace, "{}-{}", dtype, sum, x, y)


@elementwise("mul", "multiply")
def mul(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = unify(input, other)
    return fit(trace, "{}*{}", dtype, math.prod, x, y)


@elementwise("true_divide")
def true_divide(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = unify(input, other)
    if dtype is not torch.float64 and float_dtype(dtype) is torch.float64:
        x = trace.emit("double({})", x)
    return Scalar(trace, trace.emit("{}/{}", x, y), float_dtype(dtype))


@elementwise("pow")
def power(input: Any, exponent: Any) -> Scalar:
    trace, x, y, dtype = unify(input, exponent)
    if KINDS[dtype] == FLOAT:
        return Scalar(trace, trace.emit("{}**{}", x, y), dtype)
    if dtype is torch.bool or (type(exponent) is int and exponent < 0):
        raise TraceError(f"a {dtype} cannot be raised to the power {exponent!r}: use a float")
    # The library makes a float of a negative exponent, once it is known to be a constant.
    return fit(trace, "int({}**{})", dtype, _unbounded, x, y)


@elementwise("bitwise_left_shift")
def left_shift(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = _unify_kinds("<<", input, other, (INTEGER,))
    return fit(trace, "{}<<{}", dtype, _unbounded, x, y)


def _unify_kinds(
    name: str, x: Any, y: Any, kinds: tuple[int, ...]
) -> tuple[Trace, str, str, torch.dtype]:
    unified = unify(x, y)
    if KINDS[unified[3]] not in kinds:
        raise TraceError(f"'{name}' does not take operands of dtype {unified[3]}")
    return unified


def _binary(pattern: str, bound: Function, *kinds: int) -> Function:
    """An operation whose result fits wherever its operands do."""
    name = pattern.replace("{}", "").strip("(,)")

    def function(input: Any, other: Any) -> Scalar:
        trace, x, y, dtype = _unify_kinds(name, input, other, kinds)
        if KINDS[dtype] != INTEGER:
            return Scalar(trace, trace.emit(pattern, x, y), dtype)
        return Scalar(trace, _emit_integer(trace, pattern, bound, x, y), dtype)

    return function


def _comparison(symbol: str) -> Function:
    def function(input: Any, other: Any) -> Scalar:
        trace, x, y, dtype = unify(input, other)
        if trace.is_mask and dtype in HALF_DTYPES and type(other) is not Scalar:
            with unrecorded():
                y = literal(torch.tensor(float(other)).to(dtype).item())
        return Scalar(trace, trace.emit(f"{{}}{symbol}{{}}", x, y), torch.bool)

    return function


def _float_function(name: str) -> Function:
    def function(input: Scalar) -> Scalar:
        dtype = float_dtype(input.dtype)
        return Scalar(input.trace, input.trace.emit(name + "({})", _text_for(input, dtype)), dtype)

    return function


def _float_pair(name: str) -> Function:
    def function(input: Any, other: Any) -> Scalar:
        x, y = map(as_float, same_type(input, other))
        return Scalar(x.trace, x.trace.emit(name + "({},{})", x.text, y.text), x.dtype)

    return function


elementwise("floor_divide")(_binary("{}//{}", max, INTEGER, FLOAT))
elementwise("remainder")(_binary("{}%{}", operator.itemgetter(1), INTEGER, FLOAT))
elementwise("bitwise_and")(_binary("{}&{}", _twice, BOOLEAN, INTEGER))
elementwise("bitwise_or")(_binary("{}|{}", _twice, BOOLEAN, INTEGER))
elementwise("bitwise_xor")(_binary("{}^{}", _twice, BOOLEAN, INTEGER))
elementwise("bitwise_right_shift")(_binary("{}>>{}", max, INTEGER))
minimum = elementwise("minimum")(_binary("min({},{})", max, BOOLEAN, INTEGER, FLOAT))
maximum = elementwise("maximum")(_binary("max({},{})", max, BOOLEAN, INTEGER, FLOAT))
elementwise("lt", "less")(_comparison("<"))
elementwise("le", "less_equal")(_comparison("<="))
elementwise("gt", "greater")(_comparison(">"))
elementwise("ge", "greater_equal")(_comparison(">="))
elementwise("eq")(_comparison("=="))
elementwise("ne", "not_equal")(_comparison("!="))
for _name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "sigmoid", "erf", "erfc"):
    elementwise(_name, f"special_{_name}")(_float_function(_name))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    elementwise(_name)(_float_function(_name))
    elementwise(f"a{_name}", f"arc{_name}")(_float_function(f"a{_name}"))
elementwise("atan2", "arctan2")(_float_pair("atan2"))
elementwise("hypot")(_float_pair("hypot"))


@elementwise("neg", "negative")
def neg(input: Scalar) -> Scalar:
    if input.dtype is torch.bool:
        raise TraceError("a boolean cannot be negated: use `~`")
    return fit(input.trace, "-{}", input.dtype, max, input.text)


@elementwise("abs", "absolute")
def absolute(input: Scalar) -> Scalar:
    if input.dtype is torch.bool:
        return input.copy()
    return fit(input.trace, "abs({})", input.dtype, max, input.text)


@elementwise("bitwise_not")
def bitwise_not(input: Scalar) -> Scalar:
    if KINDS[input.dtype] == FLOAT:
        raise TraceError(f"'~' does not take an operand of dtype {input.dtype}")
    return fit(input.trace, "~{}", input.dtype, _twice, input.text)


@elementwise("floor")
def floor(input: Scalar) -> Scalar:
    if KINDS[input.dtype] != FLOAT:
        return input.copy()
    return Scalar(input.trace, input.trace.emit("floor({})", input.text), input.dtype)


@elementwise("where")
def where(condition: Scalar, input: Any, other: Any) -> Scalar:
    if type(condition) is not Scalar or condition.dtype is not torch.bool:
        raise TraceError(f"the condition of 'where' must be a boolean tensor, not {condition!r}")
    if type(input) is not Scalar and type(other) is not Scalar:
        input = constant(condition.trace, input, _promoted(condition.trace, input, other))
    trace, x, y, dtype = unify(input, other)
    pattern = f"where({own(trace, condition).text},{{}},{{}})"
    if KINDS[dtype] != INTEGER:
        return Scalar(trace, trace.emit(pattern, x, y), dtype)
    return Scalar(trace, _emit_integer(trace, pattern, max, x, y), dtype)
