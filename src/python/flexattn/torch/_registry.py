"""The operations that a mod may use, by name, and how PyTorch's functions map to those names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._program import TraceError

Function = Callable[..., Any]

# By PyTorch's name. ELEMENTWISE functions take Scalars and Python numbers; STRUCTURAL ones take
# their arguments as the mod gave them.
ELEMENTWISE: dict[str, Function] = {}
STRUCTURAL: dict[str, Function] = {}


def _registrar(table: dict[str, Function]) -> Callable[..., Callable[[Function], Function]]:
    def names(*aliases: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            table.update(dict.fromkeys(aliases, function))
            return function

        return register

    return names


elementwise = _registrar(ELEMENTWISE)
structural = _registrar(STRUCTURAL)


def checked(name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        # A tensor's operator would turn a TypeError into NotImplemented, and lose the message.
        raise TraceError(f"'{name}' does not take these arguments in a mod: {error}") from error


# The names under which a real tensor's operators arrive, when the other operand is traced.
_TENSOR_OPERATORS = {"__getitem__": "getitem", "__setitem__": "setitem"}
for _symbol, _name in {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "truediv": "div",
    **{same: same for same in ("add", "sub", "mul", "pow", "matmul")},
    **{same: same for same in ("eq", "ne", "lt", "le", "gt", "ge")},
}.items():
    _TENSOR_OPERATORS[f"__{_symbol}__"] = _name
    _TENSOR_OPERATORS[f"__i{_symbol}__"] = f"{_name}_"


@functools.lru_cache(maxsize=1024)
def name_of(func: Any) -> str:
    """The operation's name here. That of an operator outside PyTorch is "namespace::name"."""
    if func is Tensor.where:
        return "Tensor.where"
    name = func.__name__.partition(".")[0]  # An overload is named like "add.Tensor".
    prefix, _, namespace = (getattr(func, "__module__", None) or "").rpartition(".")
    if prefix == "torch._ops" and namespace not in ("aten", "prims"):
        return f"{namespace}::{name}"
    return _TENSOR_OPERATORS.get(name, name)


def custom_op_body(name: str, device: torch.device) -> Function | None:
    """The Python function behind a `torch.library.custom_op`, which is traced like any other."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    if definition is None:
        return None
    return definition._backend_fns.get(device.type, definition._init_fn)


def has_backward(name: str) -> bool:
    """Whether a custom operator has a derivative of its own."""
    return getattr(torch._library.custom_ops.OPDEFS.get(name), "_backward_fn", None) is not None
