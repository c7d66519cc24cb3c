"""What both backends ask of vLLM's configuration at start-up."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from flexattn import _core
from flexattn._errors import UnsupportedError
from flexattn.vllm._pages import check_cache_dtype
from flexattn.vllm._settings import settings

# vLLM shows only the loggers below its own.
_logger = init_logger("vllm.flexattn")


def check_layer(cache_dtype: str) -> None:
    config = get_current_vllm_config()
    parallel = config.parallel_config
    refused: dict[str, Any] = {
        "a KV connector, whose other end would take the cache for vLLM's own layout": (
            config.kv_transfer_config and config.kv_transfer_config.kv_connector
        ),
        "context parallelism": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
        "reference sliding window attention": config.model_config.rswa_window,
    }
    for feature, is_used in refused.items():
        if is_used:
            raise UnsupportedError(f"flexattn does not work with {feature}: unset FLEXATTN_VLLM")
    model, scheduler = config.model_config, config.scheduler_config
    splits_images = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
    if model.is_mm_prefix_lm and model.is_multimodal_model and splits_images:
        raise UnsupportedError(
            "in this model an image's tokens see each other, so they must come in one step: pass "
            "--disable-chunked-mm-input"
        )
    check_cache_dtype(cache_dtype)
    _logger.info_once("Attention runs on flexattn %s.", _core.__version__)


def first_head(heads: int) -> int:
    """The model's number for the first of this process's `heads` heads of a layer."""
    config = get_current_vllm_config()
    parallel = config.parallel_config
    if parallel.tensor_parallel_size == 1:
        return 0
    if heads != config.model_config.get_num_attention_heads(parallel):
        settings().refuse_reading(("h",), "vLLM does not tell how this layer's heads are divided")
    return get_tensor_model_parallel_rank() * heads
