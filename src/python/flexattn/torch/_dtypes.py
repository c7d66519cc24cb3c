"""PyTorch's dtypes and Python's numbers, in the library's terms."""

from __future__ import annotations

import torch
from torch import Tensor

from ._program import unsupported

# The library's three types, in the order of promotion.
BOOLEAN, INTEGER, FLOAT = range(3)
KINDS: dict[torch.dtype, int] = {
    torch.bool: BOOLEAN,
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), INTEGER),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32), INTEGER),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOAT),
    torch.float8_e4m3fn: FLOAT,
}
NUMBER_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float32}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
INDEX_DTYPES = frozenset((torch.int8, torch.int16, torch.int32, torch.int64))
SYMBOL_DTYPES = {
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float32,
}


def kind_of(dtype: torch.dtype) -> int:
    if dtype not in KINDS:
        raise unsupported(f"the dtype {dtype}")
    return KINDS[dtype]


def literal(number: float) -> str:
    if number == -(2**63) and type(number) is int:
        return f"({number + 1}-1)"
    text = repr(number)
    return f"({text})" if text[0] == "-" else text
