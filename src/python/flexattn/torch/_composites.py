"""PyTorch's elementwise operations that are made of several of the library's.

Each is exact, or as accurate as the functions that it calls, over the whole range of its input.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ._derivatives import SHARES, tracked
from ._dtypes import FLOAT, KINDS
from ._primitives import as_float, maximum, minimum, same_type, store, true_divide, where
from ._program import POSITIONS, TraceError
from ._registry import ELEMENTWISE, Function, elementwise
from ._values import Scalar


def _is_float(x: Scalar) -> bool:
    return KINDS[x.dtype] == FLOAT


def _truth(x: Any) -> Any:
    return store(x, torch.bool) if type(x) is Scalar else bool(x)


def _double(x: Any) -> Any:
    return store(x, torch.float64) if type(x) is Scalar else x


def add_one_liners(functions: dict[str, Function]) -> None:
    """Each key has the names of one operation."""
    for names, function in functions.items():
        ELEMENTWISE.update(dict.fromkeys(names.split(), function))


def _of_float(function: Function) -> Function:
    return lambda input, *args, **kwargs: function(as_float(input), *args, **kwargs)


def _rounding(function: Function) -> Function:
    return lambda input: function(input) if _is_float(input) else input.copy()


@elementwise("div", "divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return true_divide(input, other)
    is_position = type(input) is Scalar and input.text in POSITIONS
    if rounding_mode == "floor" or (
        rounding_mode == "trunc" and is_position and type(other) is int and other > 0
    ):
        return input // other
    if rounding_mode != "trunc":
        raise TraceError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    x, y = same_type(input, other)
    if _is_float(x):
        return (x / y).trunc()
    quotient = x // y
    return where((quotient < 0) & (x % y != 0), quotient + 1, quotient)


@elementwise("fmod")
def fmod(input: Any, other: Any) -> Scalar:
    x, y = same_type(input, other)
    if _is_float(x):
        return where(signbit(x), -(-x % abs(y)), x % abs(y))
    rest = x % y
    return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _choose(choose: Function, x: Any, y: Any, share: float) -> Scalar:
    """`minimum` or `maximum`. At a tie `x` gets `share` of the gradient, and `y` the rest."""
    if share == 0.5 or not tracked(x, y):
        return choose(x, y)
    return where(x == y, x if share else y, choose(x, y))


def bounded(x: Scalar, low: Any, high: Any, share: float) -> Scalar:
    raised = x if low is None else _choose(maximum, x, low, share)
    return raised if high is None else _choose(minimum, raised, high, share)


def _share(name: str, *others: Any) -> float:
    return SHARES[name, Scalar in map(type, others)]


@elementwise("clamp", "clip")
def clamp(input: Scalar, min: Any = None, max: Any = None) -> Scalar:
    if min is None and max is None:
        raise TraceError("'clamp' needs min or max")
    return bounded(input, min, max, _share("clamp", min, max))


@elementwise("round", "special_round")
def round_to_even(input: Scalar, *, decimals: int = 0) -> Scalar:
    if not _is_float(input):
        return input.copy()
    if decimals:
        unit = 10.0 ** abs(decimals)
        if decimals > 0:
            return round_to_even(input * unit) / unit
        return round_to_even(input / unit) * unit
    below = input.floor()
    excess = input - below
    odd = (below * 0.5).floor() * 2 != below
    return where((excess > 0.5) | ((excess == 0.5) & odd), below + 1, below)


@elementwise("sign", "sgn")
def sign(input: Scalar) -> Scalar:
    if input.dtype is torch.bool:
        return input.copy()
    return store(input > 0, input.dtype) - store(input < 0, input.dtype)


@elementwise("signbit")
def signbit(input: Scalar) -> Scalar:
    return (input < 0) | (1 / input < 0) if _is_float(input) else input < 0


@elementwise("copysign")
def copysign(input: Any, other: Any) -> Scalar:
    x, y = map(as_float, same_type(input, other))
    return where(signbit(y), -abs(x), abs(x))


@elementwise("logaddexp")
def logaddexp(input: Any, other: Any) -> Scalar:
    x, y = map(as_float, same_type(input, other))
    # Equal infinities have no difference.
    return maximum(x, y) + where(x == y, 0.0, -abs(x - y)).exp().log1p()


@elementwise("isclose")
def isclose(
    input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Scalar:
    x, y = same_type(input, other)
    error = abs(as_float(x) - as_float(y))
    close = (x == y) | (error.isfinite() & (error <= abs(as_float(y) * rtol) + atol))
    return close | (x.isnan() & y.isnan()) if equal_nan else close


@elementwise("sinc", "special_sinc")
@_of_float
def sinc(x: Scalar) -> Scalar:
    # Near 0 the quotient's derivative is a small difference of large terms.
    angle = x * math.pi
    series = 1 - angle * angle * (1 / 6 - angle * angle / 120)
    is_small = abs(angle) < (0.01 if x.dtype is torch.float64 else 0.2)
    return where(is_small, series, angle.sin() / angle)


@elementwise("xlogy", "special_xlogy")
def xlogy(input: Any, other: Any) -> Scalar:
    x, y = map(as_float, same_type(input, other))
    return where((x == 0) & ((y <= 0) | (y == math.inf)), 0.0, x * y.log())


@elementwise("logit", "special_logit")
@_of_float
def logit(x: Scalar, eps: Any = None) -> Scalar:
    x = x if eps is None else bounded(x, eps, 1 - eps, 1)
    return (x / (1 - x)).log()


@elementwise("nan_to_num")
def nan_to_num(input: Scalar, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Scalar:
    if not _is_float(input):
        return input.copy()
    largest = torch.finfo(input.dtype).max
    result = where(input.isnan(), 0.0 if nan is None else nan, input)
    result = where(input == math.inf, largest if posinf is None else posinf, result)
    return where(input == -math.inf, -largest if neginf is None else neginf, result)


@elementwise("masked_fill")
def masked_fill(input: Scalar, mask: Scalar, value: Any) -> Scalar:
    if type(value) is Scalar:
        value = store(value, input.dtype)
    return store(where(mask, value, input), input.dtype)


def _ignoring_nan(name: str, choose: Function) -> Function:
    def function(input: Any, other: Any) -> Scalar:
        x, y = same_type(input, other)
        return where(x.isnan(), y, where(y.isnan(), x, _choose(choose, x, y, _share(name, y))))

    return function


_ONE_LINERS: dict[str, Function] = {
    "positive": lambda input: input,
    "rsub": lambda input, other, *, alpha=1: other - input * alpha,
    "square": lambda input: input**2,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / input.sqrt(),
    "float_power": lambda input, exponent: _double(input) ** _double(exponent),
    "log10": lambda input: input.log2() * math.log10(2),
    "special_expit": lambda input: input.sigmoid(),
    "ceil": _rounding(lambda x: -(-x).floor()),
    "trunc fix": _rounding(lambda x: where(x < 0, x.ceil(), x.floor())),
    "frac": lambda input: input - input.trunc(),
    "clamp_min": lambda input, min: bounded(input, min, None, _share("clamp_min", min)),
    "clamp_max": lambda input, max: bounded(input, None, max, _share("clamp_max", max)),
    "fmin": _ignoring_nan("fmin", minimum),
    "fmax": _ignoring_nan("fmax", maximum),
    "logical_not": lambda input: ~_truth(input),
    "logical_and": lambda input, other: _truth(input) & _truth(other),
    "logical_or": lambda input, other: _truth(input) | _truth(other),
    "logical_xor": lambda input, other: _truth(input) ^ _truth(other),
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == math.inf,
    "isfinite": lambda input: abs(input) < math.inf,
    "isposinf": lambda input: input == math.inf,
    "isneginf": lambda input: input == -math.inf,
    "heaviside": lambda input, values: where(input == 0, values, store(input > 0, input.dtype)),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2,
    "deg2rad": lambda input: input * (math.pi / 180),
    "rad2deg": lambda input: input * (180 / math.pi),
}
add_one_liners(_ONE_LINERS)
