"""Programmable, fused, block-sparse attention on NumPy, PyTorch and other DLPack arrays.

`flexattn.torch` stands in for torch.nn.attention.flex_attention, and `flexattn.transformers`
registers an attention implementation. Neither is imported until it is asked for.
"""

import atexit as _atexit

from flexattn import _core, masks, scores
from flexattn._arrays import Array, ArrayLike, DTypeLike, DTypeName, Tensor
from flexattn._attention import Plan, attention, merge_states, ragged_attention
from flexattn._block_mask import BlockMask
from flexattn._cache import KvCache, LayerGroup, read_slots, write_slots
from flexattn._core import __version__, system_info
from flexattn._errors import (
    CacheFullError,
    DeviceError,
    Error,
    ErrorCode,
    ExpressionError,
    FileError,
    InvalidArgumentError,
    LimitError,
    ModFaultError,
    OutOfMemoryError,
    UnsupportedError,
)
from flexattn._expr import (
    Captured,
    Expr,
    Operand,
    clamp,
    cos,
    dot,
    exp,
    exp2,
    floor,
    log,
    log2,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    sigmoid,
    sin,
    sqrt,
    tanh,
    to_bool,
    to_float,
    to_int,
    where,
)
from flexattn._mods import MaskMod, MaskModLike, ScoreMod, ScoreModLike, leaves
from flexattn._options import AttentionOptions, Execution, KeyValues, RaggedBatch

__all__ = [
    "Array",
    "ArrayLike",
    "AttentionOptions",
    "BlockMask",
    "CacheFullError",
    "Captured",
    "DTypeLike",
    "DTypeName",
    "DeviceError",
    "Error",
    "ErrorCode",
    "Execution",
    "Expr",
    "ExpressionError",
    "FileError",
    "InvalidArgumentError",
    "KeyValues",
    "KvCache",
    "LayerGroup",
    "LimitError",
    "MaskMod",
    "MaskModLike",
    "ModFaultError",
    "Operand",
    "OutOfMemoryError",
    "Plan",
    "RaggedBatch",
    "ScoreMod",
    "ScoreModLike",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "attention",
    "clamp",
    "cos",
    "dot",
    "exp",
    "exp2",
    "floor",
    "leaves",
    "log",
    "log2",
    "logical_and",
    "logical_not",
    "logical_or",
    "masks",
    "maximum",
    "merge_states",
    "minimum",
    "ragged_attention",
    "read_slots",
    "scores",
    "sigmoid",
    "sin",
    "sqrt",
    "system_info",
    "tanh",
    "to_bool",
    "to_float",
    "to_int",
    "where",
    "write_slots",
]

_atexit.register(_core.stop_releasing)
