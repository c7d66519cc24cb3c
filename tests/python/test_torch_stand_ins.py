"""The stand-ins take what PyTorch's own functions take."""

import itertools

import needs
import pytest

torch = needs.package("torch")

from torch.func import grad, hessian, jacrev, jvp, vjp, vmap  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402
from torch_oracle import attend, learning, tensors  # noqa: E402

from flexattn.torch import create_block_mask, flex_attention  # noqa: E402
from flexattn.torch import scaled_dot_product_attention as sdpa  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def exact(*arguments, **options):
    wide = [x.double() if x.is_floating_point() else x for x in arguments]
    with sdpa_kernel(SDPBackend.MATH):
        return theirs(*wide, **options).float()


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5, check_dtype=False)


Q, K, V = random(3, 2, 2, 5, 4), random(3, 2, 2, 7, 4), random(3, 2, 2, 7, 6)
BIAS = random(3, 2, 1, 5, 7)


def loss_of(function, **options):
    return lambda *arguments: function(*arguments, **options).sin().sum()


TRANSFORMS = {
    "vmap": lambda f: vmap(f)(Q, K, V),
    "vmap of queries": lambda f: vmap(f, (1, None, None))(Q.transpose(0, 1), K[0], V[0]),
    "vmap of masks": lambda f: vmap(f, (None, None, None, 0))(Q[0], K[0], V[0], BIAS > -1),
    "vmap twice": lambda f: vmap(vmap(f))(Q, K, V, BIAS),
    "grad": lambda f: grad(loss_of(f), (0, 1, 2, 3))(Q[0], K[0], V[0], BIAS[0]),
    "per sample": lambda f: vmap(grad(loss_of(f, is_causal=True), (0, 1, 2)))(Q, K, V),
    "per sample, shared": lambda f: vmap(grad(loss_of(f), (1, 3)), (0, None, 0, None))(
        Q, K[0], V, BIAS[0]
    ),
    "grad of vmap": lambda f: grad(loss_of(vmap(f)), (0, 3))(Q, K, V, BIAS),
    "backward of vmap": lambda f: torch.autograd.grad(
        loss_of(vmap(f))(q := Q.clone().requires_grad_(), K, V), q
    ),
    "vjp": lambda f: vjp(f, Q[0], K[0], V[0])[1](random(2, 2, 5, 6)),
    "jacrev": lambda f: jacrev(f, 1)(Q[0, 0, 0], K[0, 0, 0], V[0, 0, 0]),
    "jvp": lambda f: jvp(lambda q: f(q, K[0], V[0], BIAS[0] > -1), (Q[0],), (Q[1],)),
    "hessian": lambda f: hessian(loss_of(f, is_causal=True))(Q[0, 0], K[0, 0], V[0, 0]),
    "grad twice": lambda f: grad(loss_of(grad(loss_of(f))))(Q[0], K[0], V[0], BIAS[0]),
    "functionalize": lambda f: torch.func.functionalize(f)(Q[0], K[0], V[0], BIAS[0]),
    "batched gradients": lambda f: torch.autograd.grad(
        f(q := Q[0].clone().requires_grad_(), K[0], V[0]),
        q,
        random(3, 2, 2, 5, 6),
        is_grads_batched=True,
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_sdpa(name):
    assert_near(TRANSFORMS[name](sdpa), TRANSFORMS[name](exact))


def test_per_sample_gradients_of_mods_with_mapped_tensors():
    slopes, documents = random(2), torch.arange(40) // torch.tensor([[9], [20], [33]])
    inputs = random(3, 2, 2, 40, 4)

    def loss(slopes, x, ids, ours):
        def score_mod(s, b, h, q, kv):
            return s + slopes[h] * (kv - q + b) / 8

        def mask_mod(b, h, q, kv):
            return ids[q] == ids[kv]

        if not ours:
            return attend(x, x, x, score_mod, mask_mod)[0].sin().sum()
        mask = create_block_mask(mask_mod, None, None, 40, 40, "cpu", 16)
        return flex_attention(x, x, x, score_mod, mask).sin().sum()

    actual = vmap(grad(loss, (0, 1)), (None, 0, 0, None))(slopes, inputs, documents, True)
    each = [grad(loss, (0, 1))(slopes, *x, False) for x in zip(inputs, documents, strict=True)]
    assert_near(actual, tuple(map(torch.stack, zip(*each, strict=True))))


def nested(lengths, layout):
    parts = learning(*(random(n, 2, 8) for n in lengths))
    return parts, torch.nested.as_nested_tensor(parts, layout=layout).transpose(1, 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout, causal):
    (queries, q), (keys, k) = nested([3, 1, 40], layout), nested([5, 2, 33], layout)
    out = sdpa(q, k, k, is_causal=causal)
    assert layout is torch.strided or (out.shape, out.stride()) == (q.shape, q.stride())
    expected = [
        exact(*(t.transpose(0, 1) for t in (x, y, y)), is_causal=causal)
        for x, y in zip(queries, keys, strict=True)
    ]
    assert_near(list(out.unbind()), expected)
    losses = [sum(x.sin().sum() for x in parts) for parts in (out.unbind(), expected)]
    assert_near(*(torch.autograd.grad(loss, queries + keys) for loss in losses))
    with pytest.raises(ValueError, match="must all be nested"):
        sdpa(q, K[0], K[0])


def test_jagged_tensors_with_gaps():
    x, lengths = random(3, 9, 2, 8), torch.tensor([4, 0, 6])
    q = torch.nested.narrow(x, 1, torch.tensor([2, 0, 1]), lengths, layout=torch.jagged)
    q = q.transpose(1, 2)
    assert_near(list(sdpa(q, q, q).unbind()), [exact(t, t, t) for t in q.unbind()])


def test_the_meta_device_and_counted_operations():
    q, k, v = learning(*tensors(kv_heads=2, device="meta"))
    bias = torch.empty(q.shape[2], k.shape[2], device="meta", requires_grad=True)
    mask = create_block_mask(lambda b, h, i, j: bias[i, j] > 0, None, None, *bias.shape, "meta")
    real = learning(*tensors(kv_heads=2))
    counts = []
    for call in (
        lambda: theirs(*real, enable_gqa=True),
        lambda: sdpa(*real, enable_gqa=True),
        lambda: sdpa(q, k, v, bias, dropout_p=0.5, enable_gqa=True),
        lambda: flex_attention(q, k, v, block_mask=mask, enable_gqa=True),
    ):
        with FlopCounterMode(display=False) as counter:
            call().sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [7 * 2 * q.numel() * k.shape[2]] * 4
    assert (bias.grad.shape, bias.grad.device) == (bias.shape, bias.device)


def layouts():
    for shape in [(2, 3, 5, 4), (1, 3, 1, 4), (2, 1, 5, 4)]:
        for order in itertools.permutations(range(4)):
            yield torch.empty_permuted(shape, order).normal_()
    yield random(1, 3, 5, 4).expand(2, -1, -1, -1)
    yield random(2, 5, 3, 3, 4)[:, :, 1].transpose(1, 2)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older releases fuse fewer calls")
def test_strides_are_those_of_pytorch():
    from torch._higher_order_ops.flex_attention import _permute_strides

    for q in layouts():
        k, mask = q.contiguous(), torch.zeros(q.shape[2], q.shape[2])
        for arguments in [
            (q, k, k),
            (q, k, k[..., :3]),
            (q, k[:1], k[:1]),
            (q, k[:, :1], k[:, :1], mask),
            (q, k, k, mask[None]),
            (q[0], k[0], k[0]),
            (q[0], k[0], k[0], mask),
            (q[0], k[0], k[0], mask[None]),
            (q[0, 0], k[0, 0], k[0, 0]),
            (q[None], k[None], k[None]),
        ]:
            expected = theirs(*arguments)
            actual = sdpa(*arguments)
            assert actual.stride() == expected.stride(), [(t.shape, t.stride()) for t in arguments]
        for _ in range(3):  # The last is recalled.
            out = flex_attention(q, k, k)
            assert out.stride() == _permute_strides(out.clone(), q.stride()).stride()
            assert torch.allclose(out, theirs(q, k, k), atol=1e-5)
