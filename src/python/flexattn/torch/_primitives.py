"""PyTorch's type rules, and its operations that the library has as well.

An operand is a Scalar or a Python number, and at least one is a Scalar. Floats of every width are
computed as float32, as compiled PyTorch does for narrow ones; only a cast rounds to fewer bits.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ._derivatives import with_gradient_of
from ._dtypes import BOOLEAN, FLOAT, INTEGER, KINDS, NUMBER_DTYPES, kind_of, literal
from ._program import Trace, TraceError, unsupported
from ._registry import Function, elementwise
from ._values import Scalar, own

_LEAVES = ("b", "h", "q", "kv")
_LARGE_CONSTANT = 2**24
_promote_types = functools.cache(torch.promote_types)


def _operand(trace: Trace, value: Any, dtype: torch.dtype) -> tuple[str, torch.dtype]:
    """The text of `value`, and the dtype of an operation between it and a `dtype`."""
    if type(value) is Scalar:
        other = own(trace, value).dtype
        return value.text, _promote_types(dtype, other)
    if type(value) not in NUMBER_DTYPES:
        raise unsupported(f"an operand of type {type(value).__name__}")
    other = NUMBER_DTYPES[type(value)]
    return literal(value), other if KINDS[other] > KINDS[dtype] else dtype


def unify(x: Any, y: Any) -> tuple[Trace, str, str, torch.dtype]:
    """The trace, the text of both operands, and the dtype of an operation between them."""
    if type(x) is not Scalar:
        text, dtype = _operand(y.trace, x, y.dtype)
        return y.trace, text, y.text, dtype
    if type(y) is Scalar and y.dtype is x.dtype and y.trace is x.trace:
        return x.trace, x.text, y.text, x.dtype
    text, dtype = _operand(x.trace, y, x.dtype)
    return x.trace, x.text, text, dtype


def constant(trace: Trace, number: Any) -> Scalar:
    return Scalar(trace, *_operand(trace, number, torch.bool))


def same_type(x: Any, y: Any) -> tuple[Scalar, Scalar]:
    """Both operands as Scalars of their common dtype."""
    trace, _, _, dtype = unify(x, y)
    first, second = (v if type(v) is Scalar else constant(trace, v) for v in (x, y))
    return store(first, dtype), store(second, dtype)


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if KINDS[dtype] == FLOAT else torch.float32


def as_float(x: Scalar) -> Scalar:
    return store(x, float_dtype(x.dtype))


def _wrap(trace: Trace, text: str, dtype: torch.dtype) -> Scalar:
    limits = torch.iinfo(dtype)
    name = trace.emit(f"({text}+{-limits.min})%{2**limits.bits}-{-limits.min}")
    trace.large.add(name)
    return Scalar(trace, name, dtype)


def fit(trace: Trace, expression: str, dtype: torch.dtype, *linear: str) -> Scalar:
    """Records an operation whose result may overflow `dtype`, and wraps as PyTorch does.

    Wrapping an int32 takes 64-bit arithmetic, which is slow. Sums and differences, whose operands
    are given as `linear`, are spared it unless an operand is large: one that a product, a shift
    or a cast has wrapped, or a large constant. Hashes thus wrap, and positions stay fast.
    """
    name = trace.emit(expression)
    if dtype is torch.int64 or KINDS[dtype] != INTEGER:
        return Scalar(trace, name, dtype)
    if dtype is torch.int32 and linear and not any(_is_large(trace, text) for text in linear):
        return Scalar(trace, name, dtype)
    return _wrap(trace, name, dtype)


def _is_large(trace: Trace, text: str) -> bool:
    digits = text.strip("(-)")
    return text in trace.large or (digits.isdigit() and int(digits) >= _LARGE_CONSTANT)


def _select(trace: Trace, expression: str, dtype: torch.dtype, x: str, y: str) -> Scalar:
    """Records an operation whose result fits wherever its operands do."""
    name = trace.emit(expression)
    if dtype is torch.int32 and (_is_large(trace, x) or _is_large(trace, y)):
        trace.large.add(name)
    return Scalar(trace, name, dtype)


@elementwise("store")
def store(x: Scalar, dtype: torch.dtype) -> Scalar:
    """`x` as a `dtype`, without rounding a float."""
    source, target = KINDS[x.dtype], kind_of(dtype)
    text = x.text
    if source != target:
        text = x.trace.emit(f"{('bool', 'int', 'float')[target]}({text})")
    if target != INTEGER or source == BOOLEAN or dtype in (torch.int64, x.dtype):
        return Scalar(x.trace, text, dtype)
    if dtype is torch.int32 and text in _LEAVES:
        return Scalar(x.trace, text, dtype)
    if source == INTEGER:
        have, room = torch.iinfo(x.dtype), torch.iinfo(dtype)
        if room.min <= have.min and have.max <= room.max:
            return Scalar(x.trace, text, dtype)
    return _wrap(x.trace, text, dtype)


def cast(x: Scalar, dtype: torch.dtype) -> Scalar:
    """Tensor.to(dtype)."""
    if dtype is torch.float8_e4m3fn:
        raise unsupported(f"a cast to {dtype}")
    result = store(x, dtype)
    if dtype not in (torch.float16, torch.bfloat16) or x.dtype in (dtype, torch.bool):
        return result
    # If log2 errs across an integer, x is so near a power of two that either step rounds it there.
    limits = torch.finfo(dtype)
    fraction_bits = -round(math.log2(limits.eps))
    least = max(round(math.log2(limits.tiny)), fraction_bits - 126)
    step = (abs(result).log2().floor().clamp(least, 127) - fraction_bits).exp2()
    rounded = (result / step).round() * step
    return with_gradient_of(where(abs(rounded) > limits.max, result * math.inf, rounded), result)


@elementwise("add")
def add(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    trace, x, y, dtype = unify(input, other if alpha is None else other * alpha)
    return fit(trace, f"{x}|{y}" if dtype is torch.bool else f"{x}+{y}", dtype, x, y)


@elementwise("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = None) -> Scalar:
    trace, x, y, dtype = unify(input, other if alpha is None else other * alpha)
    if dtype is torch.bool:
        raise TraceError("booleans cannot be subtracted: use `^` or `~`")
    return fit(trace, f"{x}-{y}", dtype, x, y)


@elementwise("mul", "multiply")
def mul(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = unify(input, other)
    return fit(trace, f"{x}*{y}", dtype)


@elementwise("true_divide")
def true_divide(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = unify(input, other)
    return Scalar(trace, trace.emit(f"{x}/{y}"), float_dtype(dtype))


@elementwise("pow")
def power(input: Any, exponent: Any) -> Scalar:
    trace, x, y, dtype = unify(input, exponent)
    if KINDS[dtype] == FLOAT:
        return Scalar(trace, trace.emit(f"{x}**{y}"), dtype)
    if dtype is torch.bool or (type(exponent) is int and exponent < 0):
        raise TraceError(f"a {dtype} cannot be raised to the power {exponent!r}: use a float")
    # The library makes a float of a negative exponent, once it is known to be a constant.
    return fit(trace, f"int({x}**{y})", dtype)


@elementwise("bitwise_left_shift")
def left_shift(input: Any, other: Any) -> Scalar:
    trace, x, y, dtype = _unify_kinds("<<", input, other, (INTEGER,))
    return fit(trace, f"{x}<<{y}", dtype)


def _unify_kinds(
    name: str, x: Any, y: Any, kinds: tuple[int, ...]
) -> tuple[Trace, str, str, torch.dtype]:
    unified = unify(x, y)
    if KINDS[unified[3]] not in kinds:
        raise TraceError(f"'{name}' does not take operands of dtype {unified[3]}")
    return unified


def _binary(pattern: str, *kinds: int) -> Function:
    name = pattern.replace("{}", "").strip("(,)")

    def function(input: Any, other: Any) -> Scalar:
        trace, x, y, dtype = _unify_kinds(name, input, other, kinds)
        return _select(trace, pattern.format(x, y), dtype, x, y)

    return function


def _comparison(symbol: str) -> Function:
    def function(input: Any, other: Any) -> Scalar:
        trace, x, y, _ = unify(input, other)
        return Scalar(trace, trace.emit(f"{x}{symbol}{y}"), torch.bool)

    return function


def _float_function(name: str) -> Function:
    def function(input: Scalar) -> Scalar:
        text = input.trace.emit(f"{name}({input.text})")
        return Scalar(input.trace, text, float_dtype(input.dtype))

    return function


elementwise("floor_divide")(_binary("{}//{}", INTEGER, FLOAT))
elementwise("remainder")(_binary("{}%{}", INTEGER, FLOAT))
elementwise("bitwise_and")(_binary("{}&{}", BOOLEAN, INTEGER))
elementwise("bitwise_or")(_binary("{}|{}", BOOLEAN, INTEGER))
elementwise("bitwise_xor")(_binary("{}^{}", BOOLEAN, INTEGER))
elementwise("bitwise_right_shift")(_binary("{}>>{}", INTEGER))
minimum = elementwise("minimum")(_binary("min({},{})", BOOLEAN, INTEGER, FLOAT))
maximum = elementwise("maximum")(_binary("max({},{})", BOOLEAN, INTEGER, FLOAT))
elementwise("lt", "less")(_comparison("<"))
elementwise("le", "less_equal")(_comparison("<="))
elementwise("gt", "greater")(_comparison(">"))
elementwise("ge", "greater_equal")(_comparison(">="))
elementwise("eq")(_comparison("=="))
elementwise("ne", "not_equal")(_comparison("!="))
for _name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "sin", "cos"):
    elementwise(_name, f"special_{_name}")(_float_function(_name))


@elementwise("neg", "negative")
def neg(input: Scalar) -> Scalar:
    if input.dtype is torch.bool:
        raise TraceError("a boolean cannot be negated: use `~`")
    return fit(input.trace, f"-{input.text}", input.dtype, input.text)


@elementwise("abs", "absolute")
def absolute(input: Scalar) -> Scalar:
    if input.dtype is torch.bool:
        return input.copy()
    return fit(input.trace, f"abs({input.text})", input.dtype, input.text)


@elementwise("bitwise_not")
def bitwise_not(input: Scalar) -> Scalar:
    if KINDS[input.dtype] == FLOAT:
        raise TraceError(f"'~' does not take an operand of dtype {input.dtype}")
    return fit(input.trace, f"~{input.text}", input.dtype, input.text)


@elementwise("floor")
def floor(input: Scalar) -> Scalar:
    if KINDS[input.dtype] != FLOAT:
        return input.copy()
    return Scalar(input.trace, input.trace.emit(f"floor({input.text})"), input.dtype)


@elementwise("where")
def where(condition: Scalar, input: Any, other: Any) -> Scalar:
    if type(condition) is not Scalar or condition.dtype is not torch.bool:
        raise TraceError(f"the condition of 'where' must be a boolean tensor, not {condition!r}")
    if type(input) is not Scalar and type(other) is not Scalar:
        input = constant(condition.trace, input)
    trace, x, y, dtype = unify(input, other)
    return _select(trace, f"where({own(trace, condition).text},{x},{y})", dtype, x, y)
