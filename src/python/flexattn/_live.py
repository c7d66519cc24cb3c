"""Stands in for the arrays of a mod that is kept, so that none of their values is frozen into it.

Whatever the mod's function does with a stand-in becomes a recipe. Only a value that Python itself
needs, as `if` does, cannot be followed.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from flexattn import _core
from flexattn._errors import ExpressionError
from flexattn._expr import TRACING, Captured, Expr, Operand, Table
from flexattn._foreign import call_foreign, torch_name
from flexattn._formulas import describe
from flexattn._memory import is_torch
from flexattn._recipes import Recipe, leaves_of, map_leaves, unwatched

_SHAPE = frozenset({"__len__", "nbytes", "nelement", "numel", "shape", "size", "stride", "strides"})
_METADATA = _SHAPE | {
    *("device", "dim", "dtype", "element_size", "itemsize", "layout", "ndim", "requires_grad"),
    *("is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_complex", "result_type"),
    *("__repr__", "__format__", "__hash__"),
}
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_IN_PLACE = frozenset({"__setitem__", *(f"__i{name}__" for name in _OPERATORS)})


class Following:
    """Which arrays one trace follows: all for a mod that is kept, or for one that serves a single
    backward pass, those named in `gradients`."""

    def __init__(self, is_score: bool, gradients: Collection[str] | None) -> None:
        self.is_score, self.gradients = is_score, gradients
        self.roots: dict[int, Live] = {}
        # The tensors that the mod makes from no array. They are held so that none takes their ids.
        self.made: dict[int, object] = {}

    def follows(self, name: str) -> bool:
        # A mod's arrays get the endings _2, _3 and so on where their names are the same.
        stems = re.sub(r"\W", "_", name or "table"), "table"
        return self.gradients is None or any(wanted.startswith(stems) for wanted in self.gradients)

    def stand_in(self, array: Any, name: str) -> Live:
        if id(array) not in self.roots:
            self.roots[id(array)] = Live(Recipe.of(array, name))
        return self.roots[id(array)]

    def watching_torch(self) -> contextlib.AbstractContextManager[object]:
        """Tensors need not be searched for, since PyTorch reports each use."""
        return _torch_mode()() if "torch" in sys.modules else contextlib.nullcontext()


def _is_traced(value: object) -> bool:
    return isinstance(value, Expr | Captured)


def _followed(value: Any) -> Any:
    """A stand-in for a tensor that is to be followed, and any other value as it is."""
    following = TRACING.following
    if following is None or not is_torch(value) or id(value) in following.made:
        return value
    name = TRACING.names.get(id(value), "")
    return following.stand_in(value, name) if following.follows(name) else value


def _constant(result: Any) -> Any:
    if TRACING.following is not None:
        TRACING.following.made |= {id(x): x for x in leaves_of(result) if is_torch(x)}
    return result


def _fixed(recipe: Recipe, use: str, has_gradient: bool) -> None:
    """The mod is about to take the present value of `recipe` for good."""
    following = TRACING.following
    if following is None or (following.gradients is not None and not has_gradient):
        return
    names = ", ".join(root.name or "a tensor" for root in recipe.sources)
    if following.gradients is not None:
        raise ExpressionError(f"the gradient of {names} cannot be followed through {use}")
    raise ExpressionError(
        f"a mod that is kept reads {names} at each call, but {use} would fix its present value. "
        "Use flexattn.where in place of a branch, compute the value outside the mod, or pass the "
        "function straight to each call"
    )


def _writes(name: str, options: dict[str, Any]) -> bool:
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return in_place or options.get("out") is not None or bool(options.get("inplace"))


def _wrapped(recipe: Recipe) -> Any:
    value = recipe.value
    if isinstance(value, tuple | list):  # Several results, as of `sort` or `split`.
        if not recipe.has_fixed_shape and re.search("chunk|split|unbind", recipe.name):
            _fixed(recipe, f"the number of results of {recipe.name}", False)
        parts = [_step("part", operator.getitem, (recipe, i), {}) for i in range(len(value))]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if is_torch(value) or isinstance(value, np.ndarray | np.generic | int | float):
        return Live(recipe)
    _fixed(recipe, recipe.name, False)
    return value


def _step(name: str, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    recipe = Recipe(name, function, args, options)
    recipe.evaluate()
    describe(recipe, TRACING.following is None or TRACING.following.is_score)
    return _wrapped(recipe)


def record(name: str, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """What `function(*args, **options)` gives, as a stand-in if there is one among them."""
    args, options = map_leaves(_followed, (tuple(args), options))
    given = [x for x in leaves_of((args, options)) if isinstance(x, Live)]
    bare = name.lstrip(".")
    is_like = (bare.endswith("_like") or bare.startswith("new_")) and len(given) == 1
    if not given or bare in _METADATA or (is_like and args and args[0] is given[0]):
        for live in given:
            if (bare in _SHAPE or is_like) and not live._recipe.has_fixed_shape:
                _fixed(live._recipe, f"{bare}, which depends on values here,", False)
        args, options = map_leaves(plain, (args, options))
        with unwatched(gradients=not given):
            return _constant(function(*args, **options))
    if _writes(bare, options):
        raise ExpressionError(
            f"a mod cannot write to an array with {bare}: make a new one, as in x = x + 1"
        )
    args, options = map_leaves(lambda x: x._recipe if isinstance(x, Live) else x, (args, options))
    result = _step(name, function, args, options)
    if isinstance(result, Live) and result._recipe.is_view:
        for live in given:
            live._is_viewed = True
    return result


def plain(value: Any) -> Any:
    """What a stand-in stands for."""
    if not isinstance(value, Live):
        return value
    recipe = value._recipe
    return recipe.array if recipe.function is None else recipe.value


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **options: getattr(x, name)(*args, **options)


def _assigned(array: Any, index: Any, value: Any) -> Any:
    copy = array.clone() if is_torch(array) else array.copy()
    copy[index] = value
    return copy


class Live(Table):
    """An array or a number that comes from a mod's arrays."""

    __slots__ = ("_is_viewed", "_recipe")
    __hash__ = object.__hash__

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._is_viewed = recipe, False

    @property
    def is_formula(self) -> bool:  # type: ignore[override]
        return self._recipe.formula is not None

    @property
    def ndim(self) -> int:
        return len(self._recipe.shape)

    def read(self, indices: Sequence[Operand]) -> Expr:
        if len(indices) == self.ndim:
            return self._recipe.element(indices)
        return self._recipe.table().read(indices)

    def _flexattn_view(self) -> _core.Tensor:
        return self._recipe.view()

    def __getitem__(self, index: Any) -> Any:
        if any(map(_is_traced, leaves_of(index))):
            return super().__getitem__(index)
        return record("getitem", operator.getitem, (self, index), {})

    def _replace(self, result: Live, name: str) -> Live:
        """Changes an array that the mod has made, and that nothing else sees."""
        recipe = self._recipe
        if recipe.function is None or recipe.is_view or self._is_viewed:
            raise ExpressionError(
                f"a mod cannot write to an array with {name}: make a new one, as in x = x + 1"
            )
        if (result._recipe.shape, result._recipe.dtype) != (recipe.shape, recipe.dtype):
            result = record("assigned", _assigned, (self, ..., result), {})
        self._recipe = result._recipe
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        self._replace(record("assigned", _assigned, (self, index, value), {}), "[...] =")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(type(self._recipe.value), name, None)):
            return record(name, operator.attrgetter(name), (self,), {})
        if name == "tolist" and self.ndim:
            return lambda: [item.tolist() for item in self]
        name = "item" if name == "tolist" else name

        def method(*args: Any, **options: Any) -> Any:
            if any(map(_is_traced, leaves_of((args, options)))):
                known_as = ".where" if name == "where" else name
                owner = type(plain(self)).__name__
                return call_foreign(owner, known_as, (self, *args), options)
            return record(f".{name}", _method(name), (self, *args), options)

        return method

    def __len__(self) -> int:
        return int(record("__len__", len, (self,), {}))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        with unwatched():
            return repr(plain(self))

    def __format__(self, style: str) -> str:
        with unwatched():
            return format(plain(self), style)

    def __contains__(self: Any, value: Any) -> bool:
        return bool((self == value).any())

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if any(map(_is_traced, args)):
            return NotImplemented
        if method == "__call__":
            return record(ufunc.__name__, ufunc, args, options)
        name = f"{ufunc.__name__}_{method}" + "_" * (method == "at")
        return record(name, getattr(ufunc, method), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if any(map(_is_traced, leaves_of((args, options)))):
            return NotImplemented
        return record(function.__name__, function, args, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if any(map(_is_traced, leaves_of((args, options)))):
            with unwatched():
                return Expr.__torch_function__(function, types, args, options)
        name = torch_name(function)
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
        if name in _CONVERSIONS and isinstance(live := _followed(args[0]), Live):
            return getattr(live, name)(*args[1:], **options)
        if name == "tolist" and isinstance(live := _followed(args[0]), Live):
            return live.tolist()
        return record(name, function, args, options)


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Live, *others: Any) -> Any:
        if any(map(_is_traced, others)):
            return NotImplemented
        return record(name, function, (*others, self) if is_reflected else (self, *others), {})

    return method


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Live, other: Any) -> Any:
        value = self._recipe.value
        if _is_traced(other) or not (is_torch(value) or isinstance(value, np.ndarray)):
            return NotImplemented
        return self._replace(_operator(name)(self, other), "an operator such as +=")

    return method


def _conversion(name: str, use: str) -> Callable[..., Any]:
    def method(self: Live, *args: Any, **options: Any) -> Any:
        is_real = name not in ("__bool__", "__int__", "__index__") and "float" in self._recipe.dtype
        _fixed(self._recipe, use, is_real)
        with unwatched():
            if name == "__array__":
                return np.asarray(self._recipe.value, *args, **options)
            return getattr(self._recipe.value, name)(*args, **options)

    return method


_CONVERSIONS = {
    "__bool__": "a branch on it",
    "__index__": "its use as a count or as the index of a list",
    "__int__": "a conversion to a Python number",
    "__float__": "a conversion to a Python number",
    "__array__": "a function that needs a plain array",
    "__dlpack__": "a function that needs a plain array",
}
for _name, _use in _CONVERSIONS.items():
    setattr(Live, _name, _conversion(_name, _use))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", *_OPERATORS):
    setattr(Live, f"__{_name}__", _operator(_name))
for _name in _OPERATORS:
    setattr(Live, f"__r{_name}__", _operator(_name, is_reflected=True))
    setattr(Live, f"__i{_name}__", _in_place(_name))


@functools.cache
def _torch_mode() -> Any:
    class Watch(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if TRACING.following is None:
                return function(*args, **kwargs or {})
            return Live.__torch_function__(function, types, args, kwargs)

    return Watch


def recording(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """For a function that has no hook for stand-ins, such as `float` or `np.asarray`."""

    def call(*args: Any, **options: Any) -> Any:
        leaves = [_followed(x) for x in leaves_of((args, options))]
        if any(map(_is_traced, leaves)) or not any(isinstance(x, Live) for x in leaves):
            return function(*args, **options)
        return record(name or function.__name__, function, args, options)

    return call
