"""PyTorch's dtypes and Python's numbers, in the library's terms."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ._program import unsupported
from ._recording import unrecorded

# The library's three types, in the order of promotion.
BOOLEAN, INTEGER, FLOAT = range(3)
KINDS: dict[torch.dtype, int] = {
    torch.bool: BOOLEAN,
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), INTEGER),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32), INTEGER),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOAT),
    torch.float8_e4m3fn: FLOAT,
}
NUMBER_TYPES = frozenset((bool, int, float))
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
HALF_DTYPES = (torch.float16, torch.bfloat16)
INDEX_DTYPES = frozenset((torch.int8, torch.int16, torch.int32, torch.int64))
SYMBOL_DTYPES = {
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
}


def kind_of(dtype: torch.dtype) -> int:
    if dtype not in KINDS:
        raise unsupported(f"the dtype {dtype}")
    return KINDS[dtype]


@functools.cache
def promote_types(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch.export would record PyTorch's own, in a node that torch.compile then refuses."""
    with unrecorded():
        return torch.promote_types(first, second)


def dtype_of_number(number: float) -> torch.dtype:
    if type(number) is float:
        return torch.get_default_dtype()
    return torch.bool if type(number) is bool else torch.int64


def literal(number: float) -> str:
    if number == -(2**63) and type(number) is int:
        return f"({number + 1}-1)"
    text = repr(number)
    return f"({text})" if text[0] == "-" else text
