"""A stand-in for torch.nn.attention.flex_attention that compiles nothing.

The names that involve no kernel are PyTorch's own objects, so the two modules mix freely.
"""

from typing import TYPE_CHECKING

import torch.nn.attention.flex_attention as _theirs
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
from ._freeze import freeze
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
    "freeze",
    "noop_mask",
    "or_masks",
    "scaled_dot_product_attention",
]

if not TYPE_CHECKING:  # A type checker would take any name for one of this module's.

    def __getattr__(name: str) -> object:
        """PyTorch's private helpers, such as `_vmap_for_bhqkv`, which ported code imports too."""
        found = getattr(_theirs, name, None)
        if getattr(found, "__module__", None) == _theirs.__name__ or (
            name.isupper() and type(found) is int
        ):
            return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
