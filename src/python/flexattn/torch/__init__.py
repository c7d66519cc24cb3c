"""A stand-in for torch.nn.attention.flex_attention that compiles nothing.

The names that involve no kernel are PyTorch's own objects, so the two modules mix freely.
"""

from torch.nn.attention.flex_attention import (
    _DEFAULT_SPARSE_BLOCK_SIZE as _DEFAULT_SPARSE_BLOCK_SIZE,
)
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)
from torch.nn.attention.flex_attention import _identity as _identity
from torch.nn.attention.flex_attention import _mask_mod_signature as _mask_mod_signature
from torch.nn.attention.flex_attention import _score_mod_signature as _score_mod_signature

from ._block_mask import BlockMask, create_block_mask
from ._flex import flex_attention
from ._program import TraceError
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "TraceError",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
    "scaled_dot_product_attention",
]
