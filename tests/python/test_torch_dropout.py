"""Dropout and float64 inputs, in the stand-ins and in the package's own calls."""

import needs
import pytest

import flexattn as fa

torch = needs.package("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_oracle import KV, H, Q, attend, check_gradients, learning, tensors  # noqa: E402

from flexattn.torch import AuxRequest, create_block_mask, flex_attention  # noqa: E402
from flexattn.torch import scaled_dot_product_attention as sdpa  # noqa: E402


def causal(b, h, q, kv):
    return q + 3 >= kv


def identity(like):
    """As values, it makes the output the weights."""
    return torch.eye(like.shape[2], dtype=like.dtype).expand(*like.shape[:2], -1, -1)


def kept(seed, q, k, probability):
    """The mask of a call after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    zeros, keys = torch.zeros(q.shape), torch.zeros(k.shape)
    return sdpa(zeros, keys, identity(keys), dropout_p=probability, enable_gqa=True) != 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_results_and_gradients_are_those_of_float64_with_the_same_mask(dtype):
    inputs = q, k, v, bias = learning(*tensors(kv_heads=2, dtype=dtype), torch.randn(H, KV))
    mask, keep = create_block_mask(causal, None, None, Q, KV, "cpu", 16), kept(5, q, k, 0.3)
    assert keep.float().mean() == pytest.approx(0.7, abs=0.015)

    def score_mod(s, b, h, q, kv):
        return s + bias[h, kv]

    torch.manual_seed(5)
    actual = flex_attention(q, k, v, score_mod, mask, None, True, True, dropout_p=0.3)
    weights, lse, _ = attend(q, k, identity(k), score_mod, causal)
    expected = (weights * keep / 0.7) @ v.double().repeat_interleave(2, 1), lse
    limit = {torch.float32: 3e-5, torch.bfloat16: 3e-2, torch.float64: 1e-12}[dtype]
    torch.testing.assert_close(actual, expected, rtol=limit, atol=limit, check_dtype=False)
    check_gradients(actual, expected, inputs, dtype if dtype is torch.bfloat16 else torch.float32)


def test_the_mask_follows_the_generator_and_not_the_threads():
    q, k, v = tensors()
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.manual_seed(1)
        torch.set_num_threads(count)
        results.append([sdpa(q, k, v, dropout_p=0.5) for _ in range(4)])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len({x.sum().item() for x in results[0]}) == 4
    assert not sdpa(q, k, v, dropout_p=1.0).any()


def dropped(q):
    return sdpa(q, q, q, dropout_p=0.5).sin()


WAYS = {
    "checkpoint": lambda q: checkpoint(dropped, q, use_reentrant=False),
    "reentrant": lambda q: checkpoint(dropped, q, use_reentrant=True),
    "compiled": torch.compile(dropped, fullgraph=True, backend="aot_eager"),
    "vmap": lambda q: torch.vmap(dropped, randomness="same")(q.expand(2, *q.shape))[1],
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_run_it_have_the_same_mask(way):
    results = []
    for run in (WAYS[way], dropped):
        (q,) = learning(tensors()[0])
        torch.manual_seed(2)
        outs = [run(q), run(q)]
        sum(outs).sum().backward()
        results.append((outs, q.grad))
    torch.testing.assert_close(*results)


def test_the_randomness_of_vmap():
    q = tensors()[0].expand(2, -1, -1, -1, -1)
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(q))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(q)


def test_gradcheck():
    inputs = learning(*tensors(3, 4, 2, torch.float64, batch=1, dim=2), torch.randn(3, 4).double())

    def flex(q, k, v, bias):
        def score_mod(s, b, h, q, kv):
            return 0.7 * (s / 0.7).tanh() + bias[q, kv].to(s.dtype)

        out, aux = flex_attention(q, k, v, score_mod, enable_gqa=True, return_aux=AuxRequest(True))
        assert aux.lse.dtype is torch.float64
        assert torch.allclose(out, attend(q, k, v, score_mod)[0], rtol=0, atol=1e-14)
        return out, aux.lse

    def with_dropout(*arguments):
        torch.manual_seed(0)
        return sdpa(*arguments, dropout_p=0.25, enable_gqa=True)

    for function in (flex, with_dropout):
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, fast_mode=True)


def test_the_packages_own_calls_and_plans():
    inputs = q, k, v = learning(*tensors(dtype=torch.float64))
    arrays = [t.detach().numpy() for t in inputs]
    options = {"dropout": 0.4, "dropout_seed": 2**64 - 1}
    out, lse = fa.attention(*arrays, return_lse=True, **options)
    keep = fa.attention(q.detach() * 0, k.detach(), identity(k), **options) != 0
    expected = (attend(q, k, identity(k))[0] * keep / 0.6) @ v
    plan = fa.Plan(*arrays, dropout=0.4)
    assert (plan.run(*arrays, dropout_seed=2**64 - 1) == out).all()
    assert (plan.run(*arrays) != out).any()
    found = fa.attention_backward(*arrays, out, out, lse=lse, **options)
    torch.testing.assert_close(
        [torch.from_numpy(x) for x in (out, found.q, found.k, found.v)],
        [expected, *torch.autograd.grad(expected, inputs, expected)],
        rtol=0,
        atol=1e-12,
    )
