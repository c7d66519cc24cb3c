"""Frozen models against float64: tiny ones of many architectures, which use their layers in many
ways."""

import copy
import subprocess
import sys

import needs
import pytest
from tiny_models import BASE_SIZES, torch, transformers

from flexattn.torch import freeze

SIZES = {**BASE_SIZES, "num_hidden_layers": 1}
WIDE = {"intermediate_size": 40, "initializer_range": 0.2}
GROUPED = {**WIDE, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**GROUPED, "num_local_experts": 2, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
T5 = {"d_kv": 8, "d_ff": 40, "num_decoder_layers": 1, "decoder_start_token_id": 0}
BART = {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "decoder_layers": 1, "init_std": 0.2}
# The head, the configuration, and what the summary must say of some layer.
ARCHITECTURES = {
    "llama": ("CausalLM", {**GROUPED, "tie_word_embeddings": True}, "gated by silu"),
    "mistral": ("CausalLM", {**GROUPED, "sliding_window": 4}, "with k_proj, v_proj"),
    "qwen2": ("CausalLM", GROUPED, "gated by silu"),
    "qwen3": ("CausalLM", GROUPED, "with k_proj, v_proj"),
    "gemma2": ("CausalLM", GROUPED, "gated by gelu_tanh"),
    "gemma3_text": ("CausalLM", GROUPED, "gated by gelu_tanh"),
    "phi": ("CausalLM", WIDE, "with gelu_tanh"),
    "phi3": ("CausalLM", WIDE, "qkv_proj"),
    "olmo2": ("CausalLM", GROUPED, "gated by silu"),
    "mixtral": ("CausalLM", EXPERTS, "with k_proj, v_proj"),
    "gpt_oss": ("CausalLM", EXPERTS, "with k_proj, v_proj"),
    "deepseek_v3": ("CausalLM", {**WIDE, **LATENT, "num_key_value_heads": 4}, "gated by silu"),
    "gpt2": ("CausalLM", {"initializer_range": 0.2}, "with gelu_tanh"),
    "gpt_neox": ("CausalLM", WIDE, "with gelu"),
    "opt": ("CausalLM", {"ffn_dim": 40, "init_std": 0.2}, "with k_proj, v_proj"),
    "bert": ("MaskedLM", WIDE, "with key, value"),
    "roberta": ("MaskedLM", WIDE, "with gelu"),
    "distilbert": ("MaskedLM", {"hidden_dim": 40, "initializer_range": 0.2}, "with k_lin, v_lin"),
    "albert": ("MaskedLM", {**WIDE, "embedding_size": 16}, "with key, value"),
    "t5": ("Seq2SeqLM", {**T5, "feed_forward_proj": "gated-gelu"}, "gated by gelu_tanh"),
    "bart": ("Seq2SeqLM", {**BART, "decoder_attention_heads": 4}, "with v_proj"),
    "vit": ("ImageClassification", {**WIDE, "image_size": 8, "patch_size": 4}, "with gelu"),
}
IDS = torch.randint(2, 97, (2, 9), generator=torch.Generator().manual_seed(0))
UNITS = {torch.float32: 2.0**-24, torch.bfloat16: 2.0**-8}


def tiny(kind, dtype=torch.float32):
    torch.manual_seed(0)
    head, options, _ = ARCHITECTURES[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(
        config, attn_implementation="flexattn", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model.to(dtype).eval()


@torch.no_grad()
def logits_of(model):
    if model.main_input_name == "pixel_values":
        return model((IDS.repeat(1, 22)[:, :192].view(2, 3, 8, 8) / 97).to(model.dtype)).logits
    decoder = {"decoder_input_ids": IDS[:, :4]} if model.config.is_encoder_decoder else {}
    return model(IDS, **decoder).logits


@pytest.mark.parametrize("dtype", UNITS)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_frozen_logits_are_as_near_float64_as_the_unfrozen_ones(kind, dtype):
    model = tiny(kind, dtype)
    wide = copy.deepcopy(model).double()
    wide.set_attn_implementation("eager")
    expected, unfrozen = logits_of(wide), logits_of(model)
    frozen = logits_of(freeze(model))
    assert ARCHITECTURES[kind][2] in str(model.freeze_summary)
    assert "skipped" not in {entry.outcome for entry in model.freeze_summary.entries}
    unit = UNITS[dtype] * expected.norm()
    assert (frozen - unfrozen).norm() <= 16 * unit
    assert (frozen - expected).norm() <= 1.5 * (unfrozen - expected).norm() + unit


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_generate_and_save_pretrained(kind, tmp_path):
    model = tiny(kind)
    state = copy.deepcopy(model.state_dict())
    expected = model.generate(IDS, max_new_tokens=4)
    assert torch.equal(freeze(model).generate(IDS, max_new_tokens=4), expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(model.generate(IDS, max_new_tokens=4), expected)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_compiled_in_one_graph(kind, backend):
    model = freeze(tiny(kind))
    expected = logits_of(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    torch.testing.assert_close(logits_of(model), expected, rtol=1e-4, atol=1e-4)


PEAK = """
import re, sys, torch, transformers, flexattn.torch

def resident(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
with torch.no_grad():
    model(torch.tensor([[1]]))
open("/proc/self/clear_refs", "w").write("5")
before, largest = resident("VmRSS"), max(p.nbytes for p in model.parameters())
flexattn.torch.freeze(model)
print((resident("VmHWM") - before) / largest)
"""


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])  # The file's own, and a converted one.
def test_freezing_needs_room_for_the_largest_weight(dtype):
    folder = needs.model("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = [sys.executable, "-c", PEAK, folder, dtype]
    assert float(subprocess.run(command, check=True, capture_output=True).stdout) < 1.1
