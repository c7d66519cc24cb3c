"""flexattn.torch in autograd, against PyTorch's own on plain float64 operations."""

import gc
import math
import weakref

import manual
import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_oracle import (  # noqa: E402
    DIFFERENTIABLE,
    KV,
    B,
    H,
    Q,
    attend,
    causal,
    check_gradients,
    check_mod_gradients,
    learning,
    mask_mods,
    score_mods,
    tensors,
)

from flexattn import UnsupportedError  # noqa: E402
from flexattn.torch import (  # noqa: E402
    AuxRequest,
    _attend,
    create_block_mask,
    flex_attention,
    scaled_dot_product_attention,
)


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    if request.param == "eager":
        return lambda function: function
    torch._dynamo.reset()
    return torch.compile(backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_score_mods(name):
    check_mod_gradients(flex_attention, name)


@pytest.mark.parametrize("name", mask_mods())
def test_mask_mods(name):
    inputs = q, k, v = learning(*tensors())
    mod = mask_mods()[name]
    mask = create_block_mask(mod, B, H, Q, KV, "cpu", (16, 8))
    for _ in range(2):
        results = flex_attention(q, k, v, block_mask=mask, return_lse=True)
        check_gradients(results, attend(q, k, v, None, mod), inputs)
        assert mask.kv_indices is not None  # From now on it is lists.


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_with_dynamic_shapes(backend):
    torch._dynamo.reset()
    parameters = []
    mods = score_mods("cpu", parameters)
    chosen = [mods[name] for name in ("table first", "sliced", "derived table", "dot")]

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def run(q, k, v):
        mask = create_block_mask(causal, None, None, q.shape[2], k.shape[2], "cpu", 16)
        return [flex_attention(q, k, v, mod, mask) for mod in chosen]

    for lengths in ((Q, KV), (33, 40)):
        inputs = learning(*tensors(*lengths))
        expected = [attend(*inputs, mod, causal)[0] for mod in chosen]
        results = run(*inputs)
        check_gradients(results, expected, inputs + parameters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_groups_shared_keys_sinks_and_strides(dtype):
    inputs = q, k, v, sinks = learning(*tensors(kv_heads=2, dtype=dtype), torch.randn(H).to(dtype))
    q, k, v = q.transpose(1, 2).contiguous().transpose(1, 2), k[:1], v[:1, ..., ::2]
    results = _attend.attend(q, k, v, mask_mod=causal, scale=0.3, sinks=sinks, lse=True)[:2]
    check_gradients(results, attend(q, k, v, None, causal, 0.3, sinks=sinks), inputs, dtype)


def test_every_way_to_capture_a_tensor(wrap):
    q, k, v = tensors()
    table, gain = torch.nn.Parameter(torch.zeros(H, KV)), torch.tensor(0.5, dtype=torch.float64)
    unread = torch.ones(H)
    inputs = learning(table, gain, unread, k)

    def run(attention):
        column, doubled, wide = table.T, table * 2, gain.expand(Q)

        def mod(s, b, h, q, kv):
            twice = table[h, kv].relu() + table[h, q] * column[kv, 0].exp()
            made = (gain * table.cos())[h, kv] + doubled[h, kv] * wide[q]
            return torch.where(q == q, s * gain, unread[h]) + twice + made + keys[b, h, kv, 0]

        return attention(q, k, v, mod)

    keys = k
    out = wrap(lambda: run(flex_attention))()
    check_gradients([out], run(attend), inputs)


@pytest.mark.parametrize("which", range(4))
def test_one_input_alone(which):
    q, k, v, slopes = inputs = [*tensors(), torch.randn(H)]
    mod = lambda s, b, h, q, kv: s * slopes[h]  # noqa: E731
    wanted = learning(inputs[which])
    for result in range(2):
        out, aux = flex_attention(q, k, v, mod, return_aux=AuxRequest(True, True))
        assert not aux.max_scores.requires_grad
        check_gradients([(out, aux.lse)[result]], [attend(q, k, v, mod)[result]], wanted)
    with torch.no_grad():
        assert not flex_attention(q, k, v, mod).requires_grad


def test_gradients_without_memory_and_empty_tensors():
    q, k, v = learning(*tensors())
    (found,) = torch.autograd.grad(flex_attention(q, k, v).sum(), v)
    torch.testing.assert_close(found.sum(2), torch.full((B, H, 16), float(Q)))
    assert not torch.autograd.grad(flex_attention(q, k, v).sgn().sum(), q)[0].any()
    for cut in ((q[:, :, :0], k, v), (q, k[:, :, :0], v[:, :, :0]), (q[:0], k[:1], v[:1])):
        assert not any(g.any() for g in torch.autograd.grad(flex_attention(*cut).sum(), (q, k, v)))


@pytest.mark.parametrize("shape", [(Q, KV), (B, 1, 1, KV), (3, 1, H, Q, KV)])
def test_sdpa_with_a_float_mask(shape):
    q, k, v = tensors(kv_heads=2)
    bias = torch.randn(shape).index_fill(-1, torch.tensor([3, 9]), -math.inf)
    inputs = q, k, v, bias = learning(torch.stack([q, -q, 2 * q]), k, v, bias)
    wide = [x.double() for x in inputs]
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True)
    check_gradients([scaled_dot_product_attention(*inputs, enable_gqa=True)], [expected], inputs)


def test_autocast(wrap):
    inputs = q, k, v, bias = learning(*tensors(), torch.randn(Q, KV))
    with torch.autocast("cpu", torch.bfloat16):
        out = wrap(scaled_dot_product_attention)(q, k, v, bias, is_causal=True)
    assert out.dtype is torch.bfloat16
    expected = attend(q, k, v, lambda s, b, h, q, kv: s + bias[q, kv], causal)
    check_gradients([out], expected, inputs, torch.bfloat16)


@pytest.mark.parametrize("mode", ["plain", "reentrant", "compiled"])
def test_checkpointing(mode):
    inputs = q, k, v, slopes = learning(*tensors(), torch.randn(H))
    mod = lambda s, b, h, q, kv: s.relu() * slopes[h]  # noqa: E731

    def layer(q, k, v):
        return flex_attention(q * 2, k, v, mod, create_block_mask(causal, B, H, Q, KV, "cpu"))

    def run(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=mode == "reentrant")

    if mode == "compiled":
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    expected = torch.autograd.grad(attend(q * 2, k, v, mod, causal)[0].square().sum(), inputs)
    run(q, k, v).square().sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], list(expected), rtol=1e-4, atol=1e-4)


def test_changes_between_forward_and_backward(wrap):
    """Each gives the gradient of the forward call, or PyTorch's error."""
    attention = wrap(flex_attention)
    for change in ("query", "out", "table", "limit", "lists", "rebound"):
        (q,), (_, k, v) = learning(tensors()[0]), tensors()
        table, limit = torch.randn(KV), torch.tensor(9)

        def mod(s, b, h, q, kv):
            return s * table[kv]  # noqa: B023

        def band(b, h, q, kv):
            return (q - kv).abs() < limit  # noqa: B023

        mask, query = theirs.create_block_mask(band, 1, 1, Q, KV, "cpu", 16), q.clone()
        (expected,) = torch.autograd.grad(attend(q, k, v, mod, band)[0].sum(), q)
        out = attention(query, k, v, mod, mask)
        loss = out.sum()
        if change == "rebound":
            table, limit, mask.mask_mod = table * 2, limit - 5, causal
        else:
            changed = {"query": query, "out": out, "table": table, "limit": limit}
            changed.get(change, mask.kv_num_blocks).detach().zero_()
        if change == "rebound" or (change == "lists" and attention is flex_attention):
            torch.testing.assert_close(torch.autograd.grad(loss, q)[0], expected)
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize("attention", [flex_attention, scaled_dot_product_attention])
def test_a_scale_that_is_a_tensor(attention):
    inputs, scale = learning(*tensors()), torch.tensor(0.5)
    out = attention(*inputs, scale=scale)
    scale.zero_()
    check_gradients([out], attend(*inputs, scale=0.5), inputs)
    with pytest.raises(UnsupportedError, match="scale is a tensor that requires a gradient"):
        attention(*inputs, scale=scale.requires_grad_())


def test_a_mask_from_inference_mode_that_dies_before_backward(wrap):
    inputs = q, k, v = learning(*tensors())
    with torch.inference_mode():
        mask = create_block_mask(causal, None, None, Q, KV, "cpu", 16)
    out = wrap(flex_attention)(q, k, v, None, mask)
    del mask
    gc.collect()
    check_gradients([out], attend(q, k, v, None, causal), inputs)


def test_backward_frees_what_was_saved():
    q, k, v = learning(*tensors())
    with torch.inference_mode():
        fixed = torch.ones(H)
    query, table = q * 2, torch.randn(KV)
    saved = [weakref.ref(query), weakref.ref(table)]
    loss = flex_attention(query, k, v, lambda s, b, h, q, kv, t=table: s * t[kv] * fixed[h]).sum()
    del query, table
    loss.backward()
    assert [tensor() for tensor in saved] == [None, None]


def test_double_backward_is_an_error():
    q, k, v = learning(*tensors())
    (expected,) = torch.autograd.grad(flex_attention(q, k, v).sum(), q)
    (gradient,) = torch.autograd.grad(flex_attention(q, k, v).sum(), q, create_graph=True)
    assert torch.equal(gradient, expected)
    with pytest.raises(UnsupportedError, match="no double backward"):
        (gradient.square().sum() + q.sum()).backward()


@pytest.mark.parametrize("enabled", [True, False])
def test_an_exported_graph(enabled):
    mod = lambda s, b, h, q, kv: s * s.detach()  # noqa: E731

    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v, mod)

    with torch.set_grad_enabled(enabled):
        exported = torch.export.export(Layer(), tuple(tensors())).module()
    inputs = learning(*tensors())
    if enabled:
        check_gradients([exported(*inputs)], attend(*inputs, mod), inputs)
    else:
        with pytest.raises(UnsupportedError, match="gradients disabled"):
            exported(*inputs).sum().backward()


def test_the_example_follows_plain_attention():
    released = manual.python_of(manual.RELEASED / "examples.md")
    for program in {released, manual.sources()["examples/fine_tune.py"]}:
        example = {"__name__": __name__}
        exec(program, example)
        assert example["main"](["--steps", "12"]) == 0
