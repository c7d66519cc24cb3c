"""The values that a mod's function computes with. Operations on them record an expression."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from flexattn import _core
from flexattn._arrays import Array, ArrayLike, Immutable, Tensor, dtype_name
from flexattn._errors import ExpressionError
from flexattn._memory import view_of

ExprType: TypeAlias = Literal["bool", "int64", "float32", "row"]
_TYPES: tuple[ExprType, ...] = ("bool", "int64", "float32", "row")

Operand: TypeAlias = "Expr | Captured | bool | int | float | np.generic | Array"
"""A traced value, a number, or an array of rank 0, whose value is read at call time."""


def handle_of(value: object) -> _core.Expr:
    if isinstance(value, Expr):
        return value._handle
    if isinstance(value, (int, float)):
        return _core.Expr(value)
    if isinstance(value, np.generic) and isinstance(number := value.item(), int | float):
        return _core.Expr(number)
    if not isinstance(value, Captured):
        if not hasattr(value, "__dlpack__"):
            raise ExpressionError(f"a mod cannot compute with {type(value).__name__}")
        value = capture(value)
    if value.ndim != 0:
        raise ExpressionError(
            f"a mod computes with single values: index the array of shape {value.shape}"
        )
    return value._handle.read(())


def apply(name: str, *operands: object) -> Expr:
    """Records the operation that the C++ enumeration `detail::Fn` calls `name`."""
    return Expr(_core.call(name, *map(handle_of, operands)))


def _unary(name: str) -> Callable[[Operand], Expr]:
    return lambda x: Expr(_core.call(name, handle_of(x)))


def _binary(name: str) -> Callable[[Operand, Operand], Expr]:
    # A function that is passed as a mod is traced at each call, so this saves Python calls.
    def record(x: Operand, y: Operand) -> Expr:
        result = object.__new__(Expr)
        result._handle = _core.call_binary(
            name,
            x._handle if type(x) is Expr else handle_of(x),
            y._handle if type(y) is Expr else handle_of(y),
        )
        return result

    return record


def _reflected(name: str) -> Callable[[Operand, Operand], Expr]:
    record = _binary(name)
    return lambda y, x: record(x, y)


_equal, _not_equal = _binary("equal"), _binary("not_equal")


class _Operators(Immutable):
    """Python's operators, with Python's meaning: `/` gives a float, and `//` and `%` round down."""

    __slots__ = ()

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("true_div"), _reflected("true_div")
    __floordiv__, __rfloordiv__ = _binary("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = _binary("mod"), _reflected("mod")
    __pow__, __rpow__ = _binary("pow"), _reflected("pow")
    __and__, __rand__ = _binary("bit_and"), _reflected("bit_and")
    __or__, __ror__ = _binary("bit_or"), _reflected("bit_or")
    __xor__, __rxor__ = _binary("bit_xor"), _reflected("bit_xor")
    __lshift__, __rlshift__ = _binary("shift_left"), _reflected("shift_left")
    __rshift__, __rrshift__ = _binary("shift_right"), _reflected("shift_right")
    __matmul__ = _binary("dot")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bit_not")
    __floor__ = _unary("floor")

    def __eq__(self: Any, other: Any) -> Expr:  # type: ignore[override]
        return _equal(self, other)

    def __ne__(self: Any, other: Any) -> Expr:  # type: ignore[override]
        return _not_equal(self, other)

    def __pos__(self) -> Expr:
        return Expr(handle_of(self))

    def __ceil__(self) -> Expr:
        return -apply("floor", apply("neg", self))

    def __bool__(self) -> NoReturn:
        raise ExpressionError(
            "a traced value differs between positions, so `if`, `and`, `or`, `not`, min(), max() "
            "and `a < b < c` cannot branch on it: use flexattn.where(condition, a, b), or "
            "`&`, `|` and `~` with each comparison in parentheses"
        )

    def __float__(self) -> NoReturn:
        raise ExpressionError(
            "a traced value is no Python number: use flexattn.tanh, flexattn.to_float and the "
            "like in place of the math module, float() and int()"
        )

    __int__ = __float__

    def __index__(self) -> NoReturn:
        raise ExpressionError(
            "a traced value cannot index a list or count a loop: index flexattn.Captured(values)"
        )

    def __iter__(self) -> NoReturn:
        raise ExpressionError("a traced value cannot be iterated over")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise ExpressionError(
            "a traced value cannot become a NumPy array. If it indexes an array that the mod makes "
            "or finds by itself, write flexattn.Captured(array)[index]"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Expr:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call_foreign("numpy", name, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Expr:
        return _call_foreign("numpy", function.__name__, args, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Expr:
        if function.__name__ == "__getitem__":
            return capture(args[0])[args[1]]
        name = function.__name__.strip("_")
        if name in _TORCH_REFLECTED:
            name, args = name[1:], args[::-1]
        return _call_foreign("torch", name, args, options or {})


class Expr(_Operators):
    """A traced value: a boolean, a 64-bit integer or a float32. Mixed operands are promoted in
    that order."""

    __slots__ = ("_handle",)

    def __init__(self, value: Operand | _core.Expr) -> None:
        """A constant, or the value of an array of rank 0."""
        self._handle = value if isinstance(value, _core.Expr) else handle_of(value)

    @property
    def type(self) -> ExprType:
        return _TYPES[self._handle.type()]

    def astype(self, dtype: object) -> Expr:
        """A cast to a boolean, to the one integer type or to the one float type."""
        name = {int: "i64", float: "f32"}.get(dtype) or dtype_name(dtype)  # type: ignore[call-overload]
        if name not in _CASTS:
            raise ExpressionError(f"a mod has booleans, i64 and f32, and cannot cast to {name}")
        return apply(_CASTS[name], self)

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        raise ExpressionError("a single traced value cannot be indexed")

    def __repr__(self) -> str:
        return f"<flexattn.Expr of type {self.type}>"


_CASTS = {"bool": "to_bool", "i32": "to_int", "i64": "to_int", "f32": "to_float", "f64": "to_float"}


class _Slice(Expr):
    """A table with its first indices given: it takes more, or is a row for `dot`."""

    __slots__ = ("_indices", "_table")

    def __init__(self, table: Captured, indices: tuple[Operand, ...]) -> None:
        self._table = table
        self._indices = indices

    @property
    def _handle(self) -> _core.Expr:  # type: ignore[override]
        return self._table.read(self._indices)._handle

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        return self._table[self._indices + (index if isinstance(index, tuple) else (index,))]


class Captured(_Operators):
    """An array that a mod reads: `table[h, kv - q]`. It is viewed, not copied.

    `name` appears in printed mods and in errors, and lets a plan's run rebind it.
    """

    __slots__ = ("_handle", "ndim")

    def __init__(self, values: ArrayLike | _core.Captured, name: str = "") -> None:
        if not isinstance(values, _core.Captured):
            values = _core.Captured(view_of(values, name or "a table"), name)
        self._handle = values
        self.ndim = self._handle.rank()

    @property
    def name(self) -> str:
        return self._handle.name()

    @property
    def values(self) -> Tensor:
        return Tensor(self._handle.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, indices: Sequence[Operand]) -> Expr:
        """The element at one index per dimension. Without the last, the row that `dot` takes."""
        return Expr(self._handle.read([handle_of(index) for index in indices]))

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        if type(index) is Expr and self.ndim == 1:
            return Expr(self._handle.read((index._handle,)))
        indices = index if isinstance(index, tuple) else (index,)
        while indices and isinstance(indices[-1], slice) and indices[-1] == slice(None):
            indices = indices[:-1]
        return _Slice(self, indices) if len(indices) < self.ndim else self.read(indices)

    def __repr__(self) -> str:
        return f"Captured({self.values!r}, name={self.name!r})"


def capture(array: Any) -> Captured:
    """The one capture of `array` in the mod that is being traced."""
    known = TRACING.tables
    if known is None:
        return Captured(array)
    key = id(array)
    if key not in known:
        known[key] = array, Captured(array, TRACING.names.get(key, ""))
    return known[key][1]


class _Tracing(threading.local):
    # By id. The array is held so that no other takes its id.
    tables: dict[int, tuple[object, Captured]] | None = None
    names: dict[int, str]


TRACING = _Tracing()


def where(condition: Operand, x: Operand, y: Operand) -> Expr:
    """`x` where the boolean `condition` holds, else `y`. The other side may read out of range."""
    return apply("where", condition, x, y)


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Expr:
    """minimum(maximum(x, min), max), leaving out a bound that is None."""
    result = Expr(x) if min is None else maximum(x, min)
    return result if max is None else minimum(result, max)


minimum, maximum = _binary("min"), _binary("max")
logical_and, logical_or = _binary("logical_and"), _binary("logical_or")
logical_not = _unary("logical_not")
dot = _binary("dot")
floor, sqrt = _unary("floor"), _unary("sqrt")
exp, exp2, log, log2 = _unary("exp"), _unary("exp2"), _unary("log"), _unary("log2")
tanh, sigmoid, sin, cos = _unary("tanh"), _unary("sigmoid"), _unary("sin"), _unary("cos")
to_bool, to_int, to_float = _unary("to_bool"), _unary("to_int"), _unary("to_float")

# The functions of NumPy and PyTorch, and the operators of their arrays, by their names there.
_BY_ALIASES: dict[str, Callable[..., Expr]] = {
    "add": _binary("add"),
    "subtract sub": _binary("sub"),
    "multiply mul": _binary("mul"),
    "divide true_divide div truediv": _binary("true_div"),
    "floor_divide floordiv": _binary("floor_div"),
    "remainder mod": _binary("mod"),
    "power pow": _binary("pow"),
    "bitwise_and and": _binary("bit_and"),
    "bitwise_or or": _binary("bit_or"),
    "bitwise_xor xor": _binary("bit_xor"),
    "left_shift lshift": _binary("shift_left"),
    "right_shift rshift": _binary("shift_right"),
    "less lt": _binary("less"),
    "less_equal le": _binary("less_equal"),
    "greater gt": _binary("greater"),
    "greater_equal ge": _binary("greater_equal"),
    "equal eq": _binary("equal"),
    "not_equal ne": _binary("not_equal"),
    "negative neg": _unary("neg"),
    "absolute abs": _unary("abs"),
    "invert bitwise_not": _unary("bit_not"),
    "positive": Expr,
    "square": lambda x: apply("mul", x, x),
    "ceil": lambda x: Expr(x).__ceil__(),
    "sign": lambda x: where(Expr(x) > 0, 1, where(Expr(x) < 0, -1, x)),
    "logical_xor": lambda x, y: to_bool(x) ^ to_bool(y),
    "where": lambda condition, x, y: where(to_bool(condition), x, y),
    "clip clamp": clamp,
    "dot matmul": dot,
    "minimum": minimum,
    "maximum": maximum,
    "logical_and": logical_and,
    "logical_or": logical_or,
    "sigmoid expit": sigmoid,
    **{name: _unary(name) for name in ("floor", "sqrt", "exp", "exp2", "log", "log2")},
    **{name: _unary(name) for name in ("tanh", "sin", "cos", "logical_not")},
}
_FOREIGN = {name: function for names, function in _BY_ALIASES.items() for name in names.split()}
_TORCH_REFLECTED = {"rsub", "rdiv", "rtruediv", "rfloordiv", "rmod", "rpow"}


def _call_foreign(library: str, name: str, args: Sequence[Any], options: dict[str, Any]) -> Expr:
    function = _FOREIGN.get(name)
    if function is None:
        raise ExpressionError(f"a mod cannot use {library}.{name}")
    options = {key.removeprefix("a_"): value for key, value in options.items()}
    if options and (function is not clamp or options.keys() - {"min", "max"}):
        raise ExpressionError(f"a mod cannot pass {', '.join(options)} to {library}.{name}")
    return function(*args, **options)
