"""Functions of NumPy and PyTorch that a mod computes with several of the library's operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flexattn._errors import ExpressionError
from flexattn._expr import FOREIGN, Expr, apply, where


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
FOREIGN.update(_DERIVED)
