"""Notices writes to tensors that stand for a frozen parameter outside its model.

A frozen model shares no memory. But references from before it was frozen, and the tensors of its
state_dict, would reach an ordinary model's parameters, so a write to them must not go unnoticed. No
version counter sees a write through NumPy or `.data`: their bytes are compared while they are held.
"""

from __future__ import annotations

import threading
import warnings
import weakref

import torch
from torch import Tensor

from flexattn import _core
from flexattn._errors import InvalidArgumentError

from ._recording import unrecorded

# Reading fewer bytes in each call is not worth a warning.
_LEAST_WARNED = 1 << 19
_LOCK = threading.RLock()


def span_of(tensor: Tensor) -> int:
    """The bytes from the first element to the last, of a tensor that has some."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


class Outside:
    """A tensor's memory, which this keeps until it has been compared for the last time."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._tensor = tensor.untyped_storage(), weakref.ref(tensor)
        self._begin, self.nbytes = int(tensor.storage_offset()) * tensor.itemsize, span_of(tensor)
        self.digest: int | None = None

    def is_held(self) -> bool:
        is_viewed = torch._C._storage_Use_Count(self._storage._cdata) > 1
        return is_viewed or self._tensor() is not None

    def read(self) -> int | None:
        """The digest of its values, or None if the tensor has been given other memory."""
        tensor, storage = self._tensor(), self._storage
        if self._begin + self.nbytes > storage.nbytes() or (
            tensor is not None and tensor.untyped_storage() is not storage
        ):
            return None
        with unrecorded():
            view = torch.empty(0, dtype=torch.uint8, device="cpu")
            return _core.digest(view.set_(storage, self._begin, (self.nbytes,)))


class Guard(list[Outside]):
    """What stands for one parameter, or for several that were tied. It is usually empty."""

    def watch(self, outside: Outside) -> None:
        if outside.is_held():
            outside.digest = outside.read()
            with _LOCK:
                self.append(outside)

    def settle(self) -> None:
        """Raises an error if any has changed, and lets go of those that nobody else holds."""
        with _LOCK:
            for outside in list(self):
                is_held = outside.is_held()
                if outside.read() != outside.digest:
                    raise InvalidArgumentError(
                        "a weight or bias of a frozen layer has been changed, through its "
                        "state_dict or an older reference: load the model again, change it, and "
                        "then freeze it"
                    )
                if not is_held:
                    self.remove(outside)

    def check(self) -> None:
        """Before a call of the layer."""
        self.settle()
        if any(outside.nbytes >= _LEAST_WARNED for outside in self):
            warnings.warn(
                "a frozen model is slower while its weights are held outside it, since each call "
                "checks them for changes: delete its state_dict, and any optimizer, parameter or "
                "result with a gradient from before it was frozen",
                stacklevel=1,
            )
