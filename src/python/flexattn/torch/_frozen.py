"""What the modules of a frozen model become: subclasses of their own classes."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack

from flexattn._errors import UnsupportedError

from . import _products
from ._attend import autocast
from ._dtypes import PLAIN_TENSORS
from ._forwards import FUSED_METHOD, Fusion
from ._guards import Guard
from ._modules import runs_only_forward
from ._read_only import refuse_change
from ._recording import is_recorded
from ._stand_ins import is_stand_in

# The extension's names for them.
_ACTIVATIONS: dict[Any, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    functional.relu: "relu",
    functional.silu: "silu",
    functional.gelu: "gelu",
}
_IN_TRANSFORMERS = {
    "GELUActivation": "gelu",
    "SiLUActivation": "silu",
    "QuickGELUActivation": "quick_gelu",
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
}


def activation_name(activation: Any) -> str | None:
    """The extension's name for a module or function, if it has the same."""
    if not isinstance(activation, nn.Module):
        return next((name for known, name in _ACTIVATIONS.items() if known is activation), None)
    kind = type(activation)
    if not runs_only_forward(activation):
        return None
    if kind is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(activation.approximate)
    if kind.__module__ == "transformers.activations":
        return _IN_TRANSFORMERS.get(kind.__name__)
    return _ACTIVATIONS.get(kind)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is transformers' Conv1D, whose weight is `[in_features, out_features]`."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


class Part(NamedTuple):
    """A layer's share of a product, with the parameters that stand for it."""

    product: _products.Product
    layer: int
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    in_features: int


def _may_be_traced(x: Tensor) -> bool:
    """Whether a mod calls the layer, and has to see its weight."""
    if torch.compiler.is_dynamo_compiling():
        return any(hasattr(mode, "runs_a_mod") for mode in _get_current_function_mode_stack())
    return is_stand_in(x)


def _multiply(part: Part, x: Any, activation: str) -> Any:
    """None if PyTorch is to do it: for a derivative or a transform, or to refuse the input."""
    product, layer = part.product, part.layer
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and (out := product.native.run_if_plain(x, layer, activation)) is not None:
        return out
    if not isinstance(x, Tensor) or (x.requires_grad and torch.is_grad_enabled()):
        return None
    if not is_compiling and (type(x) not in PLAIN_TENSORS or is_recorded()):
        return None
    if _may_be_traced(x):
        return None
    if x.is_nested or not x.is_cpu or x.layout is not torch.strided:
        return None
    if forward_ad._current_level >= 0 or x.dim() == 0 or x.shape[-1] != part.in_features:
        return None
    if torch.is_autocast_enabled("cpu"):
        (x,) = autocast(x)
        if x.dtype is not torch.get_autocast_dtype("cpu"):
            return None
    elif x.dtype is not part.dtype:
        return None
    if is_compiling:
        return _products.multiply(x, product.handle, layer, activation, product.features[layer])
    return product.multiply(x, layer, activation)


class Swapped(nn.Module):
    """Its class is made while the program runs, and it has packed weights, which copies share."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "a frozen model cannot be pickled: save its state_dict, and freeze it after loading"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


class FrozenLayer(Swapped):
    """A linear layer on a packed weight."""

    _flexattn_part: Part

    def guards(self) -> Sequence[Guard]:
        return self._flexattn_part.product.guards[self._flexattn_part.layer]

    def checked_part(self) -> Part:
        part, parameters = self._flexattn_part, self._parameters
        if parameters.get("weight") is not part.weight or parameters.get("bias") is not part.bias:
            if torch.compiler.is_exporting():
                raise UnsupportedError("a frozen model cannot be exported: export it unfrozen")
            refuse_change("running with another weight or bias")
        if torch.is_grad_enabled() and (
            self.training
            or part.weight.requires_grad
            or (part.bias is not None and part.bias.requires_grad)
        ):
            raise UnsupportedError(
                "a frozen layer cannot be trained: call eval() and requires_grad_(False) on it, or "
                "run it under torch.no_grad()"
            )
        return part

    def forward(self, input: Tensor) -> Any:
        out = _multiply(self.checked_part(), input, "")
        if out is not None:
            return out
        if not torch.compiler.is_compiling():
            for guard in self.guards():
                guard.settle()
        return super().forward(input)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and value is not getattr(self._flexattn_part, name):
            refuse_change(f"assigning to `{name}`")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """This is behind `to`, `float`, `cuda` and the like."""
        before = torch.empty(0, dtype=self._flexattn_part.dtype, device="cpu")
        after = fn(before)
        if (after.dtype, after.device) != (before.dtype, before.device):
            refuse_change(f"converting it to {after.dtype} on {after.device}")
        return self


@functools.cache
def frozen_class(kind: type) -> type:
    return type(f"Frozen{kind.__name__}", (FrozenLayer, kind), {})


def _is_intact(layers: Sequence[Any]) -> bool:
    """Whether these are all the layers of one product, in order, and run nothing else."""
    for index, layer in enumerate(layers):
        if not isinstance(layer, FrozenLayer) or not runs_only_forward(layer):
            return False
        part = layer.checked_part()
        if part.layer != index or part.product is not layers[0]._flexattn_part.product:
            return False
    return len(layers) == len(part.product.features)


def _activated(module: nn.Module, fusion: Fusion, x: Tensor) -> Any:
    """The fusion's value. Its children may have been replaced, or given hooks, since."""
    layers = [getattr(module, name) for name in fusion.layers]
    activation = getattr(module, fusion.activation)
    name = activation_name(activation)
    if name is not None and _is_intact(layers):
        out = _multiply(layers[0]._flexattn_part, x, name)
        if out is not None:
            return out
    out = activation(layers[0](x))
    return out if len(layers) == 1 else out * layers[1](x)


@functools.cache
def fused_class(kind: type, fusion: Fusion) -> type:
    """It keeps the name, by which transformers and others find modules."""
    members = {
        "forward": fusion.forward,
        FUSED_METHOD: lambda self, x: _activated(self, fusion, x),
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (Swapped, kind), members)
