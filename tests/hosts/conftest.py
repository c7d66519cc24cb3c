import importlib.metadata
import os

import torch

# vLLM then contacts nothing, and listens on localhost alone.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}

# A build without triton-cpu: see third_party/install_vllm.sh.
if any("cpu" not in found.version for found in importlib.metadata.distributions(name="vllm")):
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

# On AVX-512 without bf16, conda-forge's oneDNN multiplies in scalar code, and a chat takes minutes.
# Held to AVX2 it declines bf16, and vLLM's linear layers use PyTorch.
if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
