"""Recognises mods whose trace follows from a short description, so that they need not run again.

Such a mod reaches only numbers, tuples, tensors and functions like itself, calls only operations
that are known to be pure, and computes nothing from real tensors alone. Any doubt means no.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import math
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._dtypes import KINDS, PLAIN_TENSORS
from ._registry import ELEMENTWISE, STRUCTURAL
from ._values import Traced

_CONSTANTS = frozenset((int, bool, str, type(None), torch.dtype, torch.device))
_MODULES = (torch, math, torch.nn.functional)
_BUILTINS = (abs, all, any, bool, enumerate, float, int, len, max, min, range, sum, tuple, zip)
_LAYOUT = frozenset(("shape", "dtype", "device", "ndim", "dim", "size", "numel"))
# A getter arrives as __get__, and the code's attributes have been checked by their names.
_HARMLESS = _LAYOUT | {"__get__", "__len__", "promote_types"}
_MAX_LENGTH = 512  # Of a description. It also ends the walk through a function that calls itself.


@functools.cache
def _pure_names() -> frozenset[str]:
    dtypes = (str(dtype).removeprefix("torch.") for dtype in KINDS)
    numbers = (name for name in dir(math) if not name.startswith("_"))
    return _LAYOUT.union(ELEMENTWISE, STRUCTURAL, dtypes, numbers, ("nn", "functional"))


class _Code(NamedTuple):
    code: CodeType  # Held, so that its id stays its own.
    number: int
    globals: tuple[str, ...] | None  # None if the code may be impure.


_CODES: dict[int, _Code] = {}
_NUMBERS = itertools.count()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    names: dict[str, None] = {}
    for step in _instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names[step.argval] = None
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval not in _pure_names():
                return None
        elif step.opcode in dis.hasname or (
            step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        ):
            return None  # An import, or an assignment that outlasts the call.
    return tuple(names)


def _parts_of(function: FunctionType, description: list[Any]) -> list[Any] | None:
    """All that the function can reach from outside."""
    code = function.__code__
    known = _CODES.get(id(code))
    if known is None:
        if len(_CODES) >= 4096:
            _CODES.clear()
        known = _CODES[id(code)] = _Code(code, next(_NUMBERS), _globals_of(code))
    if known.globals is None or function.__dict__ or function.__kwdefaults__:
        return None
    description += (FunctionType, known.number)
    try:
        parts = [cell.cell_contents for cell in function.__closure__ or ()]
        scope = function.__globals__
        for name in known.globals:
            parts.append(scope[name] if name in scope else vars(builtins)[name])
    except (KeyError, ValueError):  # A name that has no value yet.
        return None
    parts.append(function.__defaults__)
    return parts


def _is_pure_library(value: Any) -> bool:
    kind = type(value)
    if kind is ModuleType:
        return value in _MODULES
    if kind is BuiltinFunctionType and value.__module__ in ("torch", "math"):
        return value.__name__ in _pure_names()
    return kind in (BuiltinFunctionType, type) and value in _BUILTINS


def describe(root: Any, description: list[Any], inputs: list[Tensor]) -> bool:
    """Appends all that `root` can reach but its tensors' values, and collects those tensors.

    Returns whether that is a whole description of what it does.
    """
    pending = [root]
    for value in pending:
        kind = type(value)
        parts: Any = ()
        if kind in _CONSTANTS:
            description += (kind, value)
        elif kind is float:
            description += (kind, value.hex())  # Unlike ==, this tells the zeros apart.
        elif kind is FunctionType:
            parts = _parts_of(value, description)
        elif kind in PLAIN_TENSORS and not value.__dict__ and not value.is_nested:
            slot = 0
            while slot < len(inputs) and inputs[slot] is not value:
                slot += 1
            inputs[slot : slot + 1] = (value,)
            description += (Tensor, slot, value.shape, value.dtype, value.device)
        elif kind is tuple or kind is torch.Size:
            description += (kind, len(value))
            parts = value
        elif kind is functools.partial and not value.__dict__:
            description += (kind, tuple(value.keywords))
            parts = (value.func, value.args, *value.keywords.values())
        elif _is_pure_library(value):
            description += (kind, value)
        else:
            return False
        if parts is None or len(pending) + len(parts) > _MAX_LENGTH:
            return False
        pending += parts
    return True


class Watcher(TorchFunctionMode):
    """Notes whether anything is computed from real tensors alone, whose values may change."""

    computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        earlier, self.computed = self.computed, True
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Traced) or func.__name__ in _HARMLESS:
            self.computed = earlier
        return result
