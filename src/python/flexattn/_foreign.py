"""Dispatches the functions of NumPy and PyTorch that a mod calls on traced values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flexattn._errors import ExpressionError

if TYPE_CHECKING:
    from flexattn._expr import Expr

# By their names in either library. `_foreign_functions` fills it.
FOREIGN: dict[str, Callable[..., Expr]] = {}
_TORCH_REFLECTED = {"rsub", "rdiv", "rtruediv", "rfloordiv", "rmod", "rpow"}


class _InPlaceError(ExpressionError, TypeError):
    """After a TypeError from a tensor's `+=`, Python tries `+`, and rebinds the variable."""


def torch_name(function: Any) -> str:
    """The method `where` has its operands in another order than the function, so it is ".where"."""
    name: str = function.__name__
    return ".where" if name == "where" and "Tensor" in function.__qualname__ else name


def _optional(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {x.name for x in parameters if x.default is not x.empty}


def call_foreign(library: str, name: str, args: Sequence[Any], options: dict[str, Any]) -> Expr:
    if name.endswith("_") and not name.endswith("__"):
        raise _InPlaceError(f"a mod cannot write with {name}: make a new value, as in x = x + 1")
    name = name.strip("_")
    if name in _TORCH_REFLECTED:
        name, args = name[1:], args[::-1]
    function = FOREIGN.get(name.removeprefix("special_"))
    if function is None:
        raise ExpressionError(f"a mod cannot use {library}.{name}")
    options = {key.removeprefix("a_"): value for key, value in options.items()}
    if options.get("inplace") is False:
        del options["inplace"]
    if options and (unknown := sorted(options.keys() - _optional(function))):
        raise ExpressionError(f"a mod cannot pass {', '.join(unknown)} to {library}.{name}")
    return function(*args, **options)
