"""Tiny random checkpoints, and what the transformers library's attention modules make of them."""

import json

import numpy as np
import torch
import transformers

import flexattn as fa

# All else is left to each family's defaults.
TINY = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 8,
    "vocab_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STEPS = (13, 6, 1, 1, 1)


def write_config(folder, fields):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))


def random_model(folder, fields, kind=transformers.AutoModelForCausalLM):
    """The model that transformers makes of `fields` as a config.json."""
    write_config(folder, fields)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if "attn." in name or "attention." in name:
            # Large enough that the scores, and so every option, matter.
            parameter.data.normal_(std=0.25 if parameter.dim() == 2 else 0.7)
    return model


def record(model, steps=STEPS):
    """For each step through the model's cache, each attention module's input and output."""
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4 returns it with its head.
    modules = [getattr(layer, "self_attn", None) or layer.attention for layer in decoder.layers]
    generator = torch.Generator().manual_seed(1)
    recording = []

    def keep(module, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        recording[-1].append((x[0].numpy().copy(), output[0][0].numpy().copy()))

    hooks = [module.register_forward_hook(keep, with_kwargs=True) for module in modules]
    cache = transformers.DynamicCache(config=decoder.config)
    with torch.no_grad():
        for tokens in steps:
            recording.append([])
            ids = torch.randint(3, 32, (1, tokens), generator=generator)
            decoder(input_ids=ids, cache=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    return recording


def load_layers(folder):
    return [fa.AttentionLayer.load(folder, i) for i in range(fa.AttentionLayer.count(folder))]


def cache_for(layer, dtype="f32"):
    group = fa.LayerGroup([0], pages=64, window=layer.window)
    config = layer.config
    return fa.KvCache(
        [group], kv_heads=config.kv_heads, qk_dim=config.qk_dim, dtype=dtype, page_size=4
    )


def worst_error(layers, recording, tell_lengths=False):
    """The largest relative L2 error of any layer in any step."""
    caches = {i: cache_for(layer) for i, layer in enumerate(layers) if layer.kv_source is None}
    sequences = {i: cache.add() for i, cache in caches.items()}
    errors, length = [], 0
    for step in recording:
        length += len(step[0][0])
        for i, cache in caches.items():
            cache.reserve({sequences[i]: len(step[0][0])})
        for i, (layer, (x, expected)) in enumerate(zip(layers, step, strict=True)):
            cache = caches[i if layer.kv_source is None else layer.kv_source]
            lengths = [length] if tell_lengths else None
            out = layer(x, fa.LayerStep.of(cache, 0, rotary_lengths=lengths))
            errors.append(np.linalg.norm(out - expected) / np.linalg.norm(expected))
    return np.max(errors)
