"""The backend for all attention but latent attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from flexattn import _core
from flexattn._errors import UnsupportedError
from flexattn.vllm._host import check_layer, first_head
from flexattn.vllm._pages import Pages
from flexattn.vllm._settings import settings
from flexattn.vllm._step import Plans, Step, Variant

_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# vLLM wraps a builder to change what it is given. This wrapper alone leaves the positions true.
_NON_CAUSAL_WRAPPER = "EncoderOnlyAttentionBuilder"


@dataclass
class Metadata:
    """vLLM reads and sets all but the step."""

    step: Step
    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    slot_mapping: torch.Tensor
    mm_prefix_range: Step | None
    """The step in which an image's tokens see each other. Gemma 4 unsets it for some layers."""


class Builder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, Attention, layer_names).values()
        kinds = {layer.attn_type for layer in layers}
        self._has_cache = kinds.isdisjoint(_ENCODERS)
        self._plans: Plans = {}
        self._span_plans: Plans = {}
        if AttentionType.ENCODER_DECODER in kinds:
            settings().refuse_reading(("q",), "vLLM does not tell cross attention that position")
        elif type(self) is not Builder and type(self).__name__ != _NON_CAUSAL_WRAPPER:
            settings().refuse_reading(("q", "kv"), f"{type(self).__name__} renumbers the tokens")

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        starts, with_spans = batch.query_start_loc, None
        if self._has_cache:
            step = Step(self._plans, starts, batch.seq_lens, batch.block_table_tensor, batch.causal)
            if any((spans := batch.mm_req_doc_ranges or {}).values()):
                with_spans = replace(step, plans=self._span_plans, spans=spans)
        else:
            step = Step(self._plans, starts, causal=False)
        tokens = int(starts[-1])  # Without any padding.
        return Metadata(step, tokens, starts, batch.seq_lens, batch.slot_mapping, with_spans)


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        check_layer(kv_cache_dtype)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.sliding_window, self.logits_soft_cap = sliding_window, logits_soft_cap
        self.sinks = sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        slopes = None if alibi_slopes is None else tuple(map(float, alibi_slopes))
        self._variant = Variant(
            num_heads, sliding_window, logits_soft_cap, slopes, first_head(num_heads)
        )
        self._pages = Pages(head_size)

    def do_kv_cache_update(
        self,
        layer: Attention,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.attn_type in _ENCODERS or kv_cache.dim() < 4:
            return
        if (count := slot_mapping.shape[0]) != key.shape[0]:
            key, value, slot_mapping = key[:count], value[:count], slot_mapping[: key.shape[0]]
        pages = self._pages.of(kv_cache, layer._k_scale_float, layer._v_scale_float)
        _core.write_slots(pages, slot_mapping, key, value, {})

    def forward(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("flexattn does not quantize attention's output")
        if attn_metadata is None:  # vLLM is measuring its memory.
            return output.zero_()
        count, out = attn_metadata.num_actual_tokens, output
        if count != query.shape[0]:
            query, out = query[:count], output[:count]
        if self.attn_type in _ENCODERS:
            kv = {"k": key[:count], "v": value[:count]}
        else:
            kv = self._pages.of(kv_cache, layer._k_scale_float, layer._v_scale_float)
        options = {"scale": self.scale, "sinks": self.sinks}
        step = (layer.use_mm_prefix and attn_metadata.mm_prefix_range) or attn_metadata.step
        step.attend(self._variant, query, kv, out, options)
        return output


class Backend(CPUAttentionBackend):
    """It keeps its base's name, and its separate cache update. vLLM stores compiled graphs under a
    key that ignores plugins, so a graph must be the same with and without this one."""

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # Any.

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return True  # A layer refuses the others, and names those that there are.

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True
