"""Keeps the sequences of a packed row apart, by `cu_seq_lens_q` and `cu_seq_lens_k`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flexattn._errors import InvalidArgumentError
from flexattn.torch._program import Program, table_name

from ._call import Call, band, both

# What the configuration of a language model is called, alone or inside a larger one.
_TEXT_KEYS = ("", "text_config", "decoder_config", "csm_config")
# Some models of images, sound and learned queries have a vocabulary too, and one of these.
_TOWER_FIELDS = ("num_mel_bins", "conv_dim", "patch_size", "cross_attention_frequency")


def reads_the_packed_tokens(module: torch.nn.Module, causal: bool) -> bool:
    """Whether `module` is the self-attention of a language model.

    The boundaries are those of `input_ids`, but a model hands the keywords of its `forward` to all
    its parts. Lengths cannot tell: an image may have as many patches as the text has tokens.
    """
    if getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__:
        return False
    if not causal and getattr(module, "is_decoder", False):
        return False
    config = getattr(module, "config", None)
    if config is None:
        return True
    key = getattr(config, "base_config_key", "")
    # With an encoder and a decoder there are two rows of tokens, and nothing says whose they are.
    if key not in _TEXT_KEYS or getattr(config, "is_encoder_decoder", False):
        return False
    is_tower = key != "text_config" and any(hasattr(config, name) for name in _TOWER_FIELDS)
    return hasattr(config, "vocab_size") and not is_tower


def check_boundaries(call: Call, starts: tuple[Tensor, Tensor]) -> None:
    if torch.compiler.is_compiling():
        return
    for name, bounds, tensor in zip("qk", starts, (call.query, call.key), strict=True):
        values = bounds.flatten().tolist()
        if values[:1] != [0] or values != sorted(values) or values[-1] > tensor.shape[2]:
            raise InvalidArgumentError(
                f"cu_seq_lens_{name} must ascend from 0 to at most the call's {tensor.shape[2]} "
                f"tokens, but is {bounds}"
            )


def within_sequences(call: Call, mask: Program, starts: Any, limits: Any) -> Program:
    """What `mask` shows of each query's own sequence. `limits` is `(causal, window)`, or None."""
    q_starts, kv_starts = (x.to(call.query.device, torch.int64) for x in starts)
    if call.query.shape[0] != 1 or q_starts.dim() != 1 or q_starts.shape != kv_starts.shape:
        raise InvalidArgumentError(
            "cu_seq_lens_q and cu_seq_lens_k must be vectors of one length, for a batch of 1, but "
            f"are {list(q_starts.shape)} and {list(kv_starts.shape)} for {call.query.shape[0]}"
        )
    queries = torch.arange(call.query.shape[2], device=q_starts.device)
    # Padding after the last sequence has an empty range of keys.
    after = torch.searchsorted(q_starts, queries, right=True)
    following = after.clamp(max=q_starts.shape[0] - 1)
    begins, ends = kv_starts[after - 1], kv_starts[following]
    tables = [begins, ends, queries + ends - q_starts[following]]
    begin, end, position = (f"{table_name(len(mask.tables) + i)}[q]" for i in range(3))
    text = f"(kv>={begin})&(kv<{end})"
    if limits is not None and (inside := band(position, *limits)):
        text += "&" + inside
    return both(mask, text, tables)
