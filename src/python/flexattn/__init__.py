"""Programmable, fused, block-sparse attention on NumPy, PyTorch and other DLPack arrays.

`flexattn.torch` stands in for torch.nn.attention.flex_attention, and `flexattn.transformers`
registers an attention implementation. Neither is imported until it is asked for.

`system_info` gives the version, and this machine's instruction sets, threads, NUMA nodes and
backends. Type annotations use these names:

- `ArrayLike` is an Array, or a list of lengths or indices.
- `DTypeLike` is a `DTypeName` such as "bf16", or a dtype of NumPy, ml_dtypes or PyTorch.
- `MaskModLike` and `ScoreModLike` are a mod, its text, or a function.
- `Operand` is a traced value, a number, or an array of rank 0.
"""

import atexit as _atexit
import builtins as _builtins
import os as _os
from collections.abc import Callable as _Callable
from typing import TYPE_CHECKING as _TYPE_CHECKING

from flexattn import _core, _expr, masks, scores
from flexattn import _foreign_functions as _foreign_functions  # Importing it registers them.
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
    dot,
    maximum,
    minimum,
    to_bool,
    to_double,
    to_float,
    to_int,
    where,
)
from flexattn._gradients import (
    BackwardPlan,
    Gradients,
    attention_backward,
    ragged_attention_backward,
)
from flexattn._layer import (
    AttentionLayer,
    LayerConfig,
    LayerPlan,
    LayerStep,
    RmsNorm,
    Rotary,
    rms_norm,
    rotary,
    rotary_frequencies,
)
from flexattn._mods import MaskMod, MaskModLike, ScoreMod, ScoreModLike, leaves
from flexattn._options import AttentionOptions, Execution, KeyValues, RaggedBatch
from flexattn._safetensors import RawTensor, SafetensorsFile, load_safetensors, save_safetensors
from flexattn._weights import (
    Constants,
    FreezeReport,
    FreezeRequest,
    FrozenWeight,
    linear,
    prune_blocks,
)

__all__ = [
    "Array",
    "ArrayLike",
    "AttentionLayer",
    "AttentionOptions",
    "BackwardPlan",
    "BlockMask",
    "CacheFullError",
    "Captured",
    "Constants",
    "DTypeLike",
    "DTypeName",
    "DeviceError",
    "Error",
    "ErrorCode",
    "Execution",
    "Expr",
    "ExpressionError",
    "FileError",
    "FreezeReport",
    "FreezeRequest",
    "FrozenWeight",
    "Gradients",
    "InvalidArgumentError",
    "KeyValues",
    "KvCache",
    "LayerConfig",
    "LayerGroup",
    "LayerPlan",
    "LayerStep",
    "LimitError",
    "MaskMod",
    "MaskModLike",
    "ModFaultError",
    "Operand",
    "OutOfMemoryError",
    "Plan",
    "RaggedBatch",
    "RawTensor",
    "RmsNorm",
    "Rotary",
    "SafetensorsFile",
    "ScoreMod",
    "ScoreModLike",
    "Tensor",
    "UnsupportedError",
    "__version__",
    "attention",
    "attention_backward",
    "clamp",
    "dot",
    "leaves",
    "linear",
    "load_safetensors",
    "masks",
    "maximum",
    "merge_states",
    "minimum",
    "prune_blocks",
    "ragged_attention",
    "ragged_attention_backward",
    "read_slots",
    "rms_norm",
    "rotary",
    "rotary_frequencies",
    "save_safetensors",
    "scores",
    "system_info",
    "to_bool",
    "to_double",
    "to_float",
    "to_int",
    "where",
    "write_slots",
]

# exp, tanh, stop_gradient and the other functions of mods come from the library's table.
for _name, _function in _expr.FUNCTIONS.items():
    if _name not in globals() and not hasattr(_builtins, _name):
        globals()[_name] = _function
        __all__.append(_name)

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Callable[..., Expr]:
        return _expr.FUNCTIONS[name]


_atexit.register(_core.stop_releasing)
_os.register_at_fork(
    before=_core.before_fork, after_in_parent=_core.after_fork, after_in_child=_core.after_fork
)
