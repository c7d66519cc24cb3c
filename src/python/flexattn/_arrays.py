"""How arrays of NumPy, PyTorch and other DLPack producers enter and leave the library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

from flexattn import _core
from flexattn._autograd import CALL
from flexattn._errors import InvalidArgumentError, UnsupportedError
from flexattn._memory import check_memory, is_torch, view_of


class Array(Protocol):
    """An array that DLPack can export.

    NumPy arrays may have any strides, but only the machine's byte order, and take bf16 and fp8 from
    ml_dtypes. A PyTorch tensor needs memory of its own, which a DTensor lacks. For another
    library's arrays on a GPU, pass `out` unless it has an `empty_like` that takes a `shape`.

    A mod, plan, cache or store keeps the arrays that it views alive. If a PyTorch tensor gets other
    memory, as from `resize_` or `Module.to`, the next call with that mod or plan raises an
    InvalidArgumentError: make it again.
    """

    @property
    def shape(self) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
_Self = TypeVar("_Self")
ArrayLike: TypeAlias = Array | Sequence[Any]
"""An input that is small enough to be given as a list, too."""
NumpyArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

DTypeName: TypeAlias = Literal[
    "f32",
    "bf16",
    "f16",
    "f64",
    "bool",
    "i8",
    "i16",
    "i32",
    "i64",
    "u8",
    "u16",
    "u32",
    "fp8_e4m3",
    "q8_0",
    "q4_0",
]
DTypeLike: TypeAlias = DTypeName | object
"""The library's name of a dtype, or a dtype of NumPy, ml_dtypes or PyTorch."""

# What NumPy, ml_dtypes and PyTorch call each dtype, in the order of the C++ enumeration.
_COMMON_NAMES: dict[DTypeName, str] = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "f64": "float64",
    "bool": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "fp8_e4m3": "float8_e4m3fn",
}
_NAMES = {alias: name for name, common in _COMMON_NAMES.items() for alias in (name, common)}
# No other library has these, so only a Tensor can hold them.
_BLOCK_TYPES: tuple[DTypeName, ...] = ("q8_0", "q4_0")
_NAMES.update((name, name) for name in _BLOCK_TYPES)
# NumPy lacks these, so they pass through it as unsigned integers.
_STORED_AS = {"bf16": np.uint16, "fp8_e4m3": np.uint8}
# DLPack's device types: the host, and CUDA's own and managed memory.
_HOST = 1
_CUDA = (2, 13)


def dtype_name(dtype: DTypeLike) -> DTypeName:
    text = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = _NAMES.get(text.removeprefix("torch."))
    if name is None:
        known = ", ".join((*_COMMON_NAMES, *_BLOCK_TYPES))
        raise InvalidArgumentError(f"the dtype {text} is not one of {known}")
    return name


def _numpy_dtype(name: DTypeName) -> np.dtype[Any]:
    if name not in _STORED_AS:
        return np.dtype(_COMMON_NAMES[name])
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), _COMMON_NAMES[name]))
    except ImportError:
        raise UnsupportedError(
            f"NumPy has no {name} without the package ml_dtypes: install it, or ask for f32"
        ) from None


def export(array: Any) -> object:
    """What the extension makes a view of: a `_core.Tensor`, a DLPack capsule, or a capsule and the
    dtype that its bits stand for."""
    if isinstance(array, np.ndarray):
        if not array.dtype.isnative:
            raise BufferError(
                "its byte order is not this machine's: convert it with "
                "astype(array.dtype.newbyteorder('='))"
            )
        if array.dtype.isbuiltin != 2:
            return array.__dlpack__(max_version=(1, 0))
        name = dtype_name(array.dtype.type)
        return array.view(_STORED_AS[name]).__dlpack__(max_version=(1, 0)), name
    if is_torch(array):
        check_memory(array)
        # The capsule holds the tensor and not its memory, which `Module.to` would free by assigning
        # to `data`. So the call holds the storage, or else the capsule is of an alias.
        if (inputs := CALL.inputs) is None:
            array = array.detach()
        else:
            inputs += array, array.untyped_storage()
        # Unlike __dlpack__, this takes parameters, and waits for no stream.
        return sys.modules["torch"].utils.dlpack.to_dlpack(array)
    if isinstance(array, Tensor):
        handle = array._checked()
        if CALL.inputs is not None:
            for guard in _core.guards(handle):
                CALL.inputs += guard.arrays
        return handle
    if isinstance(array, (list, tuple, range, np.generic)):
        copy = np.array(array, dtype=None if np.size(array) else np.int64)
        copy.flags.writeable = False  # As an output it would be lost.
        return export(copy)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{type(array).__name__} is not an array")
    # The producer makes that stream wait for its own work, or else the default one.
    device = CALL.stream and getattr(array, "__dlpack_device__", None)
    options = {"stream": CALL.stream} if device and device()[0] in _CUDA else {}
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return array.__dlpack__(**options)


def shape_of(array: Any, name: str, rank: int | None = None) -> tuple[int, ...]:
    try:
        shape = tuple(array.shape)
    except AttributeError:
        raise TypeError(f"{name}: {type(array).__name__} is not an array") from None
    if rank is not None and len(shape) != rank:
        raise InvalidArgumentError(f"{name} must have {rank} dimensions, not sizes {list(shape)}")
    return shape


def _namespace(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules[type(array).__module__.partition(".")[0]]


def empty_like(model: Any, shape: tuple[int, ...], dtype: DTypeLike = None) -> Any:
    """Memory for a result, on the device of `model` and by default of its dtype. Pass it through
    `returned_like` once it is written."""
    name = None if dtype is None else dtype_name(dtype)
    if name in _BLOCK_TYPES:
        raise InvalidArgumentError(f"a result cannot be {name}: convert it with Tensor.to")
    if isinstance(model, np.ndarray):
        return np.empty(shape, model.dtype if name is None else _numpy_dtype(name))
    if is_torch(model):
        if name is None:
            return model.new_empty(shape)
        return model.new_empty(shape, dtype=getattr(sys.modules["torch"], _COMMON_NAMES[name]))
    view = Tensor(model)
    if view.device == "cpu":
        return Tensor.empty(shape, name or view.dtype)
    space = _namespace(model)
    if not hasattr(space, "empty_like"):
        raise UnsupportedError(f"cannot allocate a {type(model).__name__} on a GPU: pass `out`")
    return space.empty_like(model, dtype=_COMMON_NAMES[name or view.dtype], shape=shape)


def returned_like(model: Any, result: Any) -> Any:
    """`result` as the kind of array that `model` is, which may be an immutable kind."""
    if not isinstance(result, Tensor) or isinstance(model, Tensor):
        return result
    if is_torch(model):
        return result.torch()
    return getattr(_namespace(model), "asarray", np.asarray)(result.numpy())


def current_stream(array: Any) -> int | None:
    """The CUDA stream on which PyTorch would queue work on `array`."""
    if type(array) is Tensor:
        viewed = (x for guard in _core.guards(array._handle) for x in guard.arrays)
        array = next(viewed, None)
    if is_torch(array) and array.is_cuda:
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    return None


class Immutable:
    """Its deep copy is itself, as a function's is: both read the same arrays."""

    __slots__ = ()

    def __deepcopy__(self: _Self, memo: object) -> _Self:
        return self


class _ReadOnlyError(InvalidArgumentError, BufferError):
    """A consumer could write to memory that is read-only."""


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive."""

    def __init__(self, tensor: Tensor, dtype: np.dtype[Any]) -> None:
        self.tensor = tensor
        address, shape, strides, writable = tensor._pinned().layout()
        self.__array_interface__ = {
            "version": 3,
            "data": (address, not writable),
            "shape": shape,
            "strides": tuple(stride * dtype.itemsize for stride in strides),
            "typestr": dtype.str,
        }


class Tensor:
    """A view of an array, or memory that the library owns. Every function takes one as an array.

    It holds bf16 and fp8 without the help of PyTorch or ml_dtypes, and the block types q8_0 and
    q4_0. With one of those as `dtype`, `array` is their bytes, as uint8. Other libraries see such a
    Tensor as those bytes again.

    A read-only one raises a BufferError instead of going to PyTorch, or through DLPack before
    version 1.
    """

    __slots__ = ("_handle",)

    def __init__(self, array: ArrayLike | _core.Tensor, dtype: DTypeLike = None) -> None:
        self._handle = array if isinstance(array, _core.Tensor) else view_of(array)
        if dtype is not None and dtype_name(dtype) != self.dtype:
            self._handle = self._handle.as_blocks(dtype_name(dtype))

    def _checked(self) -> _core.Tensor:
        for guard in _core.guards(self._handle):
            guard.check(current=False)
        return self._handle

    def _pinned(self) -> _core.Tensor:
        for guard in _core.guards(self._checked()):
            guard.pin()
        return self._handle

    @staticmethod
    def empty(shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        """A new row-major tensor on the host, whose elements are not set."""
        return Tensor(_core.Tensor.empty(dtype_name(dtype), shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes. Those of q8_0 and q4_0 count values, not bytes."""
        return self._handle.layout()[1]

    @property
    def dtype(self) -> DTypeName:
        """The library's name of its element type."""
        return _NAMES[self._handle.dtype()]

    @property
    def device(self) -> str:
        """Where its memory lies."""
        kind, index = self._handle.device()
        return "cpu" if kind == _HOST else f"cuda:{index}"

    def to(self, dtype: DTypeLike) -> Tensor:
        """A row-major copy on the host. Floats round to nearest even."""
        return Tensor(self._checked().to(dtype_name(dtype)))

    def numpy(self) -> NumpyArray:
        """The same memory. For bf16 and fp8 it needs the package ml_dtypes."""
        if self.device != "cpu":
            raise InvalidArgumentError(f"NumPy cannot view a tensor on {self.device}")
        if self.dtype in _BLOCK_TYPES:
            return Tensor(self._handle.for_export()).numpy()
        dtype = _numpy_dtype(self.dtype)
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        return np.asarray(_Memory(self, np.dtype(_STORED_AS.get(self.dtype, dtype)))).view(dtype)

    def torch(self) -> Any:
        """The same memory as a PyTorch tensor."""
        _, _, strides, writable = self._handle.layout()
        if not writable:
            raise _ReadOnlyError("PyTorch has no read-only tensors: copy it with to()")
        if min(strides, default=0) < 0:
            raise InvalidArgumentError("PyTorch has no negative strides: copy it with to()")
        return importlib.import_module("torch").from_dlpack(self.__dlpack__())

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.to(self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        return np.asarray(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if options.pop("copy", None):
            return self.to(self.dtype).__dlpack__(**options)
        if not self._handle.layout()[3]:
            # DLPack has a flag for this from version 1 on, which PyTorch asks for and then ignores.
            is_legacy = (options.get("max_version") or (0, 0))[0] < 1
            if is_legacy or sys._getframe(1).f_globals.get("__name__") == "torch.utils.dlpack":
                raise _ReadOnlyError(
                    "the tensor is read-only, but the consumer could write to it: copy it with to()"
                )
        return self._pinned().exporter().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._handle.device()

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"
