"""Pretrained models in f32 give SDPA's logits and greedy tokens."""

import runpy
import sys

import manual
import needs
import pytest

torch = needs.package("torch")
transformers = needs.package("transformers")
needs.package("flexattn.transformers")

TEXTS = ["The capital of France is", "One, two, three, four, five, six,"]


def load(kind, name):
    folder = needs.model(name)
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="flexattn")
    assert model.config._attn_implementation == "flexattn"
    return model, folder


def assert_same_as_sdpa(model, run, monkeypatch):
    with torch.no_grad():
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
            actual = run()
        model.set_attn_implementation("sdpa")
        torch.testing.assert_close(actual, run(), rtol=1e-5, atol=3e-4)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name, monkeypatch):
    model, folder = load(transformers.AutoModelForCausalLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    left, right = (
        tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
        for side in ("left", "right")
    )
    assert not left.attention_mask.all()
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": tokenizer.pad_token_id,
    }

    def run():
        padded = model.generate(**left, **options)
        alone = tokenizer(TEXTS[:1], return_tensors="pt")
        static = model.generate(**alone, cache_implementation="static", **options)
        logits = model(**right).logits[right.attention_mask.bool()]
        return logits, padded.logits, padded.sequences, static.logits, static.sequences

    assert_same_as_sdpa(model, run, monkeypatch)


def test_bert(monkeypatch):
    kind = transformers.AutoModelForSequenceClassification
    model, folder = load(kind, "cross-encoder/ms-marco-MiniLM-L6-v2")
    assert model.config.model_type == "bert"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batches = [tokenizer(x, padding=True, return_tensors="pt") for x in (TEXTS, TEXTS[:1])]

    def run():
        results = [model(**batch, output_hidden_states=True) for batch in batches]
        return [(result.logits, result.hidden_states[-1]) for result in results]

    assert_same_as_sdpa(model, run, monkeypatch)


def test_vit(monkeypatch):
    model, _ = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert_same_as_sdpa(model, lambda: model(image).logits, monkeypatch)


def test_the_manuals_examples():
    needs.package("psutil")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for program in manual.programs_of("docs/transformers.md"):
        names = {}
        exec(program.replace(name, needs.model(name)), names)
        assert "Paris" in names["tokenizer"].decode(names["tokens"][0])
        assert len(names["results"]) == 2


def test_the_sparse_example_with_every_block_is_full_attention(monkeypatch, capsys):
    folder = needs.model("HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = [
        str(manual.ROOT / "README.md"),
        "--model",
        folder,
        "--tokens",
        "192",
        "--blocks",
        "3",
    ]
    monkeypatch.setattr(sys, "argv", ["sparse_attention.py", *arguments])
    with torch.no_grad():
        runpy.run_path(str(manual.ROOT / "examples/sparse_attention.py"), run_name="__main__")
    full, *sparse = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert sparse == pytest.approx([full, full], abs=0.02)


@pytest.mark.full
@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("MaskedLM", "google-bert/bert-base-uncased"),
        ("CausalLM", "openai-community/gpt2"),
        ("Seq2SeqLM", "google-t5/t5-small"),
    ],
)
def test_fine_tuning_with_the_stock_dropout(head, name):
    """The masks differ from SDPA's, so the losses agree only roughly."""
    model, folder = load(getattr(transformers, f"AutoModelFor{head}"), name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.roll(1, 1).masked_fill(batch.attention_mask == 0, -100)
    losses = {}
    for way in ("flexattn", "sdpa"):
        torch.manual_seed(0)
        learner = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation=way)
        optimizer = torch.optim.AdamW(
            learner.parameters(), 3e-4 if "Seq" in head else 5e-5, fused=True
        )
        for _ in range(8):
            learner.train()(**batch, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            losses[way] = learner.eval()(**batch, labels=labels).loss.item()
    with torch.no_grad():
        first = model(**batch, labels=labels).loss.item()
    assert first - losses["flexattn"] > 0.8 * (first - losses["sdpa"]) > 0.2 * first
