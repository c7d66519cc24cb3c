"""flexattn as the attention backend of vLLM on CPUs. FLEXATTN_VLLM=1 turns it on."""

import importlib

from flexattn._errors import UnsupportedError
from flexattn.vllm._settings import settings

__all__ = ["register"]

_TESTED = ("0.33", "0.36")


class _OwnAttention:
    """Checks the configuration of a model that bypasses the backends, and so a user's mods too."""

    @staticmethod
    def verify_and_update_model_config(config: object) -> None:
        raise UnsupportedError("this model has attention kernels of its own: unset FLEXATTN_VLLM")

    verify_and_update_config = verify_and_update_model_config


def register() -> None:
    """Replaces vLLM's CPU backends in this process, or raises if they or the settings are unfit."""
    version = importlib.import_module("vllm").__version__
    if ".".join(version.split(".")[:2]) not in _TESTED:
        raise UnsupportedError(
            f"flexattn is tested with vLLM {', '.join(_TESTED)}, but this is {version}: install "
            "one of those, or unset FLEXATTN_VLLM"
        )
    settings()

    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not current_platform.is_cpu():
        raise UnsupportedError(
            f"FLEXATTN_VLLM is for vLLM on CPUs, but this one uses {current_platform.device_name}"
        )
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}._backend.Backend")
    for name in (AttentionBackendEnum.CPU_MLA, AttentionBackendEnum.AMX_MLA):
        register_backend(name, f"{__name__}._latent.Backend")
    for model in ModelRegistry.get_supported_archs():
        if model.startswith("DeepseekV4"):
            MODELS_CONFIG_MAP[model] = _OwnAttention
