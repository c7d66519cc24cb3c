// vLLM's CPU attention kernels, under the names that its own extension gives them. Building only
// these takes a few minutes, and needs none of vLLM's other dependencies.

#include <torch/library.h>

// One translation unit, so that PyTorch's headers are parsed once.
#include "cpu/cpu_attn.cpp"
#include "cpu/cpu_isa.cpp"
#include "cpu/mla_decode.cpp"
#include "cpu/utils.cpp"

TORCH_LIBRARY(_C, ops) {
  ops.def("get_scheduler_metadata", &get_scheduler_metadata);
  ops.def("cpu_attn_reshape_and_cache", &cpu_attn_reshape_and_cache);
  ops.def("cpu_attention_with_kv_cache", &cpu_attention_with_kv_cache);
  ops.def("mla_decode_kvcache", &mla_decode_kvcache);
}
