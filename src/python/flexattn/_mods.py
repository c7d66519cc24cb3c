"""Mask mods and score mods."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from flexattn import _core
from flexattn._arrays import ArrayLike, Immutable
from flexattn._closures import Search
from flexattn._errors import ExpressionError
from flexattn._expr import TRACING, Captured, Expr, Operand, handle_of
from flexattn._live import Following
from flexattn._memory import view_of

MaskModLike: TypeAlias = "MaskMod | str | Callable[[Any, Any, Any, Any], Any]"
ScoreModLike: TypeAlias = "ScoreMod | str | Callable[[Any, Any, Any, Any, Any], Any]"
Tables: TypeAlias = Mapping[str, Captured | ArrayLike]


class Leaves(NamedTuple):
    score: Expr
    b: Expr
    h: Expr
    q: Expr
    kv: Expr


_LEAVES = Leaves(*map(Expr, _core.leaves()))


def leaves() -> Leaves:
    """The arguments that a mod's function gets. An expression of them makes a mod, too."""
    return _LEAVES


_MASK_LEAVES = _LEAVES[1:]


@functools.lru_cache(maxsize=128)
def _parse(kind: Any, text: str) -> Any:
    return kind.parse(text, [])


Lifetime: TypeAlias = Literal["call", "snapshot", "kept"]
"""What a mod is made for: one call, a copy of its arrays' present values, or any later call."""


def _run(kind: Any, function: Callable[..., object]) -> Any:
    arguments = _LEAVES if kind is _core.ScoreMod else _MASK_LEAVES
    if TRACING.following is None:
        return kind(handle_of(Search().call(function, arguments)))
    with TRACING.following.watching_torch():
        return kind(handle_of(Search().call(function, arguments)))


def _check_as_tensors(mod: Any, function: Callable[..., object]) -> None:
    TRACING.as_tensors, other = True, mod
    # A branch that needs a real tensor is plainly not meant for traced values.
    with contextlib.suppress(AttributeError, TypeError, ExpressionError):
        other = _run(type(mod), function)
    if other.text() != mod.text():
        raise ExpressionError(
            "the mod asks whether a traced value is a torch.Tensor, and means another thing if it "
            "is: remove the test, or use flexattn.torch"
        )


def _trace(
    kind: Any, function: Callable[..., object], following: Following | None, is_for_one_call: bool
) -> Any:
    state = TRACING.__dict__
    outer = state.copy()
    # A mod that is made inside another captures an array as the same table, if that has a guard.
    if not outer or outer["is_for_one_call"]:
        state["tables"], state["names"] = {}, {}
    state["following"], state["is_for_one_call"] = following, is_for_one_call
    try:
        mod = _run(kind, function)
        if "asked_for_tensor" in state and not TRACING.as_tensors:
            _check_as_tensors(mod, function)
        return mod
    finally:
        state.clear()
        state.update(outer)


def compile_mod(
    kind: Any,
    source: object,
    lifetime: Lifetime,
    tables: Tables | None = None,
    gradients: Collection[str] | None = None,
) -> Any:
    """The extension's mod of class `kind` for whatever stands for one. If the call is a backward
    pass, `gradients` names the arrays whose gradients it wants."""
    if isinstance(source, str):
        if not tables:
            return _parse(kind, source)
        captures = [
            table._handle.renamed(name)
            if isinstance(table, Captured)
            else _core.Captured(view_of(table, name), name)
            for name, table in tables.items()
        ]
        return kind.parse(source, captures)
    if tables is not None:
        raise TypeError("tables go with text: a function reads the arrays that it closes over")
    if isinstance(source, (MaskMod, ScoreMod)):
        if not isinstance(source._handle, kind):
            raise TypeError(f"expected a {kind.__name__}, not a {type(source).__name__}")
        return source._handle
    if callable(source):
        if lifetime == "kept" or gradients is not None:
            return _trace(kind, source, Following(kind is _core.ScoreMod, gradients), False)
        return _trace(kind, source, None, lifetime == "call")
    if isinstance(source, Expr):
        return kind(source._handle)
    if not isinstance(source, kind):
        raise TypeError(f"a {kind.__name__} is a function or text, not {type(source).__name__}")
    return source


class MaskMod(Immutable):
    """Says whether query `q` of batch entry `b` and head `h` sees key `kv`. Immutable, but it
    reads its arrays at each call.

    `source` is a function of `(b, h, q, kv)`, which is called once with traced values; an
    expression of `leaves()`; or text such as "(q >= kv) & (doc[q] == doc[kv])", which finds its
    arrays in `tables`. Masks combine with `&`, `|` and `~`.

    A function finds NumPy arrays in its closure, globals, defaults, `functools.partial`, other
    functions, attributes, and lists and dictionaries of up to 256 items. Indexing, reshaping, the
    functions of Expr, and sums or extremes of up to 256 elements become part of the mod. Any other
    result, such as `np.cumsum(gain)`, is computed again before each call. A run cannot then rebind
    that array, and only a PyTorch tensor has a gradient through such a step. A value that Python
    itself needs, as in `if gain[0] > 0`, is an ExpressionError.

    `copy.deepcopy` shares a mod, so the copy reads the original's arrays.
    """

    __slots__ = ("_handle",)

    def __init__(
        self, source: MaskModLike | Expr | _core.MaskMod, tables: Tables | None = None
    ) -> None:
        self._handle: _core.MaskMod = compile_mod(_core.MaskMod, source, "kept", tables)

    def __call__(self, b: Operand, h: Operand, q: Operand, kv: Operand) -> Expr:
        """This mask at other positions, for use inside another mod."""
        return Expr(self._handle.call(*map(handle_of, (b, h, q, kv))))

    @property
    def captures(self) -> dict[str, Captured]:
        """The arrays that it reads. `MaskMod(str(mod), mod.captures)` is the same mod."""
        return {table.name(): Captured(table) for table in self._handle.captures()}

    def __and__(self, other: MaskModLike) -> MaskMod:
        return MaskMod(self(*_MASK_LEAVES) & MaskMod(other)(*_MASK_LEAVES))

    def __or__(self, other: MaskModLike) -> MaskMod:
        return MaskMod(self(*_MASK_LEAVES) | MaskMod(other)(*_MASK_LEAVES))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> MaskMod:
        return MaskMod(~self(*_MASK_LEAVES))

    def __bool__(self) -> bool:
        raise TypeError("masks combine with `&`, `|` and `~`, not with `and`, `or` and `not`")

    def __str__(self) -> str:
        return self._handle.text()

    def __repr__(self) -> str:
        return f"MaskMod({str(self)!r})"


class ScoreMod(Immutable):
    """Changes a score before the softmax. Immutable, but it reads its arrays at each call.

    `source` is a function of `(score, b, h, q, kv)`, an expression or text, as for MaskMod.
    """

    __slots__ = ("_handle",)

    def __init__(
        self, source: ScoreModLike | Expr | _core.ScoreMod, tables: Tables | None = None
    ) -> None:
        self._handle: _core.ScoreMod = compile_mod(_core.ScoreMod, source, "kept", tables)

    def __call__(self, score: Operand, b: Operand, h: Operand, q: Operand, kv: Operand) -> Expr:
        """This mod on another score or at other positions, for use inside another mod."""
        return Expr(self._handle.call(*map(handle_of, (score, b, h, q, kv))))

    @property
    def captures(self) -> dict[str, Captured]:
        """The arrays that it reads. `ScoreMod(str(mod), mod.captures)` is the same mod."""
        return {table.name(): Captured(table) for table in self._handle.captures()}

    def __str__(self) -> str:
        return self._handle.text()

    def __repr__(self) -> str:
        return f"ScoreMod({str(self)!r})"
