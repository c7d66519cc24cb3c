"""The values that a mod's function computes with. Operations on them record an expression."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, cast

import numpy as np

from flexattn import _core, _promotion
from flexattn._arrays import Array, ArrayLike, Immutable, Tensor, dtype_name
from flexattn._autograd import is_followed_by_autograd
from flexattn._errors import ExpressionError
from flexattn._foreign import call_foreign, torch_name
from flexattn._memory import view_of
from flexattn._promotion import BOOL, INT64, NARROW, TYPES, Kind

ExprType: TypeAlias = Literal["bool", "int64", "float32", "float64", "row"]

Operand: TypeAlias = "Expr | Captured | bool | int | float | np.generic | Array"
"""A traced value, a number, or an array of rank 0, whose value is read at call time."""


def _made(handle: _core.Expr, kind: Kind | None = None) -> Expr:
    result = object.__new__(Expr)
    result._handle, result._kind = handle, kind
    return result


def traced(value: Any) -> Expr:
    """An operand as a traced value."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic) and isinstance(number := value.item(), int | float):
        constant = _core.Expr(number)
        if isinstance(number, float):
            return _made(_core.call("to_double" if value.itemsize >= 8 else "to_float", constant))
        return _made(constant, NARROW.get(f"{value.dtype.kind}{8 * value.itemsize}"))
    if isinstance(value, (int, float)):
        return _made(_core.Expr(value))
    if not isinstance(value, Table):
        if not hasattr(value, "__dlpack__"):
            raise ExpressionError(f"a mod cannot compute with {type(value).__name__}")
        value = capture(value)
    if value.ndim != 0:
        raise ExpressionError(
            f"a mod computes with single values: index the array of shape {tuple(value.shape)}"
        )
    return value.read(())


def handle_of(value: object) -> _core.Expr:
    return traced(value)._handle


def apply(name: str, *operands: object) -> Expr:
    """Records the operation that the library's table of operations calls `name`."""
    values = [traced(operand) for operand in operands]
    if name.startswith("to_") or all(value._kind is None for value in values):
        return _made(_core.call(name, *(value._handle for value in values)))
    typed = [
        _promotion.Value(x._handle, x._kind, given if type(given) in (bool, int, float) else None)  # type: ignore[arg-type]
        for x, given in zip(values, operands, strict=True)
    ]
    return _made(*_promotion.call(name, typed))


def unary(name: str) -> Callable[[Operand], Expr]:
    return lambda x: apply(name, x)


def _function(name: str, arity: int) -> Callable[..., Expr]:
    def record(*operands: Operand) -> Expr:
        if len(operands) != arity:
            raise TypeError(f"{name} takes {arity} operands in a mod, not {len(operands)}")
        return apply(name, *operands)

    record.__name__ = record.__qualname__ = name
    record.__doc__ = f"`{name}` of traced values, as in a mod's text."
    return record


def binary(name: str) -> Callable[[Operand, Operand], Expr]:
    # A function that is passed as a mod is traced at each call, so this saves Python calls.
    def record(x: Operand, y: Operand) -> Expr:
        first = x if type(x) is Expr else traced(x)
        second = y if type(y) is Expr else traced(y)
        if first._kind is not None or second._kind is not None:
            return apply(name, x, y)
        result = object.__new__(Expr)
        result._handle = _core.call_binary(name, first._handle, second._handle)
        result._kind = None
        return result

    return record


_sum = binary("add")


def _add(x: Operand, y: Operand) -> Expr:
    """Two booleans add up to an integer in Python, and to their `|` if an array is behind one."""
    result = _sum(x, y)
    if result._handle.type() == INT64 and handle_of(x).type() == BOOL == handle_of(y).type():
        either = apply("bit_or", x, y)
        return either if _core.ScoreMod(result._handle).captures() else result
    return result


def _reflected(operation: Any) -> Callable[[Operand, Operand], Expr]:
    record = binary(operation) if isinstance(operation, str) else operation
    return lambda y, x: record(x, y)


def _dot(x: Operand, y: Operand) -> Expr:
    """The dot product of two rows of arrays, as in `dot(a[h, q], c[kv])`."""
    if isinstance(x, _Slice) and isinstance(y, _Slice):
        length = x._table.shape[-1]
        if (x._table.is_formula or y._table.is_formula) and length == y._table.shape[-1]:
            return fold("add", [x[i] * y[i] for i in range(length)])
    return apply("dot", x, y)


def fold(name: str, values: Sequence[Expr]) -> Expr:
    """Combines `values` by a binary operation, in a tree whose chains are short."""
    half = len(values) // 2
    return apply(name, fold(name, values[:half]), fold(name, values[half:])) if half else values[0]


def _divmod(x: object, y: object) -> Any:
    return apply("floor_div", x, y), apply("mod", x, y)


_equal, _not_equal = binary("equal"), binary("not_equal")


class _Operators(Immutable):
    """Python's operators, with Python's meaning: `/` gives a float, and `//` and `%` round down."""

    __slots__ = ()

    __add__, __radd__ = _add, _reflected(_add)
    __sub__, __rsub__ = binary("sub"), _reflected("sub")
    __mul__, __rmul__ = binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = binary("true_div"), _reflected("true_div")
    __floordiv__, __rfloordiv__ = binary("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = binary("mod"), _reflected("mod")
    __pow__, __rpow__ = binary("pow"), _reflected("pow")
    __and__, __rand__ = binary("bit_and"), _reflected("bit_and")
    __or__, __ror__ = binary("bit_or"), _reflected("bit_or")
    __xor__, __rxor__ = binary("bit_xor"), _reflected("bit_xor")
    __lshift__, __rlshift__ = binary("shift_left"), _reflected("shift_left")
    __rshift__, __rrshift__ = binary("shift_right"), _reflected("shift_right")
    __matmul__ = _dot
    __lt__, __le__ = binary("less"), binary("less_equal")
    __gt__, __ge__ = binary("greater"), binary("greater_equal")
    __neg__, __abs__, __invert__ = unary("neg"), unary("abs"), unary("bit_not")
    __floor__ = unary("floor")

    def __eq__(self: Any, other: Any) -> Expr:  # type: ignore[override]
        return _equal(self, other)

    def __ne__(self: Any, other: Any) -> Expr:  # type: ignore[override]
        return _not_equal(self, other)

    def __divmod__(self, other: Operand) -> tuple[Expr, Expr]:
        return _divmod(self, other)

    def __rdivmod__(self, other: Operand) -> tuple[Expr, Expr]:
        return _divmod(other, self)

    def __pos__(self) -> Expr:
        return traced(self)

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
        return call_foreign("numpy", name, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Expr:
        return call_foreign("numpy", function.__name__, args, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Expr:
        if function.__name__ == "__getitem__":
            return (args[0] if isinstance(args[0], Table) else capture(args[0]))[args[1]]
        return call_foreign("torch", torch_name(function), args, options or {})


class Expr(_Operators):
    """A traced value. Mixed operands are promoted as in NumPy, where `b`, `h`, `q` and `kv` would
    be int64, and `score` float32.

    It takes Python's operators, `abs`, `astype`, and the package's functions of mods or NumPy's and
    PyTorch's of the same names. It also takes their `clip`, `ceil`, `sign`, `square`, `log10`,
    `rsqrt`, `isclose`, `divmod`, `relu`, `leaky_relu`, `elu`, `gelu`, `silu` and `softplus`.

    Unlike in NumPy, arrays of 16-bit and 8-bit floats are read as float32. A sum or difference of
    int32 values is exact where NumPy's would overflow, unless a product, a cast or a large constant
    went into it, as in a hash. What involves no array has Python's meaning: `2 ** -(h + 1)` is a
    float, and `(q > 1) + (kv > 1)` is an integer. A mod that would mean something else if `kv` were
    a PyTorch tensor is refused.
    """

    __slots__ = ("_handle", "_kind")
    _handle: _core.Expr
    _kind: Kind | None

    def __init__(self, value: Operand | _core.Expr) -> None:
        """A constant, or the value of an array of rank 0."""
        same = _made(value) if isinstance(value, _core.Expr) else traced(value)
        self._handle, self._kind = same._handle, same._kind

    @property
    def type(self) -> ExprType:
        """The library's name of its values' type."""
        return cast(ExprType, TYPES[self._handle.type()])

    def astype(self, dtype: object) -> Expr:
        """A cast to a boolean, i32, i64, f32 or f64."""
        name = {int: "i64", float: "f64"}.get(dtype) or dtype_name(dtype)  # type: ignore[call-overload]
        if name not in _CASTS:
            raise ExpressionError(f"a mod can cast to {', '.join(_CASTS)}, but not to {name}")
        result = apply(_CASTS[name], self)
        if name == "i32":
            return _made(*_promotion.wrapped(result._handle, np.dtype(np.int32)))
        return result

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        raise ExpressionError("a single traced value cannot be indexed")

    def __repr__(self) -> str:
        return f"<flexattn.Expr of type {self.type}>"


_CASTS = {
    "bool": "to_bool",
    "i32": "to_int",
    "i64": "to_int",
    "f32": "to_float",
    "f64": "to_double",
}


class Table(Immutable):
    """What traced values can index."""

    __slots__ = ()

    is_formula = False
    """Whether its elements are computed in the mod, so that it has no rows in memory."""

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...
        @property
        def shape(self) -> tuple[int, ...]: ...
        def read(self, indices: Sequence[Operand]) -> Expr: ...

    def __getitem__(self, index: Any) -> Expr:
        indices = index if isinstance(index, tuple) else (index,)
        while indices and isinstance(indices[-1], slice) and indices[-1] == slice(None):
            indices = indices[:-1]
        return _Slice(self, indices) if len(indices) < self.ndim else self.read(indices)


class _Slice(Expr):
    """A table with its first indices given: it takes more, or is a row for `dot`."""

    __slots__ = ("_indices", "_table")

    def __init__(self, table: Table, indices: tuple[Operand, ...]) -> None:
        self._table, self._indices, self._kind = table, indices, None

    @property
    def _handle(self) -> _core.Expr:  # type: ignore[override]
        return self._table.read(self._indices)._handle

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        return self._table[self._indices + (index if isinstance(index, tuple) else (index,))]


class Captured(_Operators, Table):
    """An array that a mod reads: `table[h, kv - q]`. It is viewed, not copied.

    `name` appears in printed mods and in errors, and lets a plan's run rebind it.
    """

    __slots__ = ("_handle", "_kind", "ndim")
    ndim: int
    """How many indices a read takes."""

    def __new__(cls, values: Any, name: str = "") -> Captured:
        # Its elements are traced already, and a table of them would hide where they come from.
        if isinstance(values, Table) and values.is_formula and not name:
            return cast(Captured, values)
        return object.__new__(cls)

    def __copy__(self) -> Captured:
        return self

    def __init__(self, values: ArrayLike | _core.Captured, name: str = "") -> None:
        if isinstance(values, _core.Captured):
            self._handle, self.ndim = values, values.rank()
            self._kind = NARROW.get(values.values().dtype())
        else:
            self._adopt(view_of(values, name or "a table"), name)

    def _adopt(self, view: _core.Tensor, name: str) -> None:
        self._handle = _core.Captured(view, name)
        self.ndim, self._kind = self._handle.rank(), NARROW.get(view.dtype())

    @property
    def name(self) -> str:
        """What text, errors and a plan's run call it."""
        return self._handle.name()

    @property
    def values(self) -> Tensor:
        """The array that it views."""
        return Tensor(self._handle.values())

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.values.shape

    def read(self, indices: Sequence[Operand]) -> Expr:
        """The element at one index per dimension. Without the last, the row that `dot` takes."""
        return _made(self._handle.read([handle_of(index) for index in indices]), self._kind)

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Expr:
        if type(index) is Expr and self.ndim == 1:
            return _made(self._handle.read((index._handle,)), self._kind)
        return Table.__getitem__(self, index)

    def __repr__(self) -> str:
        return f"Captured({self.values!r}, name={self.name!r})"


def capture(array: Any) -> Captured:
    """The one capture of `array` in the mod that is being traced."""
    known = TRACING.tables
    if known is None:
        return Captured(array)
    key = id(array)
    if key not in known:
        name = TRACING.names.get(key, "")
        # A guard takes time, and within one call only autograd has a use for it.
        is_bare = TRACING.is_for_one_call and not is_followed_by_autograd(array)
        table = object.__new__(Captured)
        table._adopt((_core.Tensor if is_bare else view_of)(array, name or "a table"), name)
        known[key] = array, table
    return known[key][1]


class _Tracing(threading.local):
    # By id. The array is held so that no other takes its id.
    tables: dict[int, tuple[object, Captured]] | None = None
    names: dict[int, str]
    # How the mod that is being traced follows its arrays, unless it takes them as they are now.
    following: Any = None
    is_for_one_call = False
    # Whether `isinstance` takes traced values for PyTorch's tensors, and whether it was asked.
    as_tensors = False
    asked_for_tensor = False


TRACING = _Tracing()


def where(condition: Operand, x: Operand, y: Operand) -> Expr:
    """`x` where the boolean `condition` holds, else `y`. The other side may read out of range."""
    return apply("where", condition, x, y)


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Expr:
    """minimum(maximum(x, min), max), leaving out a bound that is None."""
    result = Expr(x) if min is None else maximum(x, min)
    return result if max is None else minimum(result, max)


minimum, maximum = binary("min"), binary("max")
dot = _dot
to_bool, to_int = unary("to_bool"), unary("to_int")
to_float, to_double = unary("to_float"), unary("to_double")
minimum.__doc__ = "The lesser of two values, or NaN if either is."
maximum.__doc__ = "The greater of two values, or NaN if either is."
to_bool.__doc__ = "Whether the value is not zero."
to_int.__doc__ = "Truncates and saturates to int64. NaN gives 0."
to_float.__doc__ = "Rounds to float32."
to_double.__doc__ = "Converts to float64."

# The named functions of the library's table of operations, each of which the package exports.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    name: _function(name, arity) for name, arity in _core.functions()
}
