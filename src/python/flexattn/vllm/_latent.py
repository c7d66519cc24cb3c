"""The backend for latent attention (MLA).

A request with cached tokens attends to the latent rows in place. A prompt without any has its keys
and values expanded first, which takes a third of the operations.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import (
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    MultipleOf,
)

from flexattn import _core
from flexattn.vllm._host import check_layer, first_head
from flexattn.vllm._pages import Pages
from flexattn.vllm._step import Plans, Step, Variant


@dataclass
class Metadata:
    """vLLM's layer calls `forward_mqa` on the first requests and `forward_mha` on the others."""

    decode: Step
    prefill: Step
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_actual_tokens: int


class Builder(AttentionMetadataBuilder):
    reorder_batch_threshold = 1

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plans: tuple[Plans, Plans] = {}, {}

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        starts, lengths = batch.query_start_loc, batch.seq_lens
        with_cache = (lengths != starts.diff()).nonzero()
        if isinstance(batch.causal, bool):
            count = int(with_cache[-1]) + 1 if len(with_cache) else 0
        else:
            count = len(lengths)
        pages = batch.block_table_tensor[:count]
        return Metadata(
            Step(self._plans[0], starts[: count + 1], lengths[:count], pages, batch.causal),
            Step(self._plans[1], starts[count:] - starts[count], causal=batch.causal),
            count,
            len(lengths) - count,
            int(starts[count]),
            int(starts[-1]),
        )


class Impl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        kv_b_proj: Any,
        **_: object,
    ) -> None:
        check_layer(kv_cache_dtype)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self._rank, self._plain_dim, self._expand = kv_lora_rank, qk_nope_head_dim, kv_b_proj
        self._variant = Variant(num_heads, sliding_window, first_head=first_head(num_heads))
        self._pages = Pages(head_size)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *_: object,
    ) -> None:
        if kv_cache.numel() > 0:
            rows = torch.cat((kv_c_normed.unsqueeze(1), k_pe), -1)[: slot_mapping.shape[0]]
            pages = self._pages.of_latent(kv_cache, self._rank)
            _core.write_slots(pages, slot_mapping[: rows.shape[0]], rows, None, {})

    def forward_mqa(
        self, q: Any, kv_cache: torch.Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        if isinstance(q, tuple):
            q = torch.cat(q, -1)
        out = q.new_empty(*q.shape[:2], self._rank)
        pages = self._pages.of_latent(kv_cache, self._rank)
        attn_metadata.decode.attend(self._variant, q, pages, out, {"scale": self.scale})
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        rows = q.shape[:2]
        expanded = self._expand(kv_c_normed)[0].view(*rows, -1)
        k = torch.cat((expanded[..., : self._plain_dim], k_pe.expand(*rows, -1)), -1)
        kv = {"k": k, "v": expanded[..., self._plain_dim :]}
        out = output.view(*rows, -1)
        attn_metadata.prefill.attend(self._variant, q, kv, out, {"scale": self.scale})


class Backend(MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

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
