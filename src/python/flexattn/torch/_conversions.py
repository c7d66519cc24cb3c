"""Conversions of a traced value to another dtype or device, and copies."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ._primitives import cast
from ._program import unsupported
from ._registry import STRUCTURAL, structural
from ._values import Traced, broadcast


@structural("to", "type", "type_as", "_to_copy", "convert_element_type")
def to(input: Any, *args: Any, **kwargs: Any) -> Any:
    """A mod runs where the attention does, so a device changes nothing."""
    dtype = input.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Traced, Tensor)):
            dtype = value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, type) or (isinstance(value, str) and "Tensor" in value):
            raise unsupported(f"a conversion to {value!r}")
    if isinstance(input, Tensor):
        return input.to(dtype)
    if dtype is input.dtype:
        return input.copy() if kwargs.get("copy") else input
    return broadcast(cast, (input, dtype), {})


for _name, _dtype in {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}.items():
    STRUCTURAL[_name] = functools.partial(to, dtype=_dtype)

structural("cpu", "cuda", "contiguous", "alias")(lambda input, *_, **__: input)
structural("clone")(lambda input, **_: input.copy())
