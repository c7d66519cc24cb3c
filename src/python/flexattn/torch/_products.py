"""The packed weights of linear layers that read one input, and the operators that use them."""

from __future__ import annotations

import itertools
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import _core
from flexattn._arrays import Immutable, dtype_name
from flexattn._errors import InvalidArgumentError
from flexattn._weights import FrozenWeight, handle_of_weight

from ._guards import Guard
from ._handles import HOST
from ._ops import define

_PRODUCTS: weakref.WeakValueDictionary[int, Product] = weakref.WeakValueDictionary()


class Product(Immutable):
    """`weights` hold the layers' output features in turn, of which each has its `features`.

    `native` multiplies by them, and `handle` stands for all this in a graph. Each layer has the
    `guards` of its parameters.
    """

    def __init__(
        self,
        weights: Sequence[FrozenWeight],
        features: Sequence[int],
        bias: Tensor | None,
        dtype: torch.dtype,
        guards: Sequence[Sequence[Guard]],
    ) -> None:
        self.weights, self.features, self.guards = weights, features, guards
        handles = [handle_of_weight(weight, "weight") for weight in weights]
        self.native = _core.Projection(handles, features, bias, dtype_name(dtype), guards)
        number = secrets.randbits(63)
        self.handle = torch.tensor(number, device=HOST)
        _PRODUCTS[number] = self

    def multiply(self, x: Tensor, layer: int, activation: str) -> Any:
        """The result of one layer. With an `activation`, that of the first, times the second's."""
        with torch._C.DisableTorchFunction():
            return self.native.run(x.contiguous().resolve_neg(), layer, activation)

    def unpack(self, layer: int) -> Tensor:
        """A layer's weight in f32, `[out_features, in_features]`."""
        for guard in self.guards[layer]:
            guard.settle()
        if len(self.weights) > 1:
            return torch.from_numpy(self.weights[layer].unpack())
        ends = [0, *itertools.accumulate(self.features)]
        return torch.from_numpy(self.weights[0].unpack())[ends[layer] : ends[layer + 1]]


def _product_of(handle: Tensor) -> Product:
    product = _PRODUCTS.get(int(handle))
    if product is None:
        raise InvalidArgumentError(
            "this graph uses the weights of a frozen model that no longer exists: they are not "
            "saved with it, so export the model before it is frozen"
        )
    return product


multiply = define(
    "frozen_product(Tensor x, Tensor handle, int layer, str activation, int features) -> Tensor",
    lambda x, handle, layer, activation, _: _product_of(handle).multiply(x, layer, activation),
    lambda x, handle, layer, activation, features: x.new_empty(*x.shape[:-1], features),
)


def _unpack(handle: Tensor, layer: int, transposed: bool, shape: Any, dtype: Any) -> Tensor:
    values = _product_of(handle).unpack(layer)
    return handle.new_empty(shape, dtype=dtype).copy_(values.T if transposed else values)


unpack = define(
    "frozen_weight(Tensor handle, int layer, bool transposed, SymInt[] shape, ScalarType dtype) "
    "-> Tensor",
    _unpack,
    lambda handle, layer, transposed, shape, dtype: handle.new_empty(shape, dtype=dtype),
)
