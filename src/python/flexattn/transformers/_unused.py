"""Warns of a model that accepts `attn_implementation="flexattn"` and will never call it.

transformers has no registry for such a check, so `install` wraps the method that ends the
construction of every model. For another implementation it does just what it did.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from types import FunctionType
from typing import Any

from transformers import AttentionInterface, PreTrainedModel

from ._attention import attention_forward
from ._paged import NAMES


def _looks_attention_up(function: FunctionType) -> bool:
    values = (function.__globals__.get(name) for name in function.__code__.co_names)
    return "ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names or any(
        isinstance(value, AttentionInterface) or value is attention_forward for value in values
    )


@functools.lru_cache(maxsize=1024)
def _may_call_us(kind: type) -> bool:
    """Whether a method of the class, or a function that one names, asks for the implementation."""
    own = (base for base in kind.__mro__ if base not in PreTrainedModel.__mro__)
    members = (x for base in own for x in vars(base).values())
    methods = [inspect.unwrap(x) for x in members if isinstance(x, FunctionType | staticmethod)]
    methods = [method for method in methods if isinstance(method, FunctionType)]
    named = [
        method.__globals__.get(name) for method in methods for name in method.__code__.co_names
    ]
    return any(isinstance(x, FunctionType) and _looks_attention_up(x) for x in (*methods, *named))


def install() -> None:
    post_init = PreTrainedModel.post_init

    @functools.wraps(post_init)
    def wrapper(self: Any) -> None:
        post_init(self)  # type: ignore[no-untyped-call]
        if self.config._attn_implementation in NAMES and not any(
            _may_call_us(module.__class__) for module in self.modules()
        ):
            warnings.warn(
                f"{self.config.model_type or type(self).__name__} models do not use transformers' "
                "attention interface, so this one will never call flexattn: "
                f"attn_implementation={self.config._attn_implementation!r} has no effect on it",
                stacklevel=2,
            )

    PreTrainedModel.post_init = wrapper  # type: ignore[method-assign]
