"""Traces what offers no hook to a traced value, but works under PyTorch's compiler: Python's `min`
and `max`, and functions such as `torch.as_tensor`.

It takes a copy of the mod and a mode, which is too slow for every mod, so it is a second attempt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ._composites import clamp
from ._derivatives import detach
from ._primitives import maximum, minimum
from ._structure import new_full, stack, to
from ._values import Traced, broadcast


def _extremum(
    builtin: Callable[..., Any], choose: Callable[..., Any], bound: str
) -> Callable[..., Any]:
    def pair(x: Any, y: Any) -> Any:
        if not isinstance(x, Traced) and not isinstance(y, Traced):
            return builtin(x, y)
        # PyTorch's compiler clamps by a number, which shows in the gradient at a tie.
        for value, limit in ((x, y), (y, x)):
            if isinstance(limit, int | float):
                return broadcast(clamp, (value,), {bound: limit})
        return broadcast(choose, (x, y), {})

    def function(*args: Any, **options: Any) -> Any:
        values = list(args[0] if len(args) == 1 else args)
        if options or not values:
            return builtin(values, **options)
        return functools.reduce(pair, values)

    return function


_BUILTINS = {"min": _extremum(min, minimum, "max"), "max": _extremum(max, maximum, "min")}


def with_traced_builtins(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of a function, and of those that it names, in which `min` and `max` are traced."""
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


def _holds_traced(data: Any) -> bool:
    return isinstance(data, Traced) or (
        isinstance(data, list | tuple) and any(map(_holds_traced, data))
    )


def _tensor(data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Any:
    if not isinstance(data, Traced):
        data = stack(
            [_tensor(item) if _holds_traced(item) else torch.as_tensor(item) for item in data]
        )
    return to(data, dtype).copy()


def _full(size: Sequence[int], fill_value: Any, **options: Any) -> Any:
    return new_full(fill_value, size, fill_value, **options)


class Constructors(TorchFunctionMode):
    """Lets the functions that make a tensor from data take traced values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and _holds_traced(args[:1]):
            result = _tensor(*args, **kwargs)
            keeps_gradient = func is not torch.tensor and isinstance(args[0], Traced)
            return result if keeps_gradient else detach(result)
        if func is torch.full and _holds_traced(args[1:]):
            return _full(*args, **kwargs)
        return func(*args, **kwargs)
