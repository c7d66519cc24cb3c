"""Tiny random models of each kind inside vLLM, against transformers. Both compute in float32."""

import contextlib
import functools
import multiprocessing
import os

import numpy as np
import pytest
import torch
import transformers
from servers import MODEL

os.environ.setdefault("FLEXATTN_VLLM", "1")  # With 0, it shows how stock does.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm
from vllm.config import PoolerConfig

import flexattn

SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 32}
# As the real DeepSeek models have. With plain rotation, stock vLLM is far from transformers too.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 128, "beta_fast": 32.0, "beta_slow": 1.0}
DECODERS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 24, "attn_logit_softcapping": 0.5},
    "bloom": {key: SMALL[key] for key in SMALL if key != "intermediate_size"},
    "gpt_oss": GROUPED | {"sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SMALL
    | {"num_key_value_heads": 4, "q_lora_rank": 64, "first_k_dense_replace": 2}
    | {"rope_parameters": YARN},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 32, "intermediate_size_mlp": 128, "moe_layers": []}
    | {"interleave_moe_layer_step": 0},
}
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(3, 256, count).tolist() for count in (1, 17, 70, 200)]
PROMPTS += [PROMPTS[3][:150] + PROMPTS[1], PROMPTS[1] * 4]


def forked(test):
    """An engine leaves state behind in its process."""

    @functools.wraps(test)
    def run(**arguments):
        child = multiprocessing.get_context("fork").Process(target=test, kwargs=arguments)
        child.start()
        child.join()
        assert child.exitcode == 0

    return run


def saved(folder, kind, family, fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **fields)
    model = kind.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


@contextlib.contextmanager
def engine(model, **options):
    defaults = {"max_model_len": 256, "block_size": 32, "skip_tokenizer_init": True}
    llm = vllm.LLM(
        str(model), dtype="float32", max_num_seqs=4, enforce_eager=True, **defaults | options
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def check_generation(llm, model, inputs=lambda length: {}):
    sampling = vllm.SamplingParams(max_tokens=24, temperature=0, logprobs=3, ignore_eos=True)
    answers = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = prompt + list(answer.outputs[0].token_ids[:-1])
        with torch.no_grad():
            logits = model(torch.tensor([ids]), **inputs(len(ids))).logits[0, len(prompt) - 1 :]
        for exact, found in zip(logits.log_softmax(-1), answer.outputs[0].logprobs, strict=True):
            for token, entry in found.items():
                assert entry.logprob == pytest.approx(exact[token].item(), abs=2e-3)
    return answers


@pytest.mark.parametrize("family", DECODERS)
@forked
def test_a_decoder_in_chunks_with_cached_prefixes(tmp_path, family):
    model = saved(tmp_path, transformers.AutoModelForCausalLM, family, DECODERS[family])
    with engine(tmp_path, max_num_batched_tokens=48) as llm:
        answers = check_generation(llm, model)
    # vLLM turns both off for latent attention, unless the CPU has AMX.
    assert family != "llama" or answers[4].num_cached_tokens > 0


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@forked
def test_speculative_decoding(tmp_path, family):
    model = saved(tmp_path, transformers.AutoModelForCausalLM, family, DECODERS[family])
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    drafts["prompt_lookup_max"] = 3
    with engine(tmp_path, speculative_config=drafts, disable_log_stats=False) as llm:
        check_generation(llm, model)
        assert any(m.name == "vllm:spec_decode_num_drafts" and m.value for m in llm.get_metrics())


@pytest.mark.parametrize(
    ("family", "more"),
    [("bert", {}), ("modernbert", {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2})],
)
@forked
def test_an_encoder(tmp_path, family, more):
    model = saved(tmp_path, transformers.AutoModel, family, SMALL | more)
    pooling = PoolerConfig(seq_pooling_type="MEAN")
    words = {"tokenizer": MODEL, "skip_tokenizer_init": False}  # It insists on having one.
    with engine(tmp_path, runner="pooling", pooler_config=pooling, **words) as llm:
        answers = llm.embed([{"prompt_token_ids": ids} for ids in PROMPTS])
    for ids, answer in zip(PROMPTS, answers, strict=True):
        with torch.no_grad():
            exact = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(answer.outputs.embedding, exact / exact.norm(), atol=1e-4)


@forked
def test_cross_attention():
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    sound = np.sin(np.arange(32000) ** 1.3 / 200, dtype=np.float32)
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    sampling = vllm.SamplingParams(max_tokens=4, temperature=0, logprobs=1, ignore_eos=True)
    asked = {"prompt": prompt, "multi_modal_data": {"audio": (sound, 16000)}}
    with engine(name, skip_tokenizer_init=False, max_num_batched_tokens=2048) as llm:
        (answer,) = llm.generate(asked, sampling)
    tokens, found = answer.outputs[0].token_ids, answer.outputs[0].logprobs
    ids = torch.tensor([[*answer.prompt_token_ids, *tokens[:-1]]])
    with torch.no_grad():
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        exact = model(features, decoder_input_ids=ids).logits[0, -4:].log_softmax(-1)
    for row, token, entry in zip(exact, tokens, found, strict=True):
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=1e-2)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("deepseek_v3", 1), ("llama", 2)])
@forked
def test_a_users_mods(tmp_path, monkeypatch, family, ranks):
    monkeypatch.setenv("FLEXATTN_SCORE_MOD", "score - 0.05 * h * (q - kv)")
    monkeypatch.setenv("FLEXATTN_MASK_MOD", "(kv < 4) | (q - kv < 40)")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")

    def bias(length):
        h, q, kv = map(torch.from_numpy, np.indices((4, length, length)))
        visible = (q >= kv) & ((kv < 4) | (q - kv < 40))
        return {"attention_mask": torch.where(visible, -0.05 * h * (q - kv), -torch.inf)[None]}

    model = saved(tmp_path, transformers.AutoModelForCausalLM, family, DECODERS[family])
    with engine(tmp_path, max_num_batched_tokens=48, tensor_parallel_size=ranks) as llm:
        check_generation(llm, model, bias)


@forked
def test_positions_are_refused_where_vllm_renumbers_them(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXATTN_MASK_MOD", "kv != 3")
    saved(tmp_path, transformers.AutoModelForCausalLM, "llama4_text", DECODERS["llama4_text"])
    with pytest.raises(flexattn.UnsupportedError, match="reads kv, but Chunked"), engine(tmp_path):
        pass


@forked
def test_a_model_with_its_own_kernels_is_refused(tmp_path):
    config = transformers.AutoConfig.for_model(
        "deepseek_v4", architectures=["DeepseekV4ForCausalLM"]
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(flexattn.UnsupportedError, match="kernels of its own"), engine(tmp_path):
        pass
