"""Importing this makes `attn_implementation="flexattn"` available to Hugging Face transformers."""

# This comes first, since the other imports may fail with another version.
from . import _version  # noqa: F401

# isort: split

from transformers import AttentionInterface, AttentionMaskInterface

from . import _paged, _unused
from ._attention import attention_forward
from ._mask import make_mask

__all__ = ["attention_forward", "make_mask"]

for _name in _paged.NAMES:
    AttentionInterface.register(_name, attention_forward)
    # Without this, transformers makes no mask at all for an implementation.
    AttentionMaskInterface.register(_name, make_mask)
_paged.install()
_unused.install()
