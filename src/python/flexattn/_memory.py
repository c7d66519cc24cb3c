"""Makes sure that the memory of a viewed array is still there when the library uses it.

A view that outlives a call carries a guard, which `_core.guards` finds in any mod or block mask
that was made from it.
"""

from __future__ import annotations

import mmap
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from flexattn import _core
from flexattn._errors import InvalidArgumentError


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def check_memory(tensor: Any) -> None:
    """Raises unless the elements of a PyTorch tensor lie in its storage, as its strides say."""
    try:
        storage, count = tensor.untyped_storage(), tensor.numel()
        if count == 0:
            return
        if not tensor.is_contiguous():
            strides = tensor.stride()
            count = sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1
        needed, held = (tensor.storage_offset() + count) * tensor.element_size(), storage.nbytes()
        # A fake tensor, which is of a subclass, warns if it is asked for its address.
        is_fake = type(tensor) is not sys.modules["torch"].Tensor and storage.device.type == "meta"
        is_real = needed > held or not (is_fake or tensor.is_nested or storage.data_ptr() == 0)
    except RuntimeError:
        is_real = False
    if not is_real:
        raise InvalidArgumentError(
            f"this {type(tensor).__name__} has no memory of its own, as distributed, sparse, "
            "nested, meta and traced tensors have none: pass a plain tensor"
        )
    if needed > held:
        raise InvalidArgumentError(
            f"the storage of a tensor of shape {list(tensor.shape)} has been freed or shrunk: it "
            f"holds {held} bytes of {needed}"
        )
    if tensor.is_neg():
        raise InvalidArgumentError("it is a lazily negated view: call resolve_neg()")


class Guard:
    """Travels with a view of an array."""

    __slots__ = ()

    @property
    def arrays(self) -> Sequence[Any]:
        """The caller's arrays that the view's values come from."""
        return ()

    def check(self, current: bool = True) -> None:
        """Raises if the memory is gone. With `current`, also if the array has moved elsewhere."""

    def pin(self) -> None:
        """The memory is about to go to a library that checks nothing."""


class _NumpyGuard(Guard):
    """Needs no check: NumPy resizes no array that has a weak reference, whatever `refcheck` is, and
    Python closes no mapping that has a memoryview."""

    __slots__ = ("_array", "_hold")

    def __init__(self, array: Any) -> None:
        self._array = array
        while isinstance(array.base, np.ndarray):
            array = array.base
        base = array.base
        self._hold = memoryview(base) if isinstance(base, mmap.mmap) else weakref.ref(array)

    @property
    def arrays(self) -> Sequence[Any]:
        return (self._array,)


def _layout(tensor: Any) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _TorchGuard(Guard):
    __slots__ = ("_address", "_bytes", "_layout", "_name", "_storage", "_tensor")

    def __init__(self, tensor: Any, name: str) -> None:
        self._tensor, self._name, self._layout = tensor, name, _layout(tensor)
        self._storage = tensor.untyped_storage()
        self._address, self._bytes = self._storage.data_ptr(), self._storage.nbytes()

    @property
    def arrays(self) -> Sequence[Any]:
        return (self._tensor,)

    def check(self, current: bool = True) -> None:
        if self._storage.data_ptr() != self._address or self._storage.nbytes() < self._bytes:
            change = "its storage has been resized, freed or moved"
        elif current and _layout(self._tensor) != self._layout:
            change = "it has been given other memory or sizes, as by Module.to, set_ or resize_"
        else:
            return
        raise InvalidArgumentError(
            f"{self._name}: {change} since flexattn took a view of it. Make the mod, plan or "
            "view again"
        )

    def pin(self) -> None:
        # This is PyTorch's own way to keep a storage from being resized under NumPy.
        if self._tensor.is_cpu:
            torch = sys.modules["torch"]
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()


def view_of(array: Any, name: str = "array") -> _core.Tensor:
    """A view to keep. `name` is for errors."""
    if isinstance(array, np.ndarray):
        return _core.Tensor(array, name).guarded(_NumpyGuard(array))
    if not is_torch(array):
        own_view = getattr(type(array), "_flexattn_view", None)
        return _core.Tensor(array, name) if own_view is None else own_view(array)
    torch = sys.modules["torch"]._C
    # A mod's tracer watches every use of a tensor, and this is none of the mod's.
    with torch.DisableTorchFunction():
        return _core.Tensor(array, name).guarded(_TorchGuard(array, name))


def check_views(holder: object) -> None:
    """Checks what a mod, block mask or tensor of the extension is about to read."""
    for guard in _core.guards(holder):
        guard.check()
