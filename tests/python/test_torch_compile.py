"""Calls under torch.compile(fullgraph=True) and torch.export."""

import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch_oracle import (  # noqa: E402
    KV,
    B,
    H,
    Q,
    assert_near,
    causal,
    check,
    mask_mods,
    reference,
    score_mods,
    tensors,
)

from flexattn.torch import (  # noqa: E402
    AuxRequest,
    TraceError,
    and_masks,
    create_block_mask,
    flex_attention,
    scaled_dot_product_attention,
)


@pytest.fixture
def counter():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def test_every_mod(counter):
    q, k, v = tensors()
    scores, masks = score_mods(), mask_mods()

    @torch.compile(backend=counter, fullgraph=True)
    def run(q, k, v):
        made = [create_block_mask(mod, B, H, Q, KV, "cpu", 16) for mod in masks.values()]
        outputs = [flex_attention(q, k, v, mod) for mod in scores.values()]
        return outputs + [flex_attention(q, k, v, block_mask=mask) for mask in made]

    mods = [(mod, None) for mod in scores.values()] + [(None, mod) for mod in masks.values()]
    for out, (score_mod, mask_mod) in zip(run(q, k, v), mods, strict=True):
        check(out, q, k, v, score_mod, mask_mod)


@pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask])
def test_tensors_and_masks_are_inputs(counter, make):
    compiled = torch.compile(flex_attention, backend=counter, fullgraph=True)
    q, k, v = tensors()
    slopes = torch.randn(H)
    score_mod = lambda s, b, h, q, kv: s + slopes[h] * (kv % 5)  # noqa: E731
    for length in (7, 30, 50):
        ids = torch.arange(KV) // length
        mask_mod = lambda b, h, q, kv: ids[q] == ids[kv]  # noqa: B023, E731
        mask = make(mask_mod, None, None, Q, KV, "cpu", 16)
        check(compiled(q, k, v, score_mod, mask), q, k, v, score_mod, mask_mod)
        slopes = slopes.mul_(2) if length == 7 else torch.randn(H)
    assert counter.frame_count == 1


def test_rebound_numbers(counter):
    compiled = torch.compile(flex_attention, backend=counter, fullgraph=True)
    q, k, v = tensors()
    mod = lambda s, b, h, q, kv: max(s, -s) * gain + torch.as_tensor(kv % period)  # noqa: E731
    for gain, period in [(0.5, 3), (2.0, 4), (-1.0, 5)]:
        expected = lambda s, b, h, q, kv: s.abs() * gain + kv % period  # noqa: B023, E731
        check(compiled(q, k, v, mod), q, k, v, expected)


def test_a_method_is_a_mask_mod(counter):
    class Window:
        def mask(self, b, h, q, kv):
            return (q - kv).abs() < 9

    def run(q, k, v):
        mask = create_block_mask(Window().mask, None, None, Q, KV, "cpu")
        return flex_attention(q, k, v, block_mask=mask)

    q, k, v = tensors()
    for way in (run, torch.compile(run, backend=counter, fullgraph=True)):
        check(way(q, k, v), q, k, v, None, Window().mask)


def test_divmod(counter):
    def mod(s, b, h, q, kv):
        (row, column), (other_row, other_column) = divmod(q, 7), divmod(kv - 9, 7)
        return s - (row - other_row).abs() / 4 + divmod(5, column + other_column + 1)[1]

    def expected(s, b, h, q, kv):
        return s - (q // 7 - (kv - 9) // 7).abs() / 4 + 5 % (q % 7 + (kv - 9) % 7 + 1)

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def run(q, k, v):
        return flex_attention(q, k, v, mod), divmod(q.shape[2], 7), divmod(-7.5, 2)

    q, k, v = tensors()
    out, *numbers = run(q, k, v)
    check(out, q, k, v, expected)
    assert numbers == [divmod(Q, 7), divmod(-7.5, 2)]


def test_dynamic_shapes(counter):
    def mods(q, k, bias):
        shift = k.shape[2] - q.shape[2]
        return (
            lambda s, b, h, i, j: s + bias[j] / k.shape[2],
            and_masks(lambda b, h, i, j: i + shift >= j, lambda b, h, i, j: shift < j + 20),
        )

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def run(q, k, v, bias):
        score_mod, mask_mod = mods(q, k, bias)
        mask = create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device, 8)
        return flex_attention(q, k, v, score_mod, mask)

    for q_len, kv_len, batch in [(20, 50, 2), (33, 71, 3), (19, 21, 5)]:
        q, k, v = tensors(q_len, kv_len, batch=batch)
        bias = torch.randn(kv_len) * 50
        check(run(q, k, v, bias), q, k, v, *mods(q, k, bias))
    assert counter.frame_count == 1


def test_decoding_slices_a_mask_inside(counter):
    q, k, v = tensors(q_len=1)
    whole = create_block_mask(causal, None, None, KV, KV, "cpu", 16)

    @torch.compile(backend=counter, fullgraph=True)
    def step(position):
        mask = whole[:, :, position // 16]
        mask.mask_mod = lambda b, h, q, kv: whole.mask_mod(b, h, q + position[0], kv)
        mask.seq_lengths = (1, KV)
        return flex_attention(q, k, v, block_mask=mask)

    for position in (3, 16, 69):
        check(step(torch.tensor([position])), q, k, v, visible=torch.arange(KV) <= position)
    assert counter.frame_count == 2, "before and after the mask has its tensors"


def test_a_compiled_create_block_mask(counter):
    arguments = (mask_mods()["documents"], None, None, Q, KV, "cpu", 16)
    mask = torch.compile(create_block_mask, backend=counter, fullgraph=True)(*arguments)
    assert torch.equal(mask.q_indices, theirs.create_block_mask(*arguments).q_indices)


def test_sdpa_under_autocast_and_inference_mode(counter):
    compiled = torch.compile(scaled_dot_product_attention, backend=counter, fullgraph=True)
    q, k, v = tensors(kv_heads=2)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        visible = torch.rand(B, 1, Q, KV) < 0.5
        out = compiled(q, k, v, visible, enable_gqa=True)
    check(out, q.bfloat16(), k.bfloat16(), v.bfloat16(), visible=visible)


def test_a_graph_break_in_a_mod_falls_back_to_an_eager_call(counter):
    compiled = torch.compile(flex_attention, backend=counter)
    q, k, v = tensors()

    def mod(s, b, h, q, kv):
        torch._dynamo.graph_break()
        return s * 2

    check(compiled(q, k, v, mod), q, k, v, scale=0.5)
    with pytest.raises(TraceError, match="data-dependent `if`"):
        compiled(q, k, v, lambda s, b, h, q, kv: s if q > kv else -s)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, slopes):
            mask = create_block_mask(causal, None, None, Q, KV, "cpu")
            return flex_attention(q, k, v, lambda s, b, h, q, kv: s * slopes[h], mask)

    q, k, v = tensors()
    exported = torch.export.export(Layer(), (q, k, v, torch.ones(H)), strict=strict).module()
    slopes = torch.randn(H)
    check(exported(q, k, v, slopes), q, k, v, lambda s, b, h, q, kv: s * slopes[h], causal)


def test_inductor():
    torch._dynamo.reset()
    q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors())
    mask, mod = create_block_mask(causal, None, None, Q, KV, "cpu"), score_mods()["chained"]
    compiled = torch.compile(flex_attention, fullgraph=True)
    out, aux = compiled(q, k, v, mod, mask, return_aux=AuxRequest(True, True))
    for actual, expected in zip((out, *aux), reference(q, k, v, mod, causal), strict=True):
        assert_near(actual, expected)
