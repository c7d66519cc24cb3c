"""The two registered functions, called directly and compared with float64."""

import copy
import importlib
import math
import pickle
import sys

import needs
import pytest
from manual import ROOT

import flexattn as fa

torch = needs.package("torch")
transformers = needs.package("transformers")
masking = transformers.masking_utils
needs.package("flexattn.transformers")

from flexattn.torch import create_block_mask, scaled_dot_product_attention  # noqa: E402
from flexattn.transformers import _mask, attention_forward, make_mask  # noqa: E402

MODULE = torch.nn.Module()
ROWS, COLUMNS = torch.arange(5)[:, None], torch.arange(9)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


Q, K, V = random(2, 4, 5, 8), random(2, 2, 9, 8), random(2, 2, 9, 6)


def reference(visible, bias=0, softcap=None, sinks=None, q=Q, k=K, v=V):
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT / math.sqrt(8)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    weights = (scores + bias).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    out = (weights / total).nan_to_num() @ v.double().repeat_interleave(2, 1)
    return out.transpose(1, 2).float()


@pytest.fixture(params=["plan", "operator"])
def attend(request):
    def run(mask, q=Q, k=K, v=V, module=MODULE, **options):
        q = q.clone().requires_grad_(request.param == "operator")
        out, weights = attention_forward(module, q, k, v, mask, **options)
        assert weights is None
        assert out.is_contiguous()
        assert out.requires_grad == q.requires_grad
        return out

    return run


def test_a_mask_is_a_snapshot(attend):
    offset, groups = torch.tensor(14), torch.arange(19) % 2
    padding = torch.ones(2, 19, dtype=torch.bool)
    padding[1, 12] = False
    visible = (ROWS + 4 >= COLUMNS) & (ROWS % 2 == COLUMNS % 2) & padding[:, None, None, 10:]
    mask = make_mask(
        2, 5, 9, offset, 10, lambda b, h, q, kv: (q >= kv) & (groups[q] == groups[kv]), padding
    )
    for tensor in (offset, groups, padding):
        tensor.zero_()
    torch.testing.assert_close(attend(mask), reference(visible))
    with pytest.raises(fa.UnsupportedError, match="has changed"):
        mask + 1


@pytest.mark.parametrize("padding", [None, torch.ones(2, 7), torch.arange(7).expand(2, 7) > 0])
def test_free_slots_of_a_static_cache_are_not_read(attend, padding):
    k, v = K.clone(), V.clone()
    k[:, :, 7:] = v[:, :, 7:] = math.nan
    visible = ROWS + 2 >= COLUMNS
    if padding is not None:
        visible[:, 0] = bool(padding[0, 0])
    mask = make_mask(2, 5, 9, 2, attention_mask=padding)
    torch.testing.assert_close(attend(mask, k=k, v=v), reference(visible))


def test_keys_after_the_last_query_count_if_the_mask_shows_them(attend):
    mask = make_mask(2, 5, 9, mask_function=lambda b, h, q, kv: (q >= kv) | (kv == 8))
    torch.testing.assert_close(attend(mask), reference((ROWS >= COLUMNS) | (COLUMNS == 8)))
    everything = masking.bidirectional_mask_function
    mask = make_mask(2, 5, 9, mask_function=everything, attention_mask=torch.ones(2, 7))
    torch.testing.assert_close(attend(mask), reference(COLUMNS < 7))


def test_layers_share_a_trace_but_not_their_scale_or_sinks(attend, monkeypatch):
    mask = make_mask(2, 5, 9, 4)
    monkeypatch.setattr(_mask, "trace_mod", None)
    visible, sinks = ROWS + 4 >= COLUMNS, random(4)
    torch.testing.assert_close(attend(mask, s_aux=sinks), reference(visible, sinks=sinks))
    torch.testing.assert_close(attend(mask, scaling=8**-0.5 * 2), reference(visible, q=Q * 2))
    torch.testing.assert_close(attend(mask, softcap=0.7), reference(visible, softcap=0.7))
    torch.testing.assert_close(attend(mask), reference(visible))
    assert mask.dense is None


def test_a_mask_of_a_million_tokens_has_no_values():
    mask = make_mask(1, 1 << 20, 1 << 20)
    assert mask.contiguous().to("cpu") is mask
    assert mask.shape == (1, 1, 1 << 20, 1 << 20)
    assert mask.dense is None


def test_edits_of_a_mask_count(attend):
    mask = make_mask(2, 5, 9, 4)
    mask[:, :, :, 1] = -math.inf
    torch.testing.assert_close(attend(mask), reference((ROWS + 4 >= COLUMNS) & (COLUMNS != 1)))


@pytest.mark.parametrize("shape", [(2, 1, 5, 9), (1, 4, 5, 9), (2, 1, 1, 9), (2, 1, 5, 12), (5, 9)])
@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo(torch.float32).min])
def test_tensor_masks(attend, shape, hidden):
    visible = random(*shape) > 0
    visible[..., 0] = True
    mask = visible if hidden is None else torch.where(visible, 0.0, hidden)
    bias, sinks = random(1, 4, 5, 9), random(4)
    actual = attend(mask, is_causal=True, position_bias=bias, softcap=2.0, s_aux=sinks)
    torch.testing.assert_close(actual, reference(visible[..., :9], bias, 2.0, sinks))


def test_a_block_mask(attend):
    mask = create_block_mask(lambda b, h, q, kv: q + b >= kv, 2, None, 5, 9, "cpu")
    bias, visible = random(1, 4, 5, 9), torch.stack([ROWS >= COLUMNS, ROWS + 1 >= COLUMNS])
    actual = attend(mask, position_bias=bias, softcap=2.0)
    torch.testing.assert_close(actual, reference(visible[:, None], bias, 2.0))


def test_no_mask(attend):
    causal, one = torch.nn.Module(), Q[:, :, :1]
    causal.is_causal = True
    for options, visible in [
        ({}, True),
        ({"module": causal}, ROWS >= COLUMNS),
        ({"module": causal, "is_causal": False}, True),
        ({"is_causal": True, "q": one}, True),
        ({"is_causal": True, "q": one, "sliding_window": 3}, COLUMNS >= 6),
        ({"is_causal": True, "sliding_window": 2}, (ROWS >= COLUMNS) & (ROWS - COLUMNS < 2)),
        ({"sliding_window": 2}, (ROWS + 4 - COLUMNS).abs() < 2),
    ]:
        expected = reference(visible, q=options.get("q", Q))
        torch.testing.assert_close(attend(None, **options), expected)


def test_packed_sequences_end_at_their_last_key(attend):
    q, k, v = Q[:1], K[:1], V[:1]
    starts = {"cu_seq_lens_q": torch.tensor([0, 1, 4]), "cu_seq_lens_k": torch.tensor([0, 3, 8])}
    first, last = torch.tensor([[0, 3, 3, 3, 9], [2, 5, 6, 7, 0]])[:, :, None]
    expected = reference((first <= COLUMNS) & (last >= COLUMNS), q=q, k=k, v=v)
    torch.testing.assert_close(attend(None, q, k, v, is_causal=True, **starts), expected)


def test_autocast(attend):
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(make_mask(2, 5, 9, 4), v=V.bfloat16())
    assert out.dtype is torch.bfloat16
    torch.testing.assert_close(out.float(), reference(ROWS + 4 >= COLUMNS), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (None, {"dropout": -0.1}, "probability, but is -0.1"),
        (None, {"indices": torch.zeros(1)}, "`indices`"),
        (None, {"head_mask": torch.zeros(1)}, "`head_mask`"),
        (None, {"cu_seq_lens_q": torch.tensor([0, 5])}, "not tensors"),
        (None, dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], COLUMNS), "batch of 1"),
        (torch.ones(2, 1, 5, 8), {}, r"\[2, 1, 5, 8\] does not broadcast"),
        (torch.ones(2, 1, 5, 9, dtype=torch.int64), {}, "boolean or a float"),
    ],
)
def test_refusals(mask, options, message):
    with pytest.raises(fa.Error, match=message):
        attention_forward(MODULE, Q, K, V, mask, **options)


def test_an_argument_of_the_models_eager_attention_is_never_ignored(monkeypatch):
    class Novel(torch.nn.Module):
        pass

    def eager(module, query, key, value, attention_mask, gate=None, **kwargs):
        raise AssertionError

    monkeypatch.setattr(sys.modules[__name__], "eager_attention_forward", eager, raising=False)
    out, _ = attention_forward(Novel(), Q, K, V, None, gate=None, labels=COLUMNS)
    torch.testing.assert_close(out, reference(True))
    with pytest.raises(fa.UnsupportedError, match="Novel passes `gate`"):
        attention_forward(Novel(), Q, K, V, None, gate=COLUMNS)


def test_a_query_batch_of_one_broadcasts(attend):
    visible = random(2, 1, 5, 9) > -1
    torch.testing.assert_close(attend(None, q=Q[:1]), reference(True, q=Q[:1]))
    torch.testing.assert_close(attend(visible, q=Q[:1]), reference(visible, q=Q[:1]))
    torch.testing.assert_close(
        attend(make_mask(1, 5, 9), q=Q[:1]), reference(ROWS >= COLUMNS, q=Q[:1])
    )


@pytest.mark.parametrize("bounds", [[1, 5], [0, 4, 3], [0, 6]])
def test_boundaries_that_do_not_fit_are_refused(bounds):
    starts = {"cu_seq_lens_q": torch.tensor(bounds), "cu_seq_lens_k": torch.tensor(bounds)}
    with pytest.raises(fa.InvalidArgumentError, match="cu_seq_lens_q must ascend from 0"):
        attention_forward(MODULE, Q[:1], K[:1], V[:1], None, **starts)


USES_OF_A_MASK = {
    "comparison": lambda mask: mask == 0,
    "slice": lambda mask: mask[:, 0, 1:],
    "list": lambda mask: torch.tensor(mask.tolist()),
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "array": lambda mask: torch.from_numpy(mask.__array__()),
    "dlpack": torch.from_dlpack,
    "deepcopy": copy.deepcopy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "in place": lambda mask: (mask.clamp_(min=-3), mask + 0)[1],
    "new shape": lambda mask: (mask.squeeze_(1), mask.new_ones(mask.shape) * mask)[1],
    "sdpa": lambda mask: scaled_dot_product_attention(Q, Q, Q, mask),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("use", USES_OF_A_MASK)
def test_a_model_computes_with_the_mask_that_eager_attention_has(use, inference):
    results = []
    for name in ("flexattn", "eager"):
        config = transformers.PreTrainedConfig(attn_implementation=name)
        with torch.inference_mode(inference):
            mask = masking.create_causal_mask(
                config, random(2, 5, 1), None, None, and_mask_function=lambda b, h, q, kv: kv != 1
            )
            results.append(USES_OF_A_MASK[use](mask))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_mask_of_a_compiled_graph_is_not_just_unequal():
    with pytest.raises(fa.UnsupportedError, match="computes with its attention mask"):
        _ = _mask.GraphMask(None, (1, 1, 5, 9)) == 0


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "5.23.1", "5.28.0.dev0"])
def test_another_version_is_refused_before_anything_is_changed(version, monkeypatch):
    manager = transformers.generation.continuous_batching.ContinuousBatchingManager
    before = dict(vars(manager))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    for name in ("flexattn.transformers", "flexattn.transformers._version"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=rf"5\.24 to 5\.27, but {version}"):
        importlib.import_module("flexattn.transformers")
    assert vars(manager) == before
    assert "transformers>=5.24,<5.28" in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("kind", ["none", "function", "tensor", "blocks"])
def test_dropout_with_each_kind_of_mask(attend, kind):
    visible = ROWS + 4 >= COLUMNS if kind != "none" else torch.tensor(True)
    mask = {
        "function": make_mask(2, 5, 9, 4),
        "tensor": visible,
        "blocks": create_block_mask(lambda b, h, q, kv: q + 4 >= kv, None, None, 5, 9, "cpu"),
    }.get(kind)
    identity = torch.eye(9).expand(2, 2, 9, 9)
    torch.manual_seed(0)
    kept = attend(None, v=identity, dropout=0.5) != 0
    assert 0.4 < kept.float().mean() < 0.6
    torch.manual_seed(0)
    actual = attend(mask, v=identity, dropout=0.5)
    torch.testing.assert_close(actual, reference(visible, v=identity) * kept * 2)
