"""The functions of NumPy and PyTorch that a mod may use, in the library's operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flexattn._errors import ExpressionError
from flexattn._expr import (
    FUNCTIONS,
    Expr,
    Operand,
    apply,
    binary,
    clamp,
    dot,
    handle_of,
    maximum,
    minimum,
    to_bool,
    unary,
    where,
)
from flexattn._foreign import FOREIGN
from flexattn._promotion import BOOL


def _numpy_add(x: Operand, y: Operand) -> Expr:
    both_bool = handle_of(x).type() == BOOL == handle_of(y).type()
    return apply("bit_or" if both_bool else "add", x, y)


def _isclose(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Expr:
    error = abs(x - y * 1.0)
    close = (x == y) | ((error < math.inf) & (error <= atol + rtol * abs(y * 1.0)))
    return close | ((x != x) & (y != y)) if equal_nan else close


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * (0.5 * apply("erfc", x * -math.sqrt(0.5)))
    if approximate != "tanh":
        raise ExpressionError(f"gelu takes approximate='none' or 'tanh', not {approximate!r}")
    return x * apply("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


# The functions and operators of NumPy and PyTorch that have other names there.
_BY_ALIASES: dict[str, Callable[..., Any]] = {
    "add": _numpy_add,
    "subtract sub": binary("sub"),
    "multiply mul": binary("mul"),
    "divide true_divide div truediv": binary("true_div"),
    "floor_divide floordiv": binary("floor_div"),
    "remainder mod": binary("mod"),
    "divmod": lambda x, y: (apply("floor_div", x, y), apply("mod", x, y)),
    "power pow": binary("pow"),
    "bitwise_and and": binary("bit_and"),
    "bitwise_or or": binary("bit_or"),
    "bitwise_xor xor": binary("bit_xor"),
    "left_shift lshift": binary("shift_left"),
    "right_shift rshift": binary("shift_right"),
    "less lt": binary("less"),
    "less_equal le": binary("less_equal"),
    "greater gt": binary("greater"),
    "greater_equal ge": binary("greater_equal"),
    "equal eq": binary("equal"),
    "not_equal ne": binary("not_equal"),
    "negative neg": unary("neg"),
    "absolute abs": unary("abs"),
    "invert bitwise_not": unary("bit_not"),
    "positive pos": Expr,
    "square": lambda x: apply("mul", x, x),
    "ceil": lambda x: Expr(x).__ceil__(),
    "sign": lambda x: where(Expr(x) > 0, 1, where(Expr(x) < 0, -1, x)),
    "logical_xor": lambda x, y: to_bool(x) ^ to_bool(y),
    "where": lambda condition, x, y: where(to_bool(condition), x, y),
    ".where": lambda x, condition, y: where(condition, x, y),
    "clip clamp": clamp,
    "dot matmul": dot,
    "minimum": minimum,
    "maximum": maximum,
    "expit": FUNCTIONS["sigmoid"],
    "detach": FUNCTIONS["stop_gradient"],
    **{f"arc{name}": unary(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": binary("atan2"),
}
# Those that take several operations.
_DERIVED: dict[str, Callable[..., Expr]] = {
    "isclose": _isclose,
    "log10": lambda x: apply("log2", x) * math.log10(2),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "gelu": _gelu,
    "softplus": _softplus,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * apply("expm1", x)),
    "silu": lambda x: x * apply("sigmoid", x),
}
# In both libraries, `min` and `max` reduce an array.
FOREIGN.update({name: x for name, x in FUNCTIONS.items() if name not in ("min", "max")})
FOREIGN.update({name: x for names, x in _BY_ALIASES.items() for name in names.split()})
FOREIGN.update(_DERIVED)
