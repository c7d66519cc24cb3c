"""Recognises mods whose trace follows from a short description, so that they need not run again.

Such a mod reaches only numbers, tuples, tensors and functions like itself, directly or as stored
attributes of objects. It calls only operations that are known to be pure, and computes nothing from
real tensors alone. Any doubt means no.
"""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import itertools
import math
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._dtypes import KINDS, PLAIN_TENSORS
from ._registry import ELEMENTWISE, STRUCTURAL
from ._values import Traced

_CONSTANTS = frozenset((int, bool, str, type(None), torch.dtype, torch.device))
# What is described as a whole, and not by the attributes that are read.
_WHOLE = _CONSTANTS.union(PLAIN_TENSORS, (float, tuple, torch.Size))
_PLAIN_LOOKUPS = tuple(kind.__getattribute__ for kind in (object, tuple, SimpleNamespace))
_TUPLE_FIELD = type(vars(collections.namedtuple("Row", "field"))["field"])
_PLAIN_DESCRIPTORS = frozenset((FunctionType, staticmethod, MemberDescriptorType, _TUPLE_FIELD))
_VARIABLE_OPCODES = frozenset((*dis.haslocal, *dis.hasfree))
_MODULES = (torch, math, torch.nn.functional)
_BUILTINS = (abs, all, any, bool, enumerate, float, int, len, max, min, range, sum, tuple, zip)
_LAYOUT = frozenset(("shape", "dtype", "device", "ndim", "dim", "size", "numel"))
# A getter arrives as __get__, and the code's attributes have been checked by their names.
_HARMLESS = _LAYOUT | {"__get__", "__len__", "promote_types", "is_floating_point"}
_MAX_LENGTH = 512  # Of a description. It also ends the walk through a function that calls itself.


@functools.cache
def _pure_names() -> frozenset[str]:
    dtypes = (str(dtype).removeprefix("torch.") for dtype in KINDS)
    numbers = (name for name in dir(math) if not name.startswith("_"))
    return _LAYOUT.union(ELEMENTWISE, STRUCTURAL, dtypes, numbers, ("nn", "functional"))


class _Uses:
    """What code does with a value from outside: `x.a.b` is a path through `attributes`."""

    __slots__ = ("attributes", "bare", "pure")

    def __init__(self) -> None:
        self.attributes: dict[str, _Uses] = {}
        self.bare = False  # Whether it is used other than by reading an attribute.
        self.pure = True  # Whether all the attributes below have pure names.


# By a global's name, or a cell's number, or None for a method's `self`.
_Roots = dict[str | int | None, _Uses]


class _Code(NamedTuple):
    code: CodeType  # Held, so that its id stays its own.
    number: int
    roots: _Roots | None  # None if the code may be impure.


_CODES: dict[tuple[int, bool], _Code] = {}
_NUMBERS = itertools.count()


def _scan(code: CodeType, outer: dict[str, int | None], roots: _Roots) -> bool:
    """Notes the uses of globals and of the `outer` variables. False if the code may be impure."""
    path: list[_Uses] = []
    for step in dis.get_instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if path and is_attribute and not step.is_jump_target:
            for uses in path:
                uses.pure &= step.argval in _pure_names()
            path.append(path[-1].attributes.setdefault(step.argval, _Uses()))
            continue
        if path:
            path[-1].bare, path = True, []
        if step.opname == "LOAD_GLOBAL":
            path = [roots.setdefault(step.argval, _Uses())]
        elif step.opcode in dis.hasname:
            if not is_attribute or step.argval not in _pure_names():
                return False  # Also an import, or an assignment that outlasts the call.
        elif step.opcode in _VARIABLE_OPCODES and step.opname not in ("LOAD_CLOSURE", "MAKE_CELL"):
            # Since Python 3.13, one instruction may name two variables.
            for name in step.argval if type(step.argval) is tuple else (step.argval,):
                if path:
                    path[-1].bare, path = True, []
                if name in outer:
                    if "STORE" in step.opname or "DELETE" in step.opname:
                        return False
                    path = [roots.setdefault(outer[name], _Uses())]
    return all(
        _scan(inner, {name: outer[name] for name in inner.co_freevars if name in outer}, roots)
        for inner in code.co_consts
        if isinstance(inner, CodeType)
    )


def _code_of(code: CodeType, is_method: bool) -> _Code:
    outer: dict[str, int | None] = {name: cell for cell, name in enumerate(code.co_freevars)}
    if is_method and code.co_argcount:
        outer[code.co_varnames[0]] = None
    roots: _Roots = {}
    pure = (code.co_argcount or not is_method) and _scan(code, outer, roots)
    if len(_CODES) >= 4096:
        _CODES.clear()
    known = _CODES[id(code), is_method] = _Code(code, next(_NUMBERS), roots if pure else None)
    return known


def _stored(owner: Any, name: str) -> Any:
    """An attribute that can be read without running the user's code. Else raises LookupError."""
    kind: Any = type(owner)
    if kind is ModuleType:
        return vars(owner)[name]
    if kind.__getattribute__ not in _PLAIN_LOOKUPS:
        raise LookupError(name)
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            member = type(members[name])
            if member not in _PLAIN_DESCRIPTORS and hasattr(member, "__get__"):
                raise LookupError(name)
            return kind.__getattribute__(owner, name)
    if name in (state := owner.__dict__):
        return state[name]
    if kind.__getattr__ is not torch.nn.Module.__getattr__:
        raise LookupError(name)
    return kind.__getattr__(owner, name)


def _follow(value: Any, uses: _Uses, description: list[Any], parts: list[Any]) -> None:
    """Adds the value to `parts`, or if it is an object, those of its attributes that are read."""
    kind = type(value)
    if not uses.attributes or kind in _WHOLE or (kind is ModuleType and value in _MODULES):
        if not uses.pure:
            raise LookupError
        description.append(None)
        parts.append(value)
        return
    if uses.bare:
        raise LookupError
    description.append(object)
    for name, inner in uses.attributes.items():
        _follow(_stored(value, name), inner, description, parts)


def _parts_of(function: Any, owner: Any, description: list[Any]) -> list[Any] | None:
    """All that the function can reach from outside. `owner` is a method's `self`, or None."""
    if type(function) is not FunctionType or _hides_a_name(function):
        return None
    code, is_method = function.__code__, owner is not None
    known = _CODES.get((id(code), is_method)) or _code_of(code, is_method)
    if known.roots is None:
        return None
    description += (FunctionType, known.number)
    parts: list[Any] = [function.__defaults__, None]
    if keywords := function.__kwdefaults__:
        parts[1] = tuple(keywords.items())
    scope, cells = function.__globals__, function.__closure__ or ()
    try:
        for root, uses in known.roots.items():
            if isinstance(root, str):
                value = scope[root] if root in scope else vars(builtins)[root]
            else:
                value = owner if root is None else cells[root].cell_contents
            _follow(value, uses, description, parts)
    except (LookupError, AttributeError, ValueError):  # Also a name that has no value yet.
        return None
    return parts


def _hides_a_name(value: Any) -> bool:
    """Whether an attribute of the value's own could pass for a pure operation."""
    return not _pure_names().isdisjoint(value.__dict__)


def _as_method(mod: Any) -> Any:
    """What runs when an object with a `__call__` is called. Any other mod, as it is."""
    for base in type(mod).__mro__:
        if (call := base.__dict__.get("__call__")) is not None:
            return MethodType(call, mod) if type(call) is FunctionType else mod
    return mod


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
    pending: list[Any] = [root if type(root) is FunctionType else _as_method(root)]
    for value in pending:
        kind = type(value)
        parts: Any = ()
        if kind in _CONSTANTS:
            description += (kind, value)
        elif kind is float:
            description += (kind, value.hex())  # Unlike ==, this tells the zeros apart.
        elif kind is FunctionType:
            parts = _parts_of(value, None, description)
        elif kind is MethodType:
            parts = _parts_of(value.__func__, value.__self__, description)
        elif kind in PLAIN_TENSORS and not _hides_a_name(value) and not value.is_nested:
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
    """Notes whether anything is computed from real tensors alone, whose values may change.

    It lies below the mode that takes the operations on traced values.
    """

    computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        earlier, self.computed = self.computed, True
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Traced) or func.__name__ in _HARMLESS:
            self.computed = earlier
        return result
