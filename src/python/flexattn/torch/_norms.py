"""Runs a frozen model's RMS norms in one pass, if they are written as transformers' Llama has them.

Nothing of them is frozen: each call reads the module's weight and epsilon.
"""

from __future__ import annotations

import dis
import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from flexattn import _core

from ._frozen import Swapped


def _formula(self: Any, x: Tensor) -> Any:
    """What the extension computes. A `forward` is recognized by having these very instructions."""
    given = x.dtype
    x = x.to(torch.float32)
    mean_square = x.pow(2).mean(-1, keepdim=True)
    x = x * torch.rsqrt(mean_square + self.variance_epsilon)
    return self.weight * x.to(given)


def _instructions(function: FunctionType) -> list[tuple[str, Any]]:
    """Local variables go by their numbers, so their names do not count."""
    found = dis.get_instructions(function)
    return [(i.opname, i.arg if i.opcode in dis.haslocal else repr(i.argval)) for i in found]


@functools.cache
def _is_the_formula(forward: FunctionType) -> bool:
    return (
        list(inspect.signature(forward).parameters)[1:] == ["hidden_states"]
        and forward.__globals__.get("torch") is torch
        and _instructions(forward) == _instructions(_formula)  # type: ignore[arg-type]
    )


@functools.cache
def _quick_class(kind: Any, recognized: Any) -> type:
    """It keeps the name, by which transformers and others find modules."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not torch.compiler.is_compiling() and kind.forward is recognized:
            epsilon = self.variance_epsilon
            if type(epsilon) is float:
                out = _core.rms_norm_if_plain(hidden_states, self.weight, epsilon)
                if out is not None:
                    return out
        return kind.forward(self, hidden_states)

    def pickled(self: Any, protocol: int) -> Any:
        return object.__new__, (kind,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": pickled, "__module__": kind.__module__}
    return type(kind.__name__, (Swapped, kind), members)


def quicken_norms(model: nn.Module) -> None:
    for module in model.modules():
        kind: Any = type(module)
        forward = inspect.getattr_static(kind, "forward")
        if type(forward) is FunctionType and _is_the_formula(forward):
            module.__class__ = _quick_class(kind, forward)
