"""PyTorch's tensors in the package's own functions."""

import needs
import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

torch = needs.package("torch")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.float8_e4m3fn]
)
def test_views_share_memory_and_mean_the_same(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(dtype)[1:, ::2]
    back = fa.Tensor(tensor).torch()
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), (4, 2), dtype)
    assert fa.Tensor(tensor).to(torch.float64).numpy().tolist() == tensor.double().tolist()


def test_results_are_tensors_and_mods_close_over_them():
    q, k, v = (torch.from_numpy(x).bfloat16() for x in qkv())
    table = torch.nn.Parameter(torch.from_numpy(normal(4, 53)))
    limit = torch.tensor(40)

    def traced(s, b, h, q, kv):
        return torch.where(limit > kv, torch.tanh(s), limit / (kv + 1) - 1) + table[h][kv]

    out, lse = fa.attention(q, k, v, score_mod=traced, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    expected, _ = attend(
        *(x.float() for x in (q, k, v)),
        lambda s, b, h, q, kv: (
            np.where(kv < 40, np.tanh(s), 40 / (kv + 1) - 1) + normal(4, 53)[h, kv]
        ),
    )
    assert_close(out.detach().float(), expected, 2e-2)
    assert set(fa.ScoreMod(traced).captures) == {"table", "limit"}


def test_what_dlpack_cannot_describe_is_refused():
    negated = torch.ones(3, dtype=torch.complex64).conj().imag
    for tensor in (negated, torch.ones(3).to_sparse(), torch.ones(3, device="meta")):
        with pytest.raises(fa.Error, match="array: "):
            fa.Tensor(tensor)
    with pytest.raises(fa.InvalidArgumentError, match="negative strides"):
        fa.Tensor(normal(3)[::-1]).torch()


def test_a_view_keeps_memory_that_its_tensor_gives_up():
    layer = torch.nn.Linear(1000, 1)
    before = layer.weight.tolist()
    storage = torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage())
    view = fa.Tensor(layer.weight)
    layer.bfloat16()
    assert not storage.expired()
    assert view.numpy().tolist() == before
    del view
    assert storage.expired()


def without_memory():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    freed, shrunk, ones = torch.ones(9), torch.ones(9), torch.ones(9)
    slices = [freed[5:], shrunk[5:]]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(24)
    with FakeTensorMode():
        fake = torch.ones(9)
    wrapped = TwoTensor(ones, ones)  # Like a DTensor, it holds tensors and has no memory.
    others = fake, wrapped, ones.to("meta"), torch._efficientzerotensor(9)
    return [*slices, *(x[5:] for x in others), torch._to_functional_tensor(ones[5:])]


def test_a_tensor_without_memory_is_refused():
    for tensor in without_memory():
        for options in ({"sinks": tensor}, {"score_mod": lambda s, b, h, q, kv, t=tensor: t[h]}):
            with pytest.raises(fa.InvalidArgumentError, match=r"no memory|freed or shrunk"):
                fa.attention(*qkv(), **options)


def users_of(table):
    """Calls that read `table`, which is `[4]`, through a view that was taken now."""
    q, k, v = qkv()
    score = fa.ScoreMod(lambda s, b, h, q, kv: s * table[h])
    mask = fa.MaskMod("kv > t[h]", {"t": table})
    live = fa.BlockMask.create("kv % 2 == 0", 37, 53, heads=4).with_live_mask_mod(mask)
    alibi, captured, store = fa.scores.alibi(table), fa.Captured(table), fa.Constants()
    store["score"] = score
    plans = [
        fa.Plan(q, k, v, **option)
        for option in ({"score_mod": score}, {"block_mask": live}, {"sinks": table})
    ]
    weights = [fa.FrozenWeight.freeze(normal(rows, 8)) for rows in (24, 8)]
    layer = fa.AttentionLayer(fa.LayerConfig(heads=4, qk_dim=2, score_mod=score), *weights)
    out, lse = fa.attention(q, k, v, return_lse=True)
    return [
        *(lambda m=m: fa.attention(q, k, v, score_mod=m) for m in (score, alibi, store["score"])),
        lambda: fa.attention(q, k, v, score_mod=lambda s, b, h, q, kv: s * captured[h]),
        lambda: fa.attention(q, k, v, mask_mod=mask & "kv < 9"),
        lambda: fa.attention(q, k, v, block_mask=live),
        lambda: fa.attention_backward(q, k, v, out, out, lse=lse, score_mod=score),
        lambda: fa.BlockMask.create(mask, 37, 53, heads=4),
        *(lambda plan=plan: plan.run(q, k, v) for plan in plans),
        lambda: layer(normal(3, 8)),
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.resize_(1 << 20),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.share_memory_(),
        lambda t: t.set_(torch.zeros(4)),
        lambda t: setattr(t, "data", t.double()),  # As Module.to does.
    ],
)
def test_a_captured_tensor_that_has_moved_is_an_error(change):
    table = torch.ones(4)
    calls = users_of(table)
    for call in calls:
        call()
    change(table)
    for call in calls:
        with pytest.raises(fa.InvalidArgumentError, match="since flexattn took a view"):
            call()


def test_snapshots_and_rebound_tables_outlive_their_tensors():
    table, (q, k, v) = torch.ones(4), qkv()
    plan = fa.Plan(
        q,
        k,
        v,
        score_mod=lambda s, b, h, q, kv: s * table[h],
        mask_mod=lambda b, h, q, kv: kv >= table[h],
    )
    blocks = fa.BlockMask.create(lambda b, h, q, kv: kv >= table[h], 37, 53, heads=4)
    table.untyped_storage().resize_(0)
    expected, _ = attend(q, k, v, mask_mod=lambda b, h, q, kv: kv >= 1)
    assert_close(plan.run(q, k, v, captures={"table": torch.ones(4)}), expected)
    assert_close(fa.attention(q, k, v, block_mask=blocks), expected)


def test_a_view_of_freed_storage_is_an_error():
    weight, memory, store = torch.ones(4, 4), torch.zeros(1 << 12), fa.Constants()
    view, store["w"] = fa.Tensor(weight), weight
    cache = fa.KvCache([fa.LayerGroup([0], 1)], kv_heads=1, qk_dim=4, memory=memory)
    cache.reserve({cache.add(): 4})
    pages, token = cache.layer(0), normal(4, 1, 4)
    for tensor in (weight, memory):
        tensor.untyped_storage().resize_(0)
    for call in (
        view.numpy,
        view.torch,
        lambda: view.to("f16"),
        lambda: fa.rms_norm(view),
        lambda: store.freeze("w"),
        lambda: cache.write(0, token, token),
        lambda: fa.write_slots(pages, range(4), token, token),
    ):
        with pytest.raises(fa.InvalidArgumentError, match="since flexattn took a view"):
            call()


def test_memory_that_went_to_numpy_cannot_be_resized():
    tensor = torch.ones(4)
    array = fa.Tensor(tensor).numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert array.sum() == 4


def test_pytorch_gets_no_read_only_memory():
    tensor = fa.Tensor(np.frombuffer(b"abcd", np.uint8))
    for export in (fa.Tensor.torch, torch.from_dlpack, lambda x: torch.from_dlpack(x.__dlpack__())):
        with pytest.raises(BufferError, match="read-only"):
            export(tensor)


def through_a_cache(x, planned):
    cache = fa.KvCache([fa.LayerGroup([0], 2)], kv_heads=1, qk_dim=4)
    sequence, ones = cache.add(), torch.ones(4, 1, 4)
    for keys in (x[:, None], ones):
        cache.reserve({sequence: 4})
        cache.write(0, keys, ones)
    if planned:
        return fa.Plan(ones, cache.layer(0), cache.batch()).run(ones, cache.layer(0))
    return cache.attention(0, ones)


def through_slots(x):
    pages = fa.KeyValues(*torch.zeros(2, 1, 1, 4, 4))
    fa.write_slots(pages, range(4), x[:, None], x[:, None])
    keys = torch.zeros(4, 1, 4)
    fa.read_slots(pages, range(4), keys)
    return keys


def into_slices(x):
    buffer = torch.zeros(8, 4)
    first = fa.rms_norm(x, out=buffer[:4])
    return fa.rms_norm(first, out=buffer[4:])


ONES, LSE = torch.ones(1, 4, 4, 4), torch.ones(1, 4, 4)
WEIGHT = fa.FrozenWeight.freeze(normal(4, 4))
LAYER = fa.AttentionLayer(
    fa.LayerConfig(heads=1, qk_dim=4), fa.FrozenWeight.freeze(normal(12, 4)), WEIGHT
)
USES = {
    "q": lambda x: fa.attention(x.expand(1, 4, 4, 4), ONES, ONES),
    "lse": lambda x: fa.attention(ONES, x[None, None], ONES[:, :1], return_lse=True)[1],
    "sinks": lambda x: fa.attention(ONES, ONES, ONES, sinks=x[0]),
    "function": lambda x: fa.attention(ONES, ONES, ONES, score_mod=lambda s, b, h, q, kv: x[q, kv]),
    "mod": lambda x: fa.attention(ONES, ONES, ONES, score_mod=fa.scores.dense_bias(x)),
    "view": lambda x: fa.attention(ONES, ONES, fa.Tensor(x.expand(1, 4, 4, 4))),
    "plan": lambda x: fa.Plan(ONES, ONES, ONES, sinks=x[0]).run(ONES, ONES, ONES),
    "ragged": lambda x: fa.ragged_attention(
        ONES[0], fa.KeyValues(x[:, None], x[:, None]), fa.RaggedBatch([0, 4])
    ),
    "merge": lambda x: fa.merge_states([(ONES, x.expand(1, 4, 4))]),
    "backward": lambda x: (
        fa.attention_backward(ONES, ONES, ONES, ONES * 1, x.expand(1, 4, 4, 4), lse=LSE).v
    ),
    "linear": lambda x: fa.linear(ONES, WEIGHT, x[0]),
    "prune": lambda x: fa.prune_blocks(x, 50, (2, 2)),
    "layer": LAYER,
    "cache": lambda x: through_a_cache(x, False),
    "planned cache": lambda x: through_a_cache(x, True),
    "slots": through_slots,
    "out": into_slices,
}


@pytest.mark.parametrize("use", USES)
def test_no_gradient_is_dropped_silently(use):
    x = torch.from_numpy(normal(4, 4)).requires_grad_()
    with torch.no_grad():
        expected = USES[use](x)
    assert not expected.requires_grad and not USES[use](x.detach()).requires_grad
    result = USES[use](x * 1)
    assert torch.equal(result, expected)
    with pytest.raises(fa.UnsupportedError, match=r"flexattn\.torch"):
        (result.sum() + x.sum()).backward()


def test_no_tangent_is_dropped_silently():
    with torch.autograd.forward_ad.dual_level() as level:
        dual = torch._make_dual(ONES, ONES, level=level)  # make_dual first compiles for seconds.
        with pytest.raises(fa.UnsupportedError, match="tangent"):
            fa.attention(ONES, ONES, dual)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: fa.attention(ONES, ONES, ONES, out=x),
        lambda x: fa.attention(ONES, ONES, ONES, out=fa.Tensor(x)),
        lambda x: fa.attention(ONES, ONES, ONES, max_scores=x[..., 0]),
        lambda x: fa.Plan(ONES, ONES, ONES, lse=x[..., 0]).run(ONES, ONES, ONES),
        lambda x: fa.attention_backward(ONES, ONES, ONES, ONES * 1, ONES, lse=LSE, wrt={"k": x}),
        lambda x: fa.linear(ONES, WEIGHT, out=x),
        lambda x: fa.write_slots(fa.KeyValues(x, ONES * 1), range(4), ONES[0], ONES[0]),
        lambda x: fa.read_slots(fa.KeyValues(ONES, ONES), range(4), x[0]),
    ],
)
def test_autograd_notices_that_a_saved_tensor_was_written(write):
    saved = torch.zeros(1, 4, 4, 4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.from_numpy(normal(8)) / 2)
        self.linear = torch.nn.Linear(8, 4)


TORCH_FORMULAS = """
w[0] | 1 / w[1] | w.exp()[h] | torch.tanh(2 * w)[h] | w.sum() | w[::2][h] | w.view(2, 4).T[h, 1]
w.view(4, 2).mean(dim=1)[h] | (w * torch.arange(8))[h] | w[h] + w.detach()[0] * w.data[h]
w.chunk(2)[1][h]
w[0].where(w[1] > 0, w[2]) | w.softmax(0)[h] + w[h] | torch.nn.functional.softplus(w)[h]
model.linear(w)[h] | w.sort().values[h] | w.bfloat16()[h] | (1 - w)[h] * torch.tensor(2.0).item()
"""


@pytest.mark.parametrize("text", TORCH_FORMULAS.strip().replace("\n", " | ").split(" | "))
def test_a_kept_mod_follows_its_tensors(text):
    model, (q, k, v) = Biased(), map(torch.from_numpy, qkv(kv_heads=4, q_len=5, kv_len=6))
    scope = {"torch": torch, "model": model, "w": model.w}
    function = eval(f"lambda s, b, h, q, kv: s * ({text})", scope)
    mod = fa.ScoreMod(function)
    with torch.no_grad():
        model.w.mul_(-1.5)
        model.linear.weight.mul_(2)
    scores = function(q.double() @ k.double().mT / 4, 0, torch.arange(4)[:, None, None], 0, 0)
    expected = scores.softmax(-1) @ v.double()
    (gradient,) = torch.autograd.grad(expected.square().sum() / 2, model.w)
    for score_mod in (function, mod):
        with torch.no_grad():
            out, lse = fa.attention(q, k, v, score_mod=score_mod, return_lse=True)
            options = {"lse": lse, "score_mod": score_mod, "captures": ["w"]}
            actual = fa.attention_backward(q, k, v, out, out, **options).captures["w"]
        torch.testing.assert_close(out, expected.float(), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(actual, gradient, rtol=1e-3, atol=1e-3)


def test_the_method_where_has_its_own_order():
    gains = torch.tensor([2.0, 3.0])
    gain = gains[0]
    for function in (
        lambda s, b, h, q, kv: gain.where(kv > 3, s),
        lambda s, b, h, q, kv: gains[0].where(kv > 3, s),
    ):
        expected, _ = attend(*qkv(), lambda s, b, h, q, kv: np.where(kv > 3, 2, s))
        for score_mod in (function, fa.ScoreMod(function)):
            assert_close(fa.attention(*qkv(), score_mod=score_mod), expected)


def test_a_traced_change_in_place_is_never_lost():
    def rebinding(s, b, h, q, kv):
        total = torch.tensor(1.0)
        total *= s
        total += kv % 2
        return total

    def writing(s, b, h, q, kv):
        total = torch.tensor(1.0)
        total.add_(s)
        return total

    expected, _ = attend(*qkv(), lambda s, b, h, q, kv: s + kv % 2)
    for make in (fa.ScoreMod, lambda function: function):
        assert_close(fa.attention(*qkv(), score_mod=make(rebinding)), expected)
        with pytest.raises(fa.ExpressionError, match="cannot write with add_"):
            fa.attention(*qkv(), score_mod=make(writing))


def test_the_parameters_of_a_module_are_followed():
    model = Biased()
    mod = fa.ScoreMod(lambda s, b, h, q, kv: s * float(model.w[0]) * model.w[1].item())
    model.w.data.fill_(2)
    assert_close(fa.attention(*qkv(), score_mod=mod), attend(*qkv(), scale=1)[0], 1e-4)
    for function, words in (
        (lambda s, b, h, q, kv: s if model.w[0] > 0 else -s, "a branch on it"),
        (lambda s, b, h, q, kv: s * model.w.mul_(2)[h], "cannot write"),
    ):
        with pytest.raises(fa.ExpressionError, match=words):
            fa.ScoreMod(function)


def test_a_branch_on_being_a_tensor_must_not_change_the_meaning():
    def either(s, b, h, q, kv):
        return (torch if isinstance(s, torch.Tensor) else np).tanh(s)

    assert str(fa.ScoreMod(either)) == "tanh(score)"
    for function in (
        lambda s, b, h, q, kv: s - kv if isinstance(kv, torch.Tensor) else s,
        lambda s, b, h, q, kv: s - kv if torch.is_tensor(kv) else s,
    ):
        with pytest.raises(fa.ExpressionError, match=r"is a torch\.Tensor"):
            fa.attention(*qkv(), score_mod=function)


def test_the_backward_of_an_autograd_function_is_not_lost():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    reverse = Reversed.apply
    for function in (lambda s, *_: Reversed.apply(s), lambda s, *_: reverse(s)):
        out, lse = fa.attention(*qkv(), score_mod=function, return_lse=True)
        with pytest.raises(fa.ExpressionError, match="backward of Reversed"):
            fa.attention_backward(*qkv(), out, out, lse=lse, score_mod=function)
