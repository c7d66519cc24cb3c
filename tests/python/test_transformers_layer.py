"""A layer that is loaded from a checkpoint's own config.json computes what transformers' does."""

import dataclasses

import needs
import numpy as np
import pytest

import flexattn as fa

torch = needs.package("torch")
transformers = needs.package("transformers")

from checkpoints import (  # noqa: E402
    TINY,
    cache_for,
    load_layers,
    random_model,
    record,
    worst_error,
    write_config,
)

LIMIT = 2e-5
WINDOW = {"sliding_window": 5}
DIM = {"head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
PER_LAYER = {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}
GEMMA3 = {
    **DIM,
    **WINDOW,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 7,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {**DIM, **WINDOW, **PER_LAYER, "global_head_dim": 32}
LLAMA4 = {
    **DIM,
    **EXPERTS,
    "intermediate_size_mlp": 8,
    "attention_chunk_size": 7,
    "no_rope_layer_interval": 2,
    "floor_scale": 4,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 64,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]},
}

MODELS = {
    "cohere": {},
    "cohere2": {**WINDOW, "num_hidden_layers": 4},
    "gemma": DIM,
    "gemma2": {**DIM, **WINDOW, "query_pre_attn_scalar": 3},
    "gemma2 cap": {**DIM, "attn_logit_softcapping": 0.5},
    "gemma2 no cap": {**DIM, "attn_logit_softcapping": None, "attention_bias": True},
    "gemma3_text": {**DIM, **WINDOW, "num_hidden_layers": 6},
    "gemma3_text linear": {**GEMMA3, "rope_theta": 500.0, "rope_local_base_freq": 50.0},
    "gemma3n_text": {
        **DIM,
        **WINDOW,
        **PER_LAYER,
        "num_hidden_layers": 10,
        "num_kv_shared_layers": 5,
        "laurel_rank": 4,
    },
    "gemma4_text": {**GEMMA4, "num_hidden_layers": 7},
    "gemma4_text shared": {
        **GEMMA4,
        **ALTERNATING,
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "glm": DIM,
    "glm4": DIM,
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt_neox base": {"num_key_value_heads": 4, "rotary_emb_base": 50, "rotary_pct": 0.5},
    "gpt_oss": {**DIM, **WINDOW, **EXPERTS},
    "granite": {"attention_multiplier": 0.1},
    "granitemoe": EXPERTS,
    "llama": {},
    "llama biases": {**DIM, "attention_bias": True, "num_key_value_heads": None, "rope_theta": 99},
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama dynamic": {
        "max_position_embeddings": 15,
        "rope_scaling": {"type": "dynamic", "factor": 3.0},
    },
    "llama llama3": {"rope_scaling": LLAMA3, "rope_theta": 100.0},
    "llama yarn": {"rope_parameters": {**YARN, "rope_theta": 100.0}},
    "llama yarn mscale": {
        "rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4.0}
    },
    "llama proportional": {
        "rope_parameters": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.5,
            "factor": 2.0,
        }
    },
    "llama4_text": LLAMA4,
    "llama4_text yarn": {**LLAMA4, "rope_scaling": YARN, "rms_norm_eps": 0.5},
    "llama4_text plain": {**LLAMA4, "use_qk_norm": False, "attn_temperature_tuning": False},
    "ministral": {**DIM, **WINDOW, **ALTERNATING},
    "ministral3": DIM,
    "ministral3 scaling": {
        **DIM,
        "rope_parameters": {
            **YARN,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "mistral": WINDOW,
    "mistral types": {**DIM, **WINDOW, **ALTERNATING},
    "mixtral": {**EXPERTS, **WINDOW},
    "olmo": {},
    "olmo2": {},
    "olmo3": {**WINDOW, "num_hidden_layers": 4, "rope_scaling": {**YARN, "attention_factor": 1.3}},
    "olmoe": {"num_experts": 2, "num_experts_per_tok": 1},
    "phi": {},
    "phi3": WINDOW,
    "phi3 short": {**LONGROPE, "original_max_position_embeddings": 32},
    "phi3 long": {**LONGROPE, "original_max_position_embeddings": 12},
    "qwen2": WINDOW,
    "qwen2 window": QWEN_WINDOW,
    "qwen2_moe": {**MOE, **QWEN_WINDOW, "shared_expert_intermediate_size": 8},
    "qwen3": {**DIM, **QWEN_WINDOW, "rms_norm_eps": 0.5},
    "qwen3_moe": {**MOE, **QWEN_WINDOW},
    "smollm3": {**WINDOW, "use_sliding_window": True, "num_hidden_layers": 4},
    "stablelm": {"use_qkv_bias": True, "hidden_size": 64},
    "starcoder2": WINDOW,
}


def fields_of(name):
    return {"model_type": name.split()[0], **TINY, **MODELS[name]}


def saved(folder, fields, **options):
    """The model of `fields`, saved with the config.json that transformers writes."""
    model = random_model(folder, fields)
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_each_family(name, tmp_path):
    recording = record(saved(tmp_path, fields_of(name)))
    assert worst_error(load_layers(tmp_path), recording) < LIMIT
    write_config(tmp_path, fields_of(name))
    assert worst_error(load_layers(tmp_path), recording) < LIMIT


@pytest.mark.parametrize("model_type", sorted({name.split()[0] for name in MODELS}))
def test_sizes_that_are_left_out(model_type, tmp_path):
    write_config(tmp_path, {"model_type": model_type})
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert fa.AttentionLayer.count(tmp_path) == config.num_hidden_layers
    first = config.per_layer_config[0]
    heads = first.num_attention_heads
    kv_heads = getattr(first, "num_key_value_heads", heads)
    dim = getattr(first, "head_dim", None) or first.hidden_size // heads
    names = ["self_attn.q_proj", "self_attn.qkv_proj", "attention.query_key_value"]
    tensors = {f"layers.0.{name}.weight": np.zeros((1, 1), np.float32) for name in names}
    fa.save_safetensors(tmp_path / "model.safetensors", tensors)
    with pytest.raises(fa.InvalidArgumentError, match=f"{heads}/{kv_heads} heads of {dim},"):
        fa.AttentionLayer.load(tmp_path, 0)


VISION = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 28}
WRAPPERS = {
    "gemma3": "gemma3_text linear",
    "gemma4": "gemma4_text shared",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "qwen2 window",
    "mistral3": "ministral3 scaling",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_multimodal_checkpoints(wrapper, tmp_path):
    vision = {**VISION, "intermediate_size": 8, "patch_size": 14}
    if wrapper == "llama4":
        vision |= dict.fromkeys(["projector_input_dim", "projector_output_dim"], 8)
    fields = {
        "model_type": wrapper,
        "text_config": fields_of(WRAPPERS[wrapper]),
        "vision_config": None if wrapper == "gemma4" else vision,
    }
    model = random_model(tmp_path, fields, transformers.AutoModelForImageTextToText)
    recording = record(model)
    for original in (True, False):
        model.save_pretrained(tmp_path, save_original_format=original)
        assert worst_error(load_layers(tmp_path), recording) < LIMIT


def test_gemma3n_as_it_was_released(tmp_path):
    """It has a wrapper, and weights for the keys that its last layers do not compute."""
    fields = fields_of("gemma3n_text")
    model = random_model(tmp_path, fields)
    tensors = {f"model.language_model.{k}": v for k, v in model.model.state_dict().items()}
    tensors["model.language_model.layers.9.self_attn.k_proj.weight"] = torch.ones(32, 48)
    fa.save_safetensors(tmp_path / "model.safetensors", tensors)
    write_config(tmp_path, {"model_type": "gemma3n", "text_config": fields})
    layers = load_layers(tmp_path)
    assert worst_error(layers, record(model)) < LIMIT
    assert [layer.kv_source for layer in layers] == [None] * 5 + [3, 3, 3, 3, 4]
    x = np.ones((1, 48), np.float32)
    with pytest.raises(fa.InvalidArgumentError, match="shares another's keys"):
        layers[9](x)
    cache = cache_for(layers[9])
    cache.reserve({cache.add(): 1})
    with pytest.raises(fa.InvalidArgumentError, match="writ"):
        layers[9](x, fa.LayerStep.of(cache, 0))


def test_old_checkpoints_hold_buffers_but_no_other_tensor_is_passed_over(tmp_path):
    model = random_model(tmp_path, fields_of("gpt_neox"))
    tensors, prefix = model.state_dict(), "gpt_neox.layers.0.attention."
    for name in ("bias", "masked_bias", "rotary_emb.inv_freq"):
        tensors[prefix + name] = torch.ones(2)
    fa.save_safetensors(tmp_path / "model.safetensors", tensors)
    assert worst_error(load_layers(tmp_path), record(model)) < LIMIT
    tensors[prefix + "dense.weight_scale"] = torch.ones(2)
    fa.save_safetensors(tmp_path / "model.safetensors", tensors)
    with pytest.raises(fa.UnsupportedError, match="weight_scale"):
        fa.AttentionLayer.load(tmp_path, 0)


def test_shards_that_are_links_as_in_the_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    recording = record(saved(blobs, fields_of("qwen2"), max_shard_size="8KB"))
    snapshot.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../blobs/{number}")
        file.rename(blobs / str(number))
    assert len(list(snapshot.glob("*.safetensors"))) > 4
    index = snapshot / "model.safetensors.index.json"
    for source in (snapshot, str(index), fa.SafetensorsFile(snapshot)):
        layers = [fa.AttentionLayer.load(source, layer=i) for i in range(2)]
        assert worst_error(layers, recording) < LIMIT
    assert fa.AttentionLayer.load(snapshot, 0, dtype="bf16").qkv.dtype == "bf16"
    with pytest.raises(fa.InvalidArgumentError, match="no layer 2"):
        fa.AttentionLayer.load(snapshot, 2)


def test_longrope_never_mixes_its_frequencies_unasked(tmp_path):
    model = saved(tmp_path, {**fields_of("phi3 long"), "original_max_position_embeddings": 20})
    layers, recording = load_layers(tmp_path), record(model)
    assert worst_error(layers, recording[:3]) < LIMIT
    with pytest.raises(fa.InvalidArgumentError, match="grows from 20 to 21"):
        worst_error(layers, recording)
    assert worst_error(layers, recording, tell_lengths=True) < LIMIT

    # A prompt in two parts, and beside a short one, is as it is alone.
    layer, (x, expected) = layers[0], record(model, [30])[0][0]
    cache = cache_for(layer)
    long = cache.add()
    cache.reserve({long: 10})
    layer(x[:10], fa.LayerStep.of(cache, 0, rotary_lengths=[30]))
    cache.reserve({long: 20})
    out = layer(x[10:], fa.LayerStep.of(cache, 0, rotary_lengths=[30]))
    np.testing.assert_allclose(out, expected[10:], atol=1e-4)
    both = layer(np.concatenate([x, x[:5]]), fa.LayerStep(fa.RaggedBatch([0, 30, 35])))
    assert np.array_equal(both, np.concatenate([layer(x), layer(x[:5])]))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    saved(folder, fields_of("llama"))
    return folder


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"model_type": "deepseek_v3"}, "'model_type' is 'deepseek_v3'"),
        ({"model_type": "llava", "text_config": {"model_type": "t5"}}, "text_config.model_type"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "'mrope'"),
        ({"rope_scaling": {**YARN, "mrope_section": [1, 2]}}, "rope_scaling.mrope_section"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5}}, "merge"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"attn_logit_softcapping": 30}, "attn_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        ({"model_type": "olmo", "clip_qkv": 8}, "clip_qkv"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "cohere", "use_qk_norm": True}, "use_qk_norm"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(llama, fields, words):
    write_config(llama, fields_of("llama") | fields)
    with pytest.raises(fa.UnsupportedError, match=words):
        fa.AttentionLayer.load(llama, 0)
    if "quantization_config" not in fields:
        with pytest.raises(fa.UnsupportedError, match=words):
            fa.AttentionLayer.load(llama, "model.layers.0.self_attn.", fa.LayerConfig(**PLAIN))


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"attention_bias": True}, "calls for a bias"),
        ({"model_type": "qwen3", "head_dim": 12}, "calls for a q_norm"),
        ({"num_attention_heads": "4"}, "'num_attention_heads' is '4', but must be a number"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 2**31 - 2}, "head_dim"),
        ({"rope_scaling": {"type": "linear"}}, "'rope_scaling.factor' is left out"),
        ({"layer_types": ["full_attention"]}, "a list of 2"),
        (LONGROPE | {"partial_rotary_factor": 1}, "a list of 6 numbers"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(llama, fields, words):
    write_config(llama, fields_of("llama") | fields)
    with pytest.raises(fa.Error, match=words):
        fa.AttentionLayer.load(llama, 0)


def test_fields_that_leave_attention_alone(llama):
    harmless = {
        "unsloth_version": "1",
        "attention_dropout": 0.1,
        "rope_interleaved": False,
        "sliding_window": None,
        "quantization_config": {"quant_method": "mxfp4"},
        "my_attention_note": "text",
    }
    write_config(llama, fields_of("llama") | harmless)
    layer = fa.AttentionLayer.load(llama, 0, ignore_fields=["my_attention_note"])
    assert (layer.config.kv_heads, layer.config.qk_dim, layer.window) == (2, 12, None)

    cache = fa.KvCache([fa.LayerGroup([0], 4, window=3)], kv_heads=2, qk_dim=12)
    cache.reserve({cache.add(): 4})
    with pytest.raises(fa.InvalidArgumentError, match="window shows 3 keys"):
        layer(np.ones((4, 48), np.float32), fa.LayerStep.of(cache, 0))


PLAIN = {
    "heads": 4,
    "kv_heads": 2,
    "qk_dim": 12,
    "rotary": fa.Rotary(fa.rotary_frequencies(12)),
    "mask_mod": fa.masks.causal(),
}
WIDE = {"qk_dim": 16, "rotary": fa.Rotary(fa.rotary_frequencies(16))}


@pytest.mark.parametrize(
    "name, config, words",
    [
        ("llama", {"rotary": None}, "a rotary embedding"),
        ("llama", {"mask_mod": None}, "the mask"),
        ("llama", {"mask_mod": fa.masks.sliding_window(4096)}, "the mask"),
        ("llama", {"scale": 1.0}, "the scale"),
        ("llama", {"heads": 8, "kv_heads": 4, "qk_dim": 6, "rotary": None}, "4/2 heads of 12"),
        ("llama llama3", {}, "other rotary frequencies"),
        ("llama dynamic", {}, "depend on the length"),
        ("phi3", {}, "sliding_window of 5"),
        ("phi3 long", {"rotary": fa.Rotary(fa.rotary_frequencies(6))}, "rotary frequencies"),
        ("gemma2 cap", {**WIDE, "scale": 1 / 16}, "score mod"),
        ("gemma3_text linear", {**WIDE, "norm": fa.RmsNorm(1e-6, True)}, "rotary frequencies"),
        ("gemma4_text", WIDE, "norm of V"),
        ("llama4_text", WIDE, "norm of Q and K"),
        ("gpt_neox", {"kv_heads": 4}, "alternate"),
    ],
)
def test_a_config_of_ones_own_must_agree_with_the_checkpoints(name, config, words, tmp_path):
    saved(tmp_path, fields_of(name))
    prefix, names = "model.layers.0.self_attn.", {}
    if name == "gpt_neox":
        prefix, names = (
            "gpt_neox.layers.0.attention.",
            {"qkv": "query_key_value", "output": "dense"},
        )
    config = fa.LayerConfig(**PLAIN | config)
    store = fa.Constants()
    store.load(tmp_path / "model.safetensors")
    x = np.ones((9, 48), np.float32)
    for source in (tmp_path / "model.safetensors", store):
        with pytest.raises(fa.InvalidArgumentError, match=words):
            fa.AttentionLayer.load(source, prefix, config, names=names)(x)
        fa.AttentionLayer.load(source, prefix, config, names=names, ignore_config=True)(x)


def test_a_config_that_agrees_still_loads(tmp_path):
    recording = record(saved(tmp_path, fields_of("phi3")))
    in_float32 = fa.Rotary(fa.rotary_frequencies(12).astype(np.float32))
    config = fa.LayerConfig(**PLAIN | {"rotary": in_float32})
    # The window may be the mask's, in any words, or the cache group's.
    for mask in ("(kv <= q) & (kv > q - 5)", "q >= kv"):
        own = dataclasses.replace(config, mask_mod=mask)
        layers = [
            fa.AttentionLayer.load(tmp_path, f"model.layers.{i}.self_attn.", own) for i in range(2)
        ]
        assert worst_error(layers, recording) < LIMIT
    loaded = fa.AttentionLayer.load(tmp_path, 0)
    fa.AttentionLayer.load(tmp_path, "model.layers.0.self_attn.", loaded.config)
    x, expected = recording[0][0]
    unwindowed = loaded.with_config(config)(x)
    np.testing.assert_allclose(unwindowed[:5], expected[:5], atol=1e-4)
    assert np.abs(unwindowed[5:] - expected[5:]).max() > 1e-3


def test_smollm2():
    folder = needs.model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    layers = load_layers(folder)
    assert len(layers) == 30
    assert worst_error(layers, record(model, (40, 1, 1))) < LIMIT
