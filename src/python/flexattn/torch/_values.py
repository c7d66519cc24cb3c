"""The traced values behind a mod's tensors, and how operations on them are routed."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from ._dtypes import (
    INDEX_DTYPES,
    KINDS,
    NUMBER_TYPES,
    PLAIN_TENSORS,
    SYMBOL_DTYPES,
    kind_of,
    literal,
)
from ._program import Trace, TraceError, unsupported
from ._registry import ELEMENTWISE, STRUCTURAL, Function, checked, name_of


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise TraceError(f"{what} is not supported in a mod, as its value varies: {advice}")

    return refuse


def _operator(name: str, reflected: bool = False) -> Function:
    def method(self: Traced, other: Any) -> Any:
        if type(self) is Scalar:
            if type(other) in PLAIN_TENSORS and other.dim() == 0:
                other = _read(self.trace, other, ())
            if type(other) in _SIMPLE:
                function = ELEMENTWISE[name]
                return function(other, self) if reflected else function(self, other)
        return call(name, (other, self) if reflected else (self, other), {})

    return method


def _operators(name: str) -> tuple[Function, Function, Function]:
    """The plain, reflected and in-place forms."""
    return _operator(name), _operator(name, True), _method(f"{name}_")


def _method(name: str) -> Function:
    return lambda *args, **kwargs: call(name, args, kwargs)


class Traced:
    """Stands for a tensor whose values are not known while the mod runs."""

    __slots__ = ("dtype", "trace")
    dtype: torch.dtype
    trace: Trace
    shape: Sequence[int]

    layout = torch.strided
    is_nested = is_sparse = is_quantized = False
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators.

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __rdiv__ = __rtruediv__  # The name under which it arrives.
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __eq__ = _operator("eq")
    __ne__ = _operator("ne")
    __hash__ = object.__hash__
    __neg__ = _method("neg")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_not")
    __matmul__ = _method("matmul")
    __getitem__ = _method("getitem")
    __setitem__ = _method("setitem")

    __bool__ = _refusal(
        "a data-dependent `if` (or `and`, `or`, `not` or `in`)",
        "use torch.where, `&`, `|`, `~`, torch.isin, torch.minimum or torch.maximum",
    )
    __int__ = __index__ = _refusal(
        "using a traced value as a Python int (int(), range(), a slice's bound, a list's index)",
        "use .long(), or index a tensor",
    )
    __float__ = _refusal(
        "using a traced value as a Python float (float(), the math module)",
        "use .float() and torch's functions",
    )
    item = tolist = numpy = _refusal("item(), tolist() or numpy()", "keep it as a tensor")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Mods run on every call, so the commonest operations take the shortest way.
        if func is _GETITEM and type(args[0]) in PLAIN_TENSORS:
            tensor, index = args
            items = index if type(index) is tuple else (index,)
            if (found := _index_leading(tensor, (), items)) is not None:
                return found
        name = name_of(func)
        if not kwargs and name in ELEMENTWISE and _SIMPLE.issuperset(map(type, args)):
            return checked(name, ELEMENTWISE[name], *args)
        return call(name, args, kwargs or {})

    if TYPE_CHECKING:  # See `add_methods`.

        def __getattr__(self, name: str) -> Any: ...

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of shape {list(self.shape)}>"

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def requires_grad(self) -> bool:
        if not self.carries_gradient() or 0 in self.shape:
            return False
        return self.trace.carriers.get(self.at([0] * self.ndim).text, False)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def where(self, condition: Any, other: Any) -> Any:
        return call("Tensor.where", (self, condition, other), {})

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return False

    def element_size(self) -> int:
        return self.dtype.itemsize


class Scalar(Traced):
    """A traced tensor of rank 0. `text` is a name or a literal, of the dtype's kind."""

    __slots__ = ("text",)
    shape = torch.Size()

    def __init__(self, trace: Trace, text: str, dtype: torch.dtype) -> None:
        if text in trace.carriers:
            if not dtype.is_floating_point:
                del trace.carriers[text]
            elif not torch.is_grad_enabled():
                text = trace.without_gradient(text)
        self.trace = trace
        self.text = text
        self.dtype = dtype

    def at(self, index: Sequence[Any]) -> Scalar:
        return self

    def copy(self) -> Scalar:
        return Scalar(self.trace, self.text, self.dtype)

    def carries_gradient(self) -> bool:
        """False if the value is sure to have no gradient."""
        return self.text in self.trace.carriers


class Array(Traced):
    """A traced tensor of higher rank, whose elements are computed when they are asked for.

    `at` takes one index per dimension, each an int or a Scalar. `origin` is set if the array is
    part of a real tensor, and `factors` if it is a product: both let a sum become a `dot`.
    """

    __slots__ = ("at", "detached", "factors", "origin", "shape")

    def __init__(
        self,
        trace: Trace,
        shape: Sequence[int],
        dtype: torch.dtype,
        at: Callable[[Sequence[Any]], Scalar],
    ) -> None:
        self.trace = trace
        self.shape = shape if type(shape) is torch.Size else torch.Size(shape)
        self.dtype = dtype
        self.detached = trace.is_paused()
        self.at = _without_grad(at) if self.detached else at
        # The tensor, and for each dimension the text of its index, or None while it is open.
        self.origin: tuple[Tensor, tuple[str | None, ...]] | None = None
        self.factors: Sequence[Any] = ()

    def __getitem__(self, index: Any) -> Any:
        if self.origin is not None:
            tensor, indices = self.origin
            fixed: Any = indices[: len(indices) - len(self.shape)]
            items = index if type(index) is tuple else (index,)
            if (
                None not in fixed
                and (found := _index_leading(tensor, fixed, items, self.trace)) is not None
            ):
                return found
        return call("getitem", (self, index), {})

    def copy(self) -> Array:
        other = Array(self.trace, self.shape, self.dtype, self.at)
        if not other.detached:
            other.origin, other.factors, other.detached = self.origin, self.factors, self.detached
        return other

    def carries_gradient(self) -> bool:
        return self.trace.differentiable and self.dtype.is_floating_point and not self.detached


def _without_grad(at: Callable[[Sequence[Any]], Scalar]) -> Callable[[Sequence[Any]], Scalar]:
    """An array's elements are computed later, when gradients may be enabled again."""
    return torch.no_grad()(lambda index: at(index).copy())


def remembered(at: Callable[[Sequence[Any]], Scalar]) -> Callable[[Sequence[Any]], Scalar]:
    """Records each element once, however many sums use it."""
    known: dict[tuple[Any, ...], Scalar] = {}

    def once(index: Sequence[Any]) -> Scalar:
        key = (torch.is_grad_enabled(), *(i if type(i) is int else i.text for i in index))
        if key not in known:
            known[key] = at(index)
        return known[key].copy()

    return once


_GETITEM = Tensor.__getitem__
_SIMPLE = frozenset((Scalar, *NUMBER_TYPES))


def add_methods() -> None:
    """Gives traced values a tensor's public attributes, once the operations are registered.

    A `__getattr__` would make the access to every attribute slow.
    """
    for name in {*dir(Tensor)} - {*dir(Scalar), *dir(Array)}:
        if not name.startswith("_"):
            method = _method(name)
            setattr(Traced, name, method if callable(getattr(Tensor, name)) else property(method))


def index_text(trace: Trace, index: Any) -> str:
    if type(index) is int:
        return literal(index)
    if index.dtype not in INDEX_DTYPES:
        raise unsupported(f"an index of dtype {index.dtype}")
    return own(trace, index).text


def own(trace: Trace, value: Scalar) -> Scalar:
    if value.trace is not trace:
        raise unsupported("a traced value kept from another call")
    return value


def view(trace: Trace, tensor: Tensor, indices: tuple[str | None, ...]) -> Scalar | Array:
    """`tensor` at the text of one index per dimension. Those that are None stay open."""
    if None not in indices:
        return _read(trace, tensor, indices)
    shape = [size for size, index in zip(tensor.shape, indices, strict=True) if index is None]
    return _open_view(trace, tensor, indices, shape)


def _read(trace: Trace, tensor: Tensor, indices: Any) -> Scalar:
    dtype = tensor.dtype
    kind_of(dtype)
    text = trace.capture(tensor)
    if indices:
        text = trace.emit(f"{{}}[{','.join(indices)}]", text)
    return Scalar(trace, text, dtype)


def _open_view(
    trace: Trace, tensor: Tensor, indices: tuple[str | None, ...], shape: Sequence[int]
) -> Array:
    def at(rest: Sequence[Any]) -> Scalar:
        given = (index_text(trace, index) for index in rest)
        return _read(trace, tensor, [next(given) if i is None else i for i in indices])

    array = Array(trace, shape, tensor.dtype, at)
    array.origin = (tensor.detach() if trace.is_paused() else tensor, indices)
    return array


def _index_leading(
    tensor: Tensor, fixed: tuple[str, ...], items: Sequence[Any], trace: Any = None
) -> Scalar | Array | None:
    """Indexes the dimensions that follow the `fixed` ones, if all items are plain integers."""
    for item in items:
        if type(item) is int:
            fixed += (literal(item),)
            continue
        if type(item) is not Scalar or item.dtype not in INDEX_DTYPES:
            return None
        trace = trace or item.trace
        if item.trace is not trace:
            return None
        fixed += (item.text,)
    left = tensor.dim() - len(fixed)
    if left == 0:
        return _read(trace, tensor, fixed)
    if left < 0:
        return None
    return _open_view(trace, tensor, (*fixed, *[None] * left), tensor.shape[-left:])


def _symbol(trace: Trace, tensor: Tensor) -> Scalar:
    exact = text = trace.capture(tensor)
    trace.carriers.pop(exact, None)
    dtype = torch.get_default_dtype() if tensor.is_floating_point() else tensor.dtype
    if dtype is not tensor.dtype:
        text = trace.emit("float({})", exact)
    trace.numbers[text] = exact
    return Scalar(trace, text, dtype)


def lift(trace: Trace, value: Any) -> Any:
    """A tensor or a symbolic size as a traced value, and any other number as a Python one."""
    kind = type(value)
    if kind is Scalar or kind is Array:
        return own(trace, value)
    if kind in NUMBER_TYPES or value is None:
        return value
    if isinstance(value, Tensor):
        return view(trace, value, (None,) * value.dim())
    if kind in SYMBOL_DTYPES:
        return _symbol(trace, torch.scalar_tensor(value, dtype=SYMBOL_DTYPES[kind]))
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if kind.__module__ == "numpy" and value.ndim == 0:
        return value.item()
    return value


def trace_of(values: Sequence[Any]) -> Trace:
    """The trace of the first traced value, which may lie inside a list, tuple or slice."""
    pending = list(values)
    for value in pending:
        if isinstance(value, Traced):
            return value.trace
        if isinstance(value, (list, tuple)):
            pending += value
        elif type(value) is slice:
            pending += (value.start, value.stop, value.step)
    raise unsupported("a traced value in this position")


def broadcast(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Applies a function of Scalars to anything, under PyTorch's broadcasting rules."""
    trace = trace_of((*args, *kwargs.values()) if kwargs else args)
    args = [lift(trace, value) for value in args]
    if not kwargs and Array not in map(type, args):
        return function(*args)
    kwargs = {key: lift(trace, value) for key, value in kwargs.items()}
    arrays = [value for value in (*args, *kwargs.values()) if type(value) is Array]
    if not arrays:
        return function(*args, **kwargs)

    def hold(value: Any) -> Any:
        # In promotion, a tensor of rank 0 yields to one of higher rank and the same kind.
        if type(value) is Scalar:
            alike = [array.dtype for array in arrays if KINDS[array.dtype] == KINDS[value.dtype]]
            if alike:
                return ELEMENTWISE["store"](value, max(alike, key=lambda dtype: dtype.itemsize))
        return value.copy() if isinstance(value, Traced) else value

    held = [hold(value) for value in args]
    named = {key: hold(value) for key, value in kwargs.items()}

    @remembered
    def at(index: Sequence[Any]) -> Scalar:
        pick = functools.partial(element, index=index)
        return function(*map(pick, held), **{key: pick(value) for key, value in named.items()})

    shape = common_shape([array.shape for array in arrays])
    result = Array(trace, shape, at([0] * len(shape)).dtype, at)
    if function is ELEMENTWISE["mul"] and not trace.is_paused():
        result.factors = held
    return result


def element(value: Any, index: Sequence[Any]) -> Any:
    """The element of an operand that lies at `index` of the broadcast result."""
    if type(value) is not Array:
        return value
    own_index = index[len(index) - value.ndim :]
    return value.at([0 if n == 1 else i for i, n in zip(own_index, value.shape, strict=True)])


def common_shape(shapes: list[Sequence[int]]) -> list[int]:
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(common) - len(shape)):
            if common[dim] == 1:
                common[dim] = size
            elif size != 1 and size != common[dim]:
                raise TraceError(f"the shapes {[list(s) for s in shapes]} do not broadcast")
    return common


def _in_place(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target = args[0]
    if (
        isinstance(target, Traced)
        and target.trace.is_paused()
        and target.carries_gradient()
        and not target.trace.in_function()
    ):
        # PyTorch would change the value and keep its derivative.
        raise unsupported(f"'{name}_' under no_grad, on a value that has a gradient,")
    result = broadcast(ELEMENTWISE[name], args, kwargs)
    if KINDS[result.dtype] > kind_of(target.dtype) or result.ndim != target.ndim:
        raise TraceError(f"the result of '{name}_', {result!r}, does not fit its target")
    if result.dtype != target.dtype:
        result = broadcast(ELEMENTWISE["store"], (result, target.dtype), {})
    if type(target) is Scalar:
        target.text = result.text
    elif type(target) is Array:
        target.at, target.origin, target.factors = result.at, None, ()
        target.detached = result.detached
    elif type(result) is Scalar:
        return result  # `total += q` rebinds the variable. The tensor is not to be used again.
    else:
        raise unsupported("changing a real tensor in place by a traced value")
    return target


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the PyTorch operation `name` on arguments of which at least one is traced."""
    if kwargs:
        kwargs = dict(kwargs)
        if "input" in kwargs and not args:
            args = (kwargs.pop("input"),)
        if kwargs.pop("out", None) is not None:
            raise unsupported(f"the argument 'out' of '{name}'")
        name += "_" if kwargs.pop("inplace", False) else ""
    if name in STRUCTURAL:
        return checked(name, STRUCTURAL[name], *args, **kwargs)
    if name in ELEMENTWISE:
        return checked(name, broadcast, ELEMENTWISE[name], args, kwargs)
    if name.endswith("_") and name[:-1] in ELEMENTWISE:
        return checked(name, _in_place, name[:-1], args, kwargs)
    raise unsupported(f"the operation '{name}'")
