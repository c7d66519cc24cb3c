"""The objects that a mod receives in place of tensors, and how operations on them are routed."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._program import Trace, TraceError, unsupported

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

# The library's three types, in the order of promotion.
BOOLEAN, INTEGER, FLOAT = range(3)
KINDS: dict[torch.dtype, int] = {
    torch.bool: BOOLEAN,
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), INTEGER),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32), INTEGER),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOAT),
    torch.float8_e4m3fn: FLOAT,
}
NUMBER_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float32}
_SYMBOL_DTYPES = {
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float32,
}


def kind_of(dtype: torch.dtype) -> int:
    if dtype not in KINDS:
        raise unsupported(f"the dtype {dtype}")
    return KINDS[dtype]


def literal(number: float) -> str:
    if number == -(2**63) and type(number) is int:
        return f"({number + 1}-1)"
    text = repr(number)
    return f"({text})" if text[0] == "-" else text


def _refusal(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise TraceError(f"{what} is not supported in a mod, as its value varies: {advice}")

    return refuse


def _operator(name: str, reflected: bool = False) -> Function:
    def method(self: Traced, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if type(self) is Scalar and (type(other) is Scalar or type(other) in NUMBER_DTYPES):
            return ELEMENTWISE[name](*operands)
        return call(name, operands, {})

    return method


def _operators(name: str) -> tuple[Function, Function, Function]:
    """The plain, reflected and in-place forms."""
    return _operator(name), _operator(name, True), _method(f"{name}_")


def _method(name: str) -> Function:
    return lambda *arguments: call(name, arguments, {})


class Traced:
    """Stands for a tensor whose values are not known while the mod runs."""

    __slots__ = ("dtype", "trace")
    dtype: torch.dtype
    trace: Trace
    shape: Sequence[int]

    requires_grad = False
    layout = torch.strided
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators.

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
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
        "a data-dependent `if` (or `and`, `or`, `not`, `in`, or Python's min and max)",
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
        # An operator overload is named like "add.Tensor".
        name = func.__name__.partition(".")[0]
        if (getattr(func, "__module__", None) or "").startswith("torch._ops."):
            namespace = func.__module__.rpartition(".")[2]
            if namespace not in ("aten", "prims"):
                return _custom_op_body(f"{namespace}::{name}")(*args, **(kwargs or {}))
        if func is Tensor.where:
            name = "Tensor.where"
        return call(_TENSOR_OPERATORS.get(name, name), args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE or name in STRUCTURAL or name[:-1] in ELEMENTWISE:
            return lambda *args, **kwargs: call(name, (self, *args), kwargs)
        if not name.startswith("_") and hasattr(Tensor, name):
            raise unsupported(f"the operation '{name}'")
        raise AttributeError(f"a traced tensor has no attribute '{name}'")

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


class Scalar(Traced):
    """A traced tensor of rank 0. `text` is a name or a literal, of the dtype's kind."""

    __slots__ = ("text",)
    shape = torch.Size()

    def __init__(self, trace: Trace, text: str, dtype: torch.dtype) -> None:
        self.trace = trace
        self.text = text
        self.dtype = dtype

    def at(self, index: Sequence[Any]) -> Scalar:
        return self

    def copy(self) -> Scalar:
        return Scalar(self.trace, self.text, self.dtype)


class Array(Traced):
    """A traced tensor of higher rank, whose elements are computed when they are asked for.

    `at` takes one index per dimension, each an int or a Scalar. `view` is set if the array is part
    of a real tensor, and `factors` if it is a product: both let a sum become a `dot`.
    """

    __slots__ = ("at", "factors", "shape", "view")

    def __init__(
        self,
        trace: Trace,
        shape: Sequence[int],
        dtype: torch.dtype,
        at: Callable[[Sequence[Any]], Scalar],
    ) -> None:
        self.trace = trace
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.at = at
        # The tensor, and for each of its dimensions the index, or None while it is open.
        self.view: tuple[Tensor, list[Any]] | None = None
        self.factors: Sequence[Any] = ()

    def copy(self) -> Array:
        other = Array(self.trace, self.shape, self.dtype, self.at)
        other.view, other.factors = self.view, self.factors
        return other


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


def _custom_op_body(name: str) -> Function:
    """The Python function behind a `torch.library.custom_op`, which is traced like any other."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    if definition is None:
        raise unsupported(f"the operator '{name}'")
    return definition._init_fn


def index_text(trace: Trace, index: Any) -> str:
    if type(index) is int:
        return literal(index)
    if KINDS[index.dtype] != INTEGER or index.dtype is torch.uint8:
        raise unsupported(f"an index of dtype {index.dtype}")
    return own(trace, index).text


def own(trace: Trace, value: Scalar) -> Scalar:
    if value.trace is not trace:
        raise unsupported("a traced value kept from another call")
    return value


def view(trace: Trace, tensor: Tensor, indices: list[Any]) -> Scalar | Array:
    """`tensor` at one index per dimension, of which those that are None stay open."""
    shape = [tensor.shape[dim] for dim, index in enumerate(indices) if index is None]
    if not shape:
        kind_of(tensor.dtype)
        text = trace.capture(tensor)
        if indices:
            text = trace.emit(f"{text}[{','.join([index_text(trace, i) for i in indices])}]")
        return Scalar(trace, text, tensor.dtype)

    def at(rest: Sequence[Any]) -> Any:
        given = iter(rest)
        return view(trace, tensor, [next(given) if i is None else i for i in indices])

    array = Array(trace, shape, tensor.dtype, at)
    array.view = (tensor, indices)
    return array


def lift(trace: Trace, value: Any) -> Any:
    """A tensor or a symbolic size as a traced value, and any other number as a Python one."""
    kind = type(value)
    if kind is Scalar or kind is Array:
        return own(trace, value)
    if kind in NUMBER_DTYPES or value is None:
        return value
    if isinstance(value, Tensor):
        return view(trace, value, [None] * value.dim())
    if kind in _SYMBOL_DTYPES:
        return view(trace, torch.scalar_tensor(value, dtype=_SYMBOL_DTYPES[kind]), [])
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if kind.__module__ == "numpy" and value.ndim == 0:
        return value.item()
    return value


def trace_of(values: Sequence[Any]) -> Trace:
    """The trace of the first traced value, which may lie inside a list or tuple."""
    pending = list(values)
    for value in pending:
        if isinstance(value, Traced):
            return value.trace
        if isinstance(value, (list, tuple)):
            pending += value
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
        if type(value) is Scalar and KINDS[value.dtype] == KINDS[arrays[0].dtype]:
            return Scalar(trace, value.text, arrays[0].dtype)
        return value.copy() if isinstance(value, Traced) else value

    held = [hold(value) for value in args]
    named = {key: hold(value) for key, value in kwargs.items()}

    def at(index: Sequence[Any]) -> Scalar:
        pick = functools.partial(element, index=index)
        return function(*map(pick, held), **{key: pick(value) for key, value in named.items()})

    shape = _common_shape([array.shape for array in arrays])
    result = Array(trace, shape, at([0] * len(shape)).dtype, at)
    if function is ELEMENTWISE["mul"]:
        result.factors = held
    return result


def element(value: Any, index: Sequence[Any]) -> Any:
    """The element of an operand that lies at `index` of the broadcast result."""
    if type(value) is not Array:
        return value
    own_index = index[len(index) - value.ndim :]
    return value.at([0 if n == 1 else i for i, n in zip(own_index, value.shape, strict=True)])


def _common_shape(shapes: list[Sequence[int]]) -> list[int]:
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
    result = broadcast(ELEMENTWISE[name], args, kwargs)
    if KINDS[result.dtype] > kind_of(target.dtype) or result.ndim != target.ndim:
        raise TraceError(f"the result of '{name}_', {result!r}, does not fit its target")
    if result.dtype != target.dtype:
        result = broadcast(ELEMENTWISE["store"], (result, target.dtype), {})
    if type(target) is Scalar:
        target.text = result.text
    elif type(target) is Array:
        target.at, target.view, target.factors = result.at, None, ()
    elif type(result) is Scalar:
        result = Scalar(result.trace, result.trace.emit(result.text), result.dtype)
        result.trace.rebound.append(result.text)
        return result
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
    try:
        if name in STRUCTURAL:
            return STRUCTURAL[name](*args, **kwargs)
        if name in ELEMENTWISE:
            return broadcast(ELEMENTWISE[name], args, kwargs)
        if name.endswith("_") and name[:-1] in ELEMENTWISE:
            return _in_place(name[:-1], args, kwargs)
    except TypeError as error:
        # A tensor's operator would turn a TypeError into NotImplemented, and lose the message.
        raise TraceError(f"'{name}' does not take these arguments in a mod: {error}") from error
    raise unsupported(f"the operation '{name}'")
