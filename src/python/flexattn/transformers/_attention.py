"""The attention interface: finds the mask of a layer's call, and the quickest way to run it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from flexattn._errors import InvalidArgumentError, UnsupportedError
from flexattn.torch._attend import attend, autocast, fixed_scale
from flexattn.torch._block_mask import TorchBlockMask
from flexattn.torch._program import NO_PROGRAM, Program, table_name

from . import _arguments, _cache, _packing, _paged, _selection
from ._call import Call, Step, band, fit, read, run_operator
from ._mask import FunctionMask, GraphMask, program_of, values_of


def _shift(call: Call, causal: bool) -> int:
    """The first query's position among the keys, in a call without a mask. As with SDPA, several
    causal queries start at the first key, and a single one is the last."""
    q_len = call.query.shape[2]
    return 0 if causal and q_len > 1 else call.key.shape[2] - q_len


@functools.lru_cache(maxsize=8)
def _step_without_mask(causal: bool, window: int | None, shift: int) -> Step:
    return Step(None, mask_mod=band("q", causal, window) or None, q_offset=shift)


def _step_of(call: Call, mask: Any, causal: bool, window: int | None) -> Step | None:
    if mask is None:
        return _step_without_mask(causal, window, _shift(call, causal) if causal or window else 0)
    return mask.step if type(mask) is FunctionMask and mask.dense is None else None


def _without_mask(call: Call, causal: bool, window: int | None) -> Tensor:
    q_len, shift = call.query.shape[2], _shift(call, causal)
    if window is None:
        return run_operator(call, Program(band("q", causal and q_len > 1, None), []))
    offset = torch.full((), shift, device=call.query.device)
    return run_operator(call, Program(band(f"q+{table_name(0)}", causal, window), [offset]))


def _with_block_mask(call: Call, mask: TorchBlockMask) -> Tensor:
    lengths = (call.query.shape[2], call.key.shape[2])
    if tuple(mask.seq_lengths) != lengths:
        raise InvalidArgumentError(
            f"the block mask is for lengths {tuple(mask.seq_lengths)}, but the call has {lengths}"
        )
    softcap = call.softcap
    biases = [bias.expand(*call.query.shape[:3], -1) for bias in call.biases]

    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        for bias in biases:
            score = score + bias[b, h, q, 0 if bias.shape[3] == 1 else kv]
        return score

    out = attend(
        call.query,
        call.key,
        call.value,
        score_mod=score_mod,
        block_mask=mask,
        scale=call.scale,
        sinks=call.sinks,
        dropout=call.dropout,
    )
    return out[0].transpose(1, 2).contiguous()


def _with_mask(call: Call, mask: Any, starts: Any) -> Tensor:
    if isinstance(mask, GraphMask):
        mask = mask.blocks
    if isinstance(mask, TorchBlockMask):
        if starts is not None:
            raise UnsupportedError("cu_seq_lens_q does not go with a BlockMask or torch.compile")
        return _with_block_mask(call, mask)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor or BlockMask, not {type(mask).__name__}")
    if isinstance(mask, FunctionMask):
        batch, _, q_len, _ = call.query.shape
        if mask.dense is not None or mask.shape != (batch, 1, q_len, call.key.shape[2]):
            return _with_mask(call, values_of(mask), starts)
        program = program_of(mask)
        if not torch.compiler.is_compiling() and (used := mask.used_keys) < mask.shape[3]:
            call = call._replace(key=call.key[:, :, :used], value=call.value[:, :, :used])
    elif mask.dtype is torch.bool:
        table = fit(mask, call)
        program = Program(read(table, 0), [table])
    elif mask.is_floating_point():
        call, program = call._replace(biases=(*call.biases, fit(mask, call))), NO_PROGRAM
    else:
        raise InvalidArgumentError(f"attention_mask must be boolean or a float, not {mask.dtype}")
    if starts is not None:
        program = _packing.within_sequences(call, program, starts, None)
    return run_operator(call, program)


def _with_indices(call: Call, selected: Tensor, mask: Any) -> Tensor:
    """An indexer has seen to causality, padding and the ends of packed sequences."""
    if type(mask) is Tensor and mask.is_floating_point():
        call, mask = call._replace(biases=(*call.biases, fit(mask, call))), None
    if mask is None and _selection.can_attend(call):
        return _selection.attend(call, selected)
    call = _selection.as_bias(call, selected)
    return run_operator(call, NO_PROGRAM) if mask is None else _with_mask(call, mask, None)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float | None = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """Attention on `[batch, heads, length, dim]` tensors, as `[batch, length, heads, dim]`.

    `attention_mask` is from `make_mask`, a BlockMask, or a boolean or additive tensor. Only if it
    is None do `is_causal`, which defaults to the module's, and `sliding_window` apply. `s_aux` is
    the sinks: one more logit per head. `cu_seq_lens_q` and `cu_seq_lens_k` apply only to the
    self-attention of a language model. `indices` names each query's keys, or -1, and takes the
    place of `is_causal` and `sliding_window`.
    """
    _arguments.check(module, rest)
    _cache.note_attention()
    query, key, value = autocast(query, key, value)
    if query.shape[0] == 1 and key.shape[0] != 1:  # Learned queries, which SDPA would broadcast.
        query = query.expand(key.shape[0], -1, -1, -1)
    call = Call(query, key, value, fixed_scale(scaling), softcap or None, s_aux, (), dropout)
    if position_bias is not None:
        call = call._replace(biases=(fit(position_bias, call),))
    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if indices is not None:
        return _with_indices(call, _selection.fit(indices, call), attention_mask), None

    starts = None
    is_paged = _paged.WINDOW in rest
    if (cu_seq_lens_q is not None or cu_seq_lens_k is not None) and (
        is_paged or _packing.reads_the_packed_tokens(module, causal)
    ):
        if not isinstance(cu_seq_lens_q, Tensor) or not isinstance(cu_seq_lens_k, Tensor):
            raise UnsupportedError(
                f"{type(module).__name__} passes a {type(cu_seq_lens_q).__name__} and a "
                f"{type(cu_seq_lens_k).__name__} as cu_seq_lens_q and cu_seq_lens_k, not tensors. "
                "In continuous batching, every layer must have a cache of its own"
            )
        starts = (cu_seq_lens_q, cu_seq_lens_k)
        if not is_paged and query.shape[0] == 1:
            _packing.check_boundaries(call, starts)
        sliding_window = rest.get(_paged.WINDOW, sliding_window)
        if (layer := rest.get(_paged.LAYER)) is not None:
            if attention_mask is None and causal and call.is_plain():
                return _paged.attend(call, layer, *starts), None
            if layer.slots is not None:
                raise _paged.changed_midway(layer)

    if starts is None and not (dropout or call.biases or torch.compiler.is_compiling()):
        step = _step_of(call, attention_mask, causal, sliding_window)
        if step is not None and (out := step.run(call)) is not None:
            return out, None
    if attention_mask is not None:
        return _with_mask(call, attention_mask, starts), None
    if starts is None:
        return _without_mask(call, causal, sliding_window), None
    program = _packing.within_sequences(call, NO_PROGRAM, starts, (causal, sliding_window))
    return run_operator(call, program), None
