"""Expresses an element of a recipe's result in the mod itself: `np.exp(w)[h]` as `exp(w[h])`.

The mod then reads the caller's array, so that its gradient is whole and a plan can rebind it.
"""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from flexattn._errors import Error
from flexattn._expr import Captured, Expr, apply, fold
from flexattn._foreign import FOREIGN, call_foreign
from flexattn._memory import is_torch
from flexattn._recipes import Index, Recipe, leaves_of, unwatched

_Formula: TypeAlias = tuple[Callable[[Index], Expr], int]
"""What gives an element, and in how many operations."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names(
    "array asanyarray asarray ascontiguousarray astype bool clone contiguous copy cpu double float "
    "from_numpy int item long numpy as_tensor tensor to"
)
_GATHERS = _names("gather getitem index_select take take_along_axis")
_MOVES = _GATHERS | _names(
    "T broadcast_to diagonal expand expand_dims flatten flip mT moveaxis movedim narrow permute "
    "ravel repeat repeat_interleave reshape roll select squeeze swapaxes t tile transpose "
    "unflatten unsqueeze view"
)
_REDUCTIONS = {
    **{"sum": "add", "mean": "add", "prod": "mul"},
    **{"max": "max", "amax": "max", "min": "min", "amin": "min"},
}
# With the others above, the steps whose results have shapes that no value can change.
_SHAPED = _names(
    "argsort array_split assigned cat chunk concatenate cumprod cumsum data detach diff linear "
    "log_softmax matmul outer pad part softmax softplus sort split stack unbind"
)
_CASTS = {"bool": "to_bool", "int64": "to_int", "float32": "to_float", "float64": "to_double"}
# A mod may have 4096 operations, and runs them for every tile.
_MAX_COST = 512


def _of_type(recipe: Recipe, value: Expr) -> Expr:
    return apply(_CASTS[recipe.dtype], value)


def _broadcast(operand: Any, shape: tuple[int, ...], index: Index) -> Any:
    """The element of `operand` that goes into element `index` of a result of `shape`."""
    sizes = operand.shape if isinstance(operand, Recipe) else np.shape(operand)
    skipped = len(shape) - len(sizes)
    at = [index[skipped + d] if n == shape[skipped + d] else 0 for d, n in enumerate(sizes)]
    if isinstance(operand, Recipe):
        return operand.element(at)
    return Captured(operand, "_constants").read(at) if sizes else operand


def _elementwise(recipe: Recipe, name: str) -> _Formula | None:
    shape = recipe.shape
    operands = [*recipe.args, *recipe.options.values()]
    with unwatched():
        shapes = [x.shape if isinstance(x, Recipe) else tuple(np.shape(x)) for x in operands]
    if np.broadcast_shapes(*shapes) != shape:
        return None

    def element(index: Index) -> Expr:
        with unwatched():
            args = [_broadcast(x, shape, index) for x in recipe.args]
            options = {key: _broadcast(x, shape, index) for key, x in recipe.options.items()}
        return _of_type(recipe, call_foreign("", name, args, options))

    return element, 1 + sum(parent.cost for parent in recipe.parents)


def _copy(recipe: Recipe, source: Recipe, is_detached: bool) -> _Formula | None:
    shape, rank = recipe.shape, len(source.shape)
    if shape != source.shape and (shape or math.prod(source.shape) != 1):
        return None

    def element(index: Index) -> Expr:
        value = source.element(index if shape else (0,) * rank)
        return _of_type(recipe, apply("stop_gradient", value) if is_detached else value)

    return element, 1 + source.cost


def _reduction(recipe: Recipe, name: str, source: Recipe) -> _Formula | None:
    given = recipe.options
    rank = len(source.shape)
    if given.keys() - {"axis", "dim", "keepdim", "keepdims"} or len(recipe.args) > 2 or not rank:
        return None
    axes = given.get("axis", given.get("dim", recipe.args[1] if recipe.args[1:] else None))
    axes = range(rank) if axes is None else [int(axis) % rank for axis in np.ravel(axes)]
    kept = [dim for dim in range(rank) if dim not in axes]
    keeps_rank = len(recipe.shape) == rank
    count = math.prod(source.shape[axis] for axis in axes)

    def element(index: Index) -> Expr:
        outer = {dim: index[dim if keeps_rank else i] for i, dim in enumerate(kept)}
        terms = []
        for inner in itertools.product(*(range(source.shape[axis]) for axis in axes)):
            at = outer | dict(zip(axes, inner, strict=True))
            terms.append(_of_type(recipe, source.element([at[dim] for dim in range(rank)])))
        total = fold(_REDUCTIONS[name], terms)
        return total / count if name == "mean" else total

    return (element, count * (1 + source.cost)) if count and len(axes) else None


def _varying(positions: Any) -> list[int]:
    return [
        dim
        for dim, size in enumerate(positions.shape)
        if size > 1 and positions.strides[dim] and (positions != positions.take([0], dim)).any()
    ]


def _coordinate(moved: Recipe, size: int) -> tuple[Callable[[Index], Any], list[int]]:
    """From an index of a step's result to one coordinate of its operand, whose dimension has that
    `size`, and the dimensions of the result that it depends on."""
    if moved.parents:
        return moved.element, list(range(len(moved.shape)))
    with unwatched():
        positions = np.asarray(moved.value)
    # Without the dimensions along which it is broadcast, the search is quick.
    positions = positions[(*(slice(None if step else 1) for step in positions.strides), ...)]
    dims = _varying(positions)
    positions = positions[tuple(slice(None) if d in dims else 0 for d in range(positions.ndim))]
    if not dims:
        return lambda index: int(positions), dims
    if np.array_equal(positions, np.arange(size)):
        return lambda index: index[dims[0]], dims
    table = Captured(positions.copy(), "_positions")
    return lambda index: table.read([index[dim] for dim in dims]), dims


def _move(recipe: Recipe, name: str, source: Recipe) -> _Formula | None:
    """Finds out where each element comes from by applying the step to arrays of positions."""
    if recipe.dtype != source.dtype or "order" in recipe.options or not source.shape:
        return None
    function, sizes = recipe.function, source.shape
    coordinates, used = [], set()
    for dim, size in enumerate(sizes):
        positions: Any = np.arange(size).reshape(size, *(1,) * (len(sizes) - dim - 1))
        with unwatched():
            if is_torch(source.value):
                positions = sys.modules["torch"].from_numpy(positions).expand(sizes)
                function = type(positions).reshape if name == "view" else function
            else:
                positions = np.broadcast_to(positions, sizes)
        moved = Recipe(name, function, (positions, *recipe.args[1:]), recipe.options)
        moved.evaluate()
        if moved.shape != recipe.shape:
            return None
        coordinate, dims = _coordinate(moved, size)
        coordinates.append(coordinate)
        used.update(dims)
    # An index that selects nothing must be in range all the same.
    checks = {
        dim: Captured(np.zeros(size, np.int64), "_in_range")
        for dim, size in enumerate(recipe.shape)
        if dim not in used
    }

    def element(index: Index) -> Expr:
        at = [coordinate(index) for coordinate in coordinates]
        for dim, zeros in checks.items():
            if type(index[dim]) is not int or not 0 <= index[dim] < zeros.shape[0]:
                at[0] = zeros[index[dim]] + at[0]
        return source.element(at)

    return element, 1 + source.cost


def _has_fixed_shape(recipe: Recipe, name: str) -> bool:
    if not recipe.shape and not isinstance(recipe.value, tuple | list):
        return True
    if not all(parent.has_fixed_shape for parent in recipe.parents):
        return False
    if name in _MOVES:
        # An array of integers selects as many elements as it has. A slice's bounds may change.
        others = [x for x in leaves_of((recipe.args[1:], recipe.options)) if isinstance(x, Recipe)]
        return all(name in _GATHERS and x.shape and x.dtype != "bool" for x in others)
    if name == "where":
        return len(recipe.args) == 3
    known = (FOREIGN, _COPIES, _REDUCTIONS, _SHAPED)
    return isinstance(recipe.function, np.ufunc) or any(
        name in names or name.removeprefix("r") in names for names in known
    )


def _formula(recipe: Recipe, name: str) -> _Formula | None:
    source = recipe.args[0] if recipe.args else None
    if name in _MOVES and isinstance(source, Recipe):
        return _move(recipe, name, source)
    if recipe.dtype not in _CASTS:
        return None
    if isinstance(source, Recipe) and len(recipe.parents) == 1:
        if name in _COPIES or name in ("detach", "data"):
            return _copy(recipe, source, name not in _COPIES)
        if name in _REDUCTIONS:
            return _reduction(recipe, name, source)
    # The method `where` has its operands in another order than the function.
    if recipe.name == ".where" or name in ("dot", "matmul"):
        return None
    return _elementwise(recipe, name)


def describe(recipe: Recipe, wants_formula: bool) -> None:
    """Finds out whether the shape of a new recipe is fixed, and its formula if there is one."""
    name = recipe.name.strip("_.")
    recipe.has_fixed_shape = _has_fixed_shape(recipe, name)
    if not (
        wants_formula
        and not isinstance(recipe.value, tuple | list)
        and all(x.has_fixed_shape for x in (recipe, *recipe.parents))
        and any("float" in root.dtype for root in recipe.sources)
        and not any(isinstance(parent.value, tuple | list) for parent in recipe.parents)
    ):
        return
    try:
        # Without a cycle, the arrays go as soon as the mod does.
        found = _formula(weakref.proxy(recipe), name)
        if found is not None and found[1] <= _MAX_COST:
            found[0]((0,) * len(recipe.shape))
            recipe.formula, recipe.cost = found
    except (Error, TypeError, ValueError, RuntimeError, IndexError):
        pass  # A mod has no such operation, or not with these arguments: a table will serve.
