"""Tiny random models against their own eager attention, with every kind of cache."""

import functools
import warnings

import needs
import pytest
from tiny_models import BASE_SIZES, torch, transformers

from flexattn.transformers import _cache, _mask, _paged, _selection

SIZES = {
    **BASE_SIZES,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    # Large weights make attention sharp, so that a wrong mask shows.
    "initializer_range": 0.3,
}
HYBRID = {
    "head_dim": 16,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {**HYBRID, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**HYBRID, "query_pre_attn_scalar": 4},
    "gpt_oss": {**HYBRID, "num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
    },
}
OTHERS = {
    "deepseek_v32": {
        **MODELS["deepseek_v3"],
        "index_topk": 5,
        "index_head_dim": 16,
        "index_n_heads": 8,
    },
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 5, "moe_layers": []},
    "doge": {},  # Computes with its mask.
    "diffllama": {},  # Rearranges the values that the cache returns.
}
IDS = torch.randint(1, 97, (3, 20), generator=torch.Generator().manual_seed(0))
LEFT = torch.arange(20) >= torch.tensor([0, 3, 11])[:, None]


@functools.cache
def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | (MODELS | OTHERS)[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def both_ways(model, run):
    """The results with flexattn and with eager attention."""
    results = []
    for name in ("flexattn", "eager"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        with torch.no_grad():
            results.append(run())
    return results


def assert_same(model, run):
    torch.testing.assert_close(*both_ways(model, run), rtol=1e-4, atol=1e-4)


def in_chunks(model, forward, cache, padding, ends):
    parts = []
    for begin, end in zip([0, *ends], ends, strict=False):
        seen = None if padding is None else padding[:, :end]
        parts.append(forward(IDS[:, begin:end], seen, cache=cache, use_cache=True).logits)
    logits = torch.cat(parts, 1)
    return logits if padding is None else logits[padding]


def new_cache(model, static):
    if static:
        return transformers.StaticCache(config=model.config, max_cache_len=150)
    return transformers.DynamicCache(config=model.config)


@pytest.fixture(autouse=True)
def small_caches_append_too(monkeypatch):
    monkeypatch.setattr(_cache, "_LEAST_APPENDED_TO", 0)


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.setattr(_mask, "_dense", lambda *_, **__: pytest.fail("a dense mask was built"))


@pytest.mark.parametrize("padding", [None, LEFT, LEFT.flip(1)], ids=["full", "left", "right"])
@pytest.mark.parametrize("static", [True, False], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", [*MODELS, "llama4_text"])
def test_prefill_in_two_chunks_then_decode(kind, static, padding, no_dense_mask):
    model = tiny(kind)
    for ends in ([4, 18, 19, 20], [9, 20]):
        assert_same(
            model, lambda e=ends: in_chunks(model, model, new_cache(model, static), padding, e)
        )


@pytest.mark.parametrize("padding", [None, LEFT], ids=["full", "left"])
def test_a_model_that_selects_its_keys(padding, monkeypatch):
    model = tiny("deepseek_v32")
    monkeypatch.setattr(_selection, "as_bias", lambda *_: pytest.fail("all keys were read"))
    assert_same(
        model, lambda: in_chunks(model, model, new_cache(model, False), padding, [18, 19, 20])
    )


def test_gradients_of_a_model_that_selects_its_keys():
    model = tiny("deepseek_v32")

    @torch.enable_grad()
    def gradient():
        return torch.autograd.grad(model(IDS, labels=IDS).loss, model.get_input_embeddings().weight)

    assert_same(model, gradient)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
def test_generate(kind, cache, no_dense_mask):
    model = tiny(kind)
    options = {"max_new_tokens": 6, "cache_implementation": cache, "num_beams": 2}
    assert_same(model, lambda: model.generate(IDS, attention_mask=LEFT.long(), **options))


def test_a_model_that_computes_with_its_mask():
    model = tiny("doge")
    assert_same(model, lambda: model(IDS, LEFT).logits[LEFT])
    model.set_attn_implementation("flexattn")
    with pytest.raises(RuntimeError, match="computes with its attention mask"):
        torch.compile(model.forward, fullgraph=True, backend="eager")(IDS, LEFT)


@pytest.mark.parametrize("by", ["positions", "lengths"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_packed_sequences_stay_apart(kind, by, no_dense_mask):
    model, parts = tiny(kind), IDS[:1].split([9, 1, 10], 1)
    _, expected = both_ways(model, lambda: torch.cat([model(x).logits for x in parts], 1))
    options = {"position_ids": torch.cat([torch.arange(x.shape[1]) for x in parts])[None]}
    if by == "lengths":  # With a cache, transformers does not look at the positions.
        options["cu_seq_lens_q"] = options["cu_seq_lens_k"] = torch.tensor([0, 9, 10, 20])
    model.set_attn_implementation("flexattn")
    actual = model(IDS[:1], use_cache=by == "lengths", **options).logits
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [*MODELS, "doge"])
def test_gradients(kind):
    model = tiny(kind)

    @torch.enable_grad()
    def gradients():
        loss = torch.nn.functional.cross_entropy(model(IDS, LEFT).logits[LEFT], IDS.flip(1)[LEFT])
        return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    assert_same(model, gradients)


def test_position_bias_and_cross_attention(no_dense_mask):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=2, decoder_start_token_id=0
    )
    right, results = LEFT.flip(1).long(), []
    for name in ("flexattn", "eager"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=name)
        model.eval()
        assert model.decoder.config._attn_implementation == name
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        results.append(
            [
                model(IDS, right, decoder_input_ids=IDS[:, :7]).logits,
                model.generate(IDS, attention_mask=right, **options).logits,
            ]
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("masks", ["inside", "outside"])
def test_compiled_in_one_graph(masks):
    model = tiny("gemma2")
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")

    def run():
        cache = new_cache(model, True)
        model(IDS[:, :17], LEFT[:, :17], cache=cache)
        forward = compiled if model.config._attn_implementation == "flexattn" else model
        logits = []
        for at in range(17, 20):
            mask = torch.nn.functional.pad(LEFT[:, : at + 1], (0, 149 - at))
            if masks == "outside":  # As `generate` does.
                embeds = torch.empty(3, 1, 0)
                mask = transformers.masking_utils.create_masks_for_generate(
                    model.config, embeds, mask, cache
                )
            logits.append(forward(IDS[:, at : at + 1].clone(), mask, cache=cache).logits)
        return logits

    assert_same(model, run)


@pytest.mark.filterwarnings("ignore:The `paged.` prefix")
@pytest.mark.parametrize("kind", [*MODELS, "diffllama"])
def test_continuous_batching_matches_generate(kind, monkeypatch):
    needs.package("psutil")
    model = tiny(kind)
    prompts = [IDS[0].tolist(), IDS[1, :3].tolist(), IDS[2, :11].tolist(), IDS[0, :17].tolist()]
    model.set_attn_implementation("eager")
    expected = [
        model.generate(torch.tensor([x]), max_new_tokens=8)[0, len(x) :].tolist() for x in prompts
    ]

    in_place, attend = set(), _paged.attend

    def watch(call, layer, *starts):
        if layer.slots is not None:
            in_place.add(layer.number)
        return attend(call, layer, *starts)

    monkeypatch.setattr(_paged, "attend", watch)
    model.set_attn_implementation("paged|flexattn")
    # Steps of 13 tokens split the prompts, and mix them with decoding.
    batching = transformers.ContinuousBatchingConfig(
        page_size=4, num_blocks=64, max_batch_tokens=13
    )
    generation = transformers.GenerationConfig(max_new_tokens=8, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert in_place == (set() if kind in ("deepseek_v3", "diffllama") else {0, 1})


TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}


def flattened(*samples):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": ids} for ids in samples])


@pytest.mark.parametrize("words", [2, 9])  # With 2, there are as many tokens as the tower has.
def test_the_boundaries_of_text_do_not_cut_an_image(words):
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=12, patch_size=4, **TOWER),
        text_config=transformers.LlamaConfig(**SIZES),
        image_token_index=96,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    batch, image = flattened(list(range(1, words)), [96] * 9), torch.randn(1, 3, 12, 12)
    assert_same(model, lambda: model(**batch, pixel_values=image, use_cache=False).logits)


def test_the_boundaries_of_text_do_not_cut_cross_attention():
    torch.manual_seed(0)
    config = transformers.BertConfig(is_decoder=True, add_cross_attention=True, **TOWER)
    model, batch = transformers.BertModel(config).eval(), flattened([1, 2, 3], [4, 5])
    starts = {key: batch[key] for key in ("cu_seq_lens_q", "cu_seq_lens_k")}
    visible = torch.block_diag(torch.ones(3, 3), torch.ones(2, 2)).tril().log()[None, None]
    states = torch.randn(1, 5, 32)
    assert_same(
        model,
        lambda: model(batch["input_ids"], visible, encoder_hidden_states=states, **starts)[0],
    )


def test_packed_sequences_stay_apart_in_an_encoder():
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**TOWER)).eval()
    samples = [1, 2, 3], [4, 5]
    _, expected = both_ways(model, lambda: [model(torch.tensor([x]))[0] for x in samples])
    model.set_attn_implementation("flexattn")
    actual = model(**flattened(*samples))[0]
    torch.testing.assert_close(actual, torch.cat(expected, 1), rtol=1e-4, atol=1e-4)


def test_learned_queries_serve_several_windows():
    torch.manual_seed(0)
    config = transformers.Blip2QFormerConfig(encoder_hidden_size=32, **TOWER)
    model = transformers.Blip2QFormerModel(config).eval()
    queries, windows = torch.randn(1, 3, 32), torch.randn(3, 15, 32)
    assert_same(model, lambda: model(queries, encoder_hidden_states=windows)[0])


def test_attention_weights_are_missing_as_with_sdpa():
    model = tiny("llama")
    model.set_attn_implementation("sdpa")
    expected = model(IDS, output_attentions=True).attentions
    model.set_attn_implementation("flexattn")
    with pytest.warns(UserWarning, match="never forms the attention weights"):
        assert model(IDS, output_attentions=True).attentions == expected


def test_a_model_that_never_calls_flexattn_says_so():
    make, config = transformers.AutoModel.from_config, transformers.MPNetConfig(**SIZES)
    with pytest.warns(UserWarning, match="mpnet models .* will never call flexattn"):
        make(config, attn_implementation="flexattn")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        make(config, attn_implementation="eager")
        make(transformers.BertConfig(**SIZES), attn_implementation="flexattn")
