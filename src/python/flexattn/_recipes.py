"""What a mod computes from its arrays without a traced value, such as `np.exp(w)` or `w[0]`.

A recipe remembers each step, so that the result can be made again before each call.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from flexattn import _core
from flexattn._errors import InvalidArgumentError
from flexattn._expr import TRACING, Captured, Expr, capture
from flexattn._memory import Guard, check_memory, is_torch, view_of
from flexattn._promotion import PYTHON_FLOAT

Index: TypeAlias = Sequence[Any]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The arguments of a call, with `function` applied to whatever is no container or slice."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind(map_leaves(function, item) for item in tree)
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if kind is slice:
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


@contextlib.contextmanager
def unwatched(gradients: bool = False) -> Iterator[None]:
    """PyTorch computes as usual here, unseen by the tracer, and by default by autograd."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
    else:
        with torch._C.DisableTorchFunction(), torch.set_grad_enabled(gradients):
            yield


def _read_only(value: Any) -> Any:
    """A step that would write to a NumPy array fails instead."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _shares_memory(x: Any, y: Any) -> bool:
    if is_torch(x) and is_torch(y):
        return bool(x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr())
    return isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and np.may_share_memory(x, y)


def dtype_text(value: Any) -> str:
    """For example "float32", for an array or a number."""
    dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
    return str(dtype).removeprefix("torch.")


class Recipe:
    """One of the caller's arrays, or `function(*args, **options)`, among which are recipes."""

    def __init__(
        self, name: str, function: Any, args: Sequence[Any] = (), options: Any = None
    ) -> None:
        self.name, self.function, self.args, self.options = name, function, args, options or {}
        self.parents = [x for x in leaves_of((args, self.options)) if isinstance(x, Recipe)]
        # The recipes without a function that it starts from, by the identity of their arrays.
        self.roots: dict[int, Recipe] = {}
        for parent in self.parents:
            self.roots |= parent.roots or {id(parent.array): parent}
        # Gives an element as a traced value, in `cost` operations, if a mod can compute it.
        self.formula: Callable[[Index], Expr] | None = None
        self.cost = 1
        self.has_fixed_shape = True
        self.array: Any = None
        self.value: Any = None
        self.is_view = False
        self.is_all_torch = False

    @staticmethod
    def of(array: Any, name: str) -> Recipe:
        root = Recipe(name, None)
        root.array, root.is_all_torch = array, is_torch(array)
        with unwatched():
            root.value = root.compute({})
        return root

    def evaluate(self) -> None:
        """Sets `value` from the values that its parents had when they were made."""
        with unwatched():
            self.value = self._apply(lambda parent: parent.value)
            self.is_all_torch = all(x.is_all_torch for x in self.parents) and (
                is_torch(self.value) or isinstance(self.value, tuple)
            )
            self.is_view = any(_shares_memory(self.value, x.value) for x in self.parents)

    @property
    def sources(self) -> list[Recipe]:
        return list(self.roots.values()) or [self]

    @property
    def shape(self) -> tuple[int, ...]:
        with unwatched():
            return tuple(getattr(self.value, "shape", ()))

    @property
    def dtype(self) -> str:
        with unwatched():
            return dtype_text(self.value)

    def _apply(self, value_of: Callable[[Recipe], Any]) -> Any:
        args, options = map_leaves(
            lambda x: value_of(x) if isinstance(x, Recipe) else x, (self.args, self.options)
        )
        if self.name in ("from_numpy", "as_tensor") and args and isinstance(args[0], np.ndarray):
            args = (args[0].copy(), *args[1:])  # PyTorch has no read-only tensors.
        return _read_only(self.function(*args, **options))

    def compute(self, known: dict[int, Any]) -> Any:
        """From the arrays as they are now, but for those whose identities are in `known`."""
        key = id(self.array if self.function is None else self)
        if key not in known:
            if self.function is not None:
                known[key] = self._apply(lambda parent: parent.compute(known))
            else:
                if is_torch(self.array):
                    check_memory(self.array)
                known[key] = _read_only(self.array)
        return known[key]

    def view(self) -> _core.Tensor:
        if self.function is None:
            return view_of(self.array, self.name or "a table")
        with unwatched():
            guard = Computed(self)
            return _core.Tensor(guard.memory, "a table").guarded(guard)

    def table(self) -> Captured:
        """The one capture of its value in the mod that is being traced."""
        if self.function is None:
            if TRACING.tables is not None:
                TRACING.names[id(self.array)] = self.name
            return capture(self.array)
        known = {} if TRACING.tables is None else TRACING.tables
        if id(self) not in known:
            name = "_".join([self.sources[0].name or "table", self.name.strip("_.")])
            known[id(self)] = self, Captured(_core.Captured(self.view(), name))
        return known[id(self)][1]

    def element(self, index: Index) -> Expr:
        value = Expr(self.table().read(index) if self.formula is None else self.formula(index))
        if type(self.value) is float:
            value._kind = PYTHON_FLOAT
        return value


class Computed(Guard):
    """The guard of a table that holds a recipe's result, which it renews before each use."""

    __slots__ = ("_guards", "_is_alias", "memory", "recipe")

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._guards = [guard for root in recipe.sources for guard in _core.guards(root.view())]
        step = recipe
        while step.is_view and len(step.parents) == 1:
            step = step.parents[0]
        self._is_alias = step.function is None
        value = recipe.value
        if self._is_alias:
            self.memory = value
        else:
            self.memory = value.clone() if is_torch(value) else np.array(value)

    @property
    def arrays(self) -> Sequence[Any]:
        return [root.array for root in self.recipe.sources]

    def check(self, current: bool = True) -> None:
        for guard in self._guards:
            guard.check()
        if self._is_alias:
            return
        with unwatched():
            value = self.recipe.compute({})
            if np.shape(value) != self.memory.shape:
                raise InvalidArgumentError(
                    f"the result of {self.recipe.name} in a mod had the shape "
                    f"{list(self.memory.shape)}, and now has {list(np.shape(value))}: make the mod "
                    "again"
                )
            if is_torch(value):
                with sys.modules["torch"].inference_mode():
                    self.memory.copy_(value)
            else:
                self.memory[...] = value

    def gradient(self, array: Any, of_result: Any) -> Any:
        """The gradient of one of `arrays`, given the table's, if the recipe is all PyTorch's."""
        torch = sys.modules["torch"]
        with torch.inference_mode(False), unwatched(gradients=True):
            leaf = array.detach().clone().requires_grad_()
            result = self.recipe.compute({id(array): leaf})
            if not result.requires_grad:
                return torch.zeros_like(leaf)
            given = torch.as_tensor(of_result).to(result)
            return torch.autograd.grad(result, leaf, given, materialize_grads=True)[0]


def computed_from(array: Any, tables: Mapping[str, Captured]) -> dict[str, Computed]:
    """Those of a mod's tables that are computed from `array` before each call."""
    return {
        name: guard
        for name, table in tables.items()
        for guard in _core.guards(table._handle.values())
        if isinstance(guard, Computed) and id(array) in guard.recipe.roots
    }


def twins_of(name: str, tables: Mapping[str, Captured]) -> list[str]:
    """Where two mods that read one array `w` are combined, the tables `w_2`, `w_3` and so on."""
    numbered = [key for key in tables if re.fullmatch(rf"{re.escape(name)}_\d+", key)]
    array = array_of(tables[name]) if numbered and name in tables else None
    return [key for key in numbered if array is not None and array_of(tables[key]) is array]


def array_of(table: Captured) -> Any:
    """The caller's array that `table` views, or None."""
    guards = _core.guards(table._handle.values())
    arrays = [x for guard in guards if not isinstance(guard, Computed) for x in guard.arrays]
    return arrays[0] if arrays else None
