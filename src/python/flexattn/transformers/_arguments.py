"""Refuses the arguments of an attention call that flexattn would otherwise have to ignore."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from typing import Any

import torch

from flexattn._errors import UnsupportedError

# Selections of blocks of an unstated size, scaled heads, sinks for each token, and caches that
# attention is expected to update itself.
_UNSUPPORTED = ("block_indices", "head_mask", "sinks", "block_table", "cache")


@functools.cache
def _named_by_eager(kind: type) -> tuple[str, ...]:
    names: list[str] = []
    for base in kind.__mro__:
        eager = getattr(sys.modules.get(base.__module__), "eager_attention_forward", None)
        if eager is not None:
            names += inspect.signature(eager).parameters
    return tuple(names)


@torch.compiler.assume_constant_result
def _meaningful(kind: type) -> tuple[str, ...]:
    """Models pass on every keyword of their `forward`, so an unknown one is not wrong as such.
    It changes the result if the model's own eager attention takes it."""
    return _UNSUPPORTED + _named_by_eager(kind)


def check(module: torch.nn.Module, rest: dict[str, Any]) -> None:
    """`rest` has the keywords that `attention_forward` does not name."""
    if rest.pop("output_attentions", False) and not torch.compiler.is_compiling():
        warnings.warn(
            "flexattn never forms the attention weights, so like 'sdpa' it returns none for "
            "output_attentions=True: use attn_implementation='eager' to get them",
            stacklevel=1,
        )
    meaningful = _meaningful(type(module))
    for name, value in rest.items():
        if name in meaningful and value is not None and value is not False:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}` to attention, which flexattn does not "
                "implement: use attn_implementation='eager'"
            )
