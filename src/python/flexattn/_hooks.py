"""What a mod's function gets in place of the functions that would misjudge a stand-in or a traced
value, since they have no hook for one."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from flexattn._errors import ExpressionError
from flexattn._expr import TRACING, Expr
from flexattn._live import Live, plain, recording
from flexattn._recipes import leaves_of

_ARRAY = np.empty(0)


def _isinstance(value: Any, kinds: Any) -> bool:
    """A traced value stands for an array of positions or scores, besides being an Expr."""
    if isinstance(value, kinds):
        return True
    if not isinstance(value, Expr):
        return isinstance(plain(value), kinds)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(_tensor(torch), kinds):
        TRACING.asked_for_tensor = True
        if TRACING.as_tensors:
            return True
    return not TRACING.as_tensors and isinstance(_ARRAY, kinds)


def _tensor(torch: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return torch.empty(0, device="cpu")


def _is_tensor(value: Any) -> bool:
    return _isinstance(value, sys.modules["torch"].Tensor)


def _extreme(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    of_two = recording(builtin, name)
    of_any = recording(builtin, "extreme")
    return lambda *args, **options: (of_two if len(args) == 2 else of_any)(*args, **options)


TYPE_TESTS: dict[str, Any] = {"isinstance": _isinstance}
# By their names among the builtins.
CONVERSIONS: dict[str, Any] = {
    **{name: recording(getattr(builtins, name)) for name in ("bool", "float", "int", "round")},
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
}
_WITHOUT_HOOKS = {
    "numpy": ("array", "asanyarray", "asarray", "ascontiguousarray"),
    "torch": ("from_numpy",),
}


def replacement(function: Any, module: str, name: str) -> Any:
    """What to call in place of the function `name` of a library's `module`."""
    if (module, name) == ("torch", "is_tensor"):
        return _is_tensor
    if (module, name) == ("numpy", "isscalar"):
        return lambda value: np.isscalar(plain(value))
    is_blind = name in _WITHOUT_HOOKS.get(module, ()) or (module == "math" and callable(function))
    return recording(function) if is_blind and TRACING.following is not None else function


def is_autograd_function(value: Any) -> bool:
    """Whether it is such a class, or its `apply`."""
    if type(value) in (BuiltinFunctionType, MethodType) and value.__name__ == "apply":
        value = value.__self__
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, type) and issubclass(value, torch.autograd.Function))


def checked_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd.Function, for a score mod that may be differentiated."""

    def apply(*args: Any, **options: Any) -> Any:
        result = function.apply(*args, **options)
        if any(isinstance(x, Live) or _is_traced_float(x) for x in leaves_of(result)):
            raise ExpressionError(
                f"the backward of {function.__name__} would be lost: write it with "
                "flexattn.stop_gradient, as in x + stop_gradient(floor(x) - x)"
            )
        return result

    return apply


def _is_traced_float(value: object) -> bool:
    return isinstance(value, Expr) and value.type.startswith("float")


def replacements(module: ModuleType, used: frozenset[str]) -> dict[str, Any]:
    """Those for the functions of a library's module that a mod may use."""
    if TRACING.following is None and "is_tensor" not in used:
        return {}
    members = vars(module)
    found = {key: replacement(members[key], module.__name__, key) for key in used & members.keys()}
    return {key: function for key, function in found.items() if function is not members[key]}
