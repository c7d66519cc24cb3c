"""Traces Python's `min`, `max` and `divmod`, which offer a tensor no hook.

It takes a copy of the mod, which is too slow for every mod, so it is a second attempt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch


def _extremum(
    builtin: Callable[..., Any], choose: Callable[..., Any], bound: str
) -> Callable[..., Any]:
    def pair(x: Any, y: Any) -> Any:
        if not any(isinstance(v, Tensor) and _functorch.is_batchedtensor(v) for v in (x, y)):
            return builtin(x, y)
        # PyTorch's compiler clamps by a number, which shows in the gradient at a tie.
        for value, limit in ((x, y), (y, x)):
            if not isinstance(limit, Tensor):
                return torch.clamp(value, **{bound: limit})
        return choose(x, y)

    def function(*args: Any, **options: Any) -> Any:
        values = list(args[0] if len(args) == 1 else args)
        if options or not values:
            return builtin(values, **options)
        return functools.reduce(pair, values)

    return function


def _divmod(x: Any, y: Any) -> Any:
    return (x // y, x % y) if isinstance(x, Tensor) or isinstance(y, Tensor) else divmod(x, y)


_BUILTINS = {
    "divmod": _divmod,
    "min": _extremum(min, torch.minimum, "max"),
    "max": _extremum(max, torch.maximum, "min"),
}


def with_traced_builtins(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of a function, and of those that it names, in which those are traced."""
    if type(value) is tuple:
        return tuple(with_traced_builtins(item, copies) for item in value)
    if type(value) is MethodType:
        return MethodType(with_traced_builtins(value.__func__, copies), value.__self__)
    if type(value) is functools.partial:
        function = with_traced_builtins(value.func, copies)
        return functools.partial(function, *value.args, **value.keywords)
    if type(value) is not FunctionType:
        return value
    if id(value) not in copies:
        scope = _BUILTINS | value.__globals__
        cells = tuple(CellType() for _ in value.__closure__ or ())
        copy = FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = value.__kwdefaults__, value.__dict__
        copies[id(value)] = copy
        for name in scope.keys() & value.__code__.co_names - _BUILTINS.keys():
            scope[name] = with_traced_builtins(scope[name], copies)
        for cell, old in zip(cells, value.__closure__ or (), strict=True):
            if old != CellType():  # It may be empty.
                cell.cell_contents = with_traced_builtins(old.cell_contents, copies)
    return copies[id(value)]
