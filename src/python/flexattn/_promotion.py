"""NumPy's rules for the types that a mod's graph lacks.

The graph has booleans, int64, float32 and float64, and promotes them as NumPy does. Any other value
carries a `Kind` beside its place in the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flexattn import _core

# By `_core.Expr.type()`.
TYPES = ("bool", "int64", "float32", "row", "float64")
BOOL, INT64 = TYPES.index("bool"), TYPES.index("int64")


class Kind(NamedTuple):
    """An integer of 32 bits or fewer, or with no `dtype`, a float that stands for one of Python."""

    dtype: np.dtype[Any] | None
    has_wrapped: bool = False


PYTHON_FLOAT = Kind(None)
NARROW = {
    f"{sign}{bits}": Kind(np.dtype(f"{sign}{bits // 8}")) for sign in "iu" for bits in (8, 16, 32)
}

_SUMS = frozenset({"add", "sub", "neg", "abs"})
_OVERFLOWING = _SUMS | {"mul", "pow", "shift_left", "floor_div", "bit_not"}
_LARGE = 1 << 24


class Value(NamedTuple):
    handle: _core.Expr
    kind: Kind | None
    literal: bool | int | float | None
    """Python's own numbers take the type of what they meet."""


def wrapped(handle: _core.Expr, dtype: np.dtype[Any]) -> tuple[_core.Expr, Kind]:
    """An integer, brought into the range of `dtype` as a cast does."""
    limits, call = np.iinfo(dtype), _core.call_binary
    lowest = _core.Expr(int(limits.min))
    handle = call("mod", call("sub", handle, lowest), _core.Expr(1 << limits.bits))
    return call("add", handle, lowest), Kind(dtype, True)


def _common_type(values: Sequence[Value]) -> np.dtype[Any]:
    types: list[Any] = []
    for handle, kind, literal in values:
        if literal is not None:
            types.append(type(literal)())
        elif kind is None:
            types.append(TYPES[handle.type()].replace("row", "float32"))
        else:
            types.append(0.0 if kind.dtype is None else kind.dtype)
    return np.result_type(*types)


def _may_overflow(name: str, dtype: np.dtype[Any], values: Sequence[Value]) -> bool:
    """Wrapping takes 64-bit arithmetic, which is slow. Sums of int32, which positions and lengths
    often are, are spared it unless an operand has wrapped or is a large constant, as in a hash."""
    if dtype != np.int32 or name in ("mul", "pow", "shift_left"):
        return name in _OVERFLOWING
    return name in _SUMS and any(
        (kind is not None and kind.has_wrapped) or abs(literal or 0) >= _LARGE
        for _, kind, literal in values
    )


def call(name: str, operands: Sequence[Value]) -> tuple[_core.Expr, Kind | None]:
    """Records an operation of which some operand has a Kind."""
    values = operands[1:] if name == "where" else operands
    common = _common_type(values)
    handles = [
        _core.call("to_float", handle) if kind is not None and common == np.float32 else handle
        for handle, kind, _ in operands
    ]
    result = _core.call(name, *handles)
    if all(kind == PYTHON_FLOAT or literal is not None for _, kind, literal in values):
        is_python = name in _OVERFLOWING | {"true_div"} and result.type() != INT64
        return result, PYTHON_FLOAT if is_python else None
    if result.type() != INT64 or common.kind not in "iu" or common.itemsize == 8:
        return result, None
    limits = np.iinfo(common)
    if not all(limits.min <= (literal or 0) <= limits.max for _, _, literal in values):
        return result, None  # NumPy refuses this, so it has no wrapped result to match.
    if _may_overflow(name, common, values):
        return wrapped(result, common)
    return result, Kind(common, any(kind is not None and kind.has_wrapped for _, kind, _ in values))
