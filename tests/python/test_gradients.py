"""attention_backward, against finite differences of the float64 oracle."""

import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa


def causal(b, h, q, kv):
    return q + 16 >= kv


def biased(table):
    return lambda score, b, h, q, kv: np.tanh(score) + table[h, kv - q]


def test_every_gradient_is_the_slope_of_the_loss():
    q, k, v = qkv()
    k = k[:1]
    v = v[:1]
    arrays = {"q": q, "k": k, "v": v, "sinks": normal(4), "table": normal(4, 90)}
    grad_out, grad_lse = normal(2, 4, 37, 8, seed=4), normal(2, 4, 37)

    def loss(q, k, v, sinks, table):
        out, lse = attend(q, k, v, biased(table), causal, 0.3, sinks)
        return (out * grad_out).sum() + (lse * grad_lse).sum()

    options = {"score_mod": biased(arrays["table"]), "mask_mod": causal, "scale": 0.3}
    options["sinks"] = arrays["sinks"]
    out, lse = fa.attention(q, k, v, return_lse=True, **options)
    found = fa.attention_backward(
        q, k, v, out, grad_out, lse=lse, grad_lse=grad_lse, captures=["table"], **options
    )
    for name, array in arrays.items():
        gradient = found.captures[name] if name == "table" else getattr(found, name)
        assert (type(gradient), gradient.shape) == (np.ndarray, array.shape)
        for seed in range(3):
            step = normal(*array.shape, seed=seed + 9, dtype=np.float64)
            ahead, behind = (loss(**arrays | {name: array + e * step}) for e in (1e-6, -1e-6))
            assert (gradient * step).sum() == pytest.approx((ahead - behind) / 2e-6, abs=2e-4)


def test_chosen_gradients_and_given_arrays():
    q, k, v = (fa.Tensor(x).to("bf16") for x in qkv())
    mod = fa.ScoreMod("score * gain[h]", {"gain": normal(4)})
    out, lse = fa.attention(q, k, v, score_mod=mod, return_lse=True)
    arguments, options = (q, k, v, out, out), {"lse": lse, "score_mod": mod}
    every = fa.attention_backward(*arguments, captures="gain", grad_dtype="f32", **options)
    assert (every.q.dtype, every.sinks) == ("f32", None)

    grad_k, grad_gain = np.full(k.shape, np.nan, np.float32), np.full(4, np.nan)
    some = fa.attention_backward(
        *arguments, wrt={"k": grad_k, "v": None}, captures={"gain": grad_gain}, **options
    )
    assert (some.q, some.v.dtype) == (None, "bf16")
    assert some.k is grad_k
    assert some.captures["gain"] is grad_gain
    assert_close(grad_k, every.k.numpy())
    assert_close(grad_gain, every.captures["gain"].numpy())


def test_a_ragged_batch_equals_its_requests():
    q, k, v = qkv(batch=1, q_len=50, kv_len=50)
    packed = [x[0].swapaxes(0, 1) for x in (q, k, v)]
    arguments = (packed[0], fa.KeyValues(*packed[1:]), fa.RaggedBatch([0, 19, 50]))
    out, lse = fa.ragged_attention(*arguments, return_lse=True)
    found = fa.ragged_attention_backward(*arguments, out, out, lse=lse)

    options = {"mask_mod": "(q < 19) == (kv < 19)", "backend": "reference"}
    out, lse = fa.attention(q, k, v, return_lse=True, **options)
    expected = fa.attention_backward(q, k, v, out, out, lse=lse, **options)
    for name in "qkv":
        assert_close(getattr(found, name), getattr(expected, name)[0].swapaxes(0, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lse": None}, "needs the forward call's lse"),
        ({"wrt": ["sinks"]}, r"'sinks', but the call has \['q', 'k', 'v'\]"),
        ({"captures": ["slopes"]}, r"'slopes', but the call has \['steps'\]"),
        ({"captures": ["steps"]}, "'steps' does not exist: it holds i64"),
        ({"grad_lse": normal(3)}, "gradients.lse"),
        ({"grad_dtype": "f16"}, "f32 or q's"),
    ],
)
def test_mistakes_are_named(change, message):
    q, k, v = qkv()
    mod = fa.ScoreMod("score + steps[h]", {"steps": np.arange(4)})
    out, lse = fa.attention(q, k, v, score_mod=mod, return_lse=True)
    with pytest.raises(fa.InvalidArgumentError, match=message):
        fa.attention_backward(q, k, v, out, out, **{"lse": lse, "score_mod": mod, **change})


@pytest.mark.parametrize("ragged", [False, True])
def test_a_backward_plan_gives_the_references_gradients(ragged):
    random = np.random.default_rng(0)
    shape = (150, 2, 8) if ragged else (1, 2, 150, 8)
    bias = random.standard_normal(150, np.float32)
    options = {"mask_mod": "q >= kv", "score_mod": lambda s, b, h, q, kv: s + bias[kv]}
    batch = fa.RaggedBatch([0, 10, 150])
    plan = None
    for _ in range(2):
        q, k, v, grad_out = random.standard_normal((4, *shape), np.float32)
        planned = (fa.KeyValues(k, v), batch) if ragged else (k, v)
        forward = fa.ragged_attention if ragged else fa.attention
        backward = fa.ragged_attention_backward if ragged else fa.attention_backward
        out, lse = forward(q, *planned, return_lse=True, **options)
        plan = plan or fa.BackwardPlan(q, *planned, captures=["bias"], **options)
        workspace = np.empty(plan.workspace_bytes, "u1")
        keys = planned[:1] if ragged else planned
        got = plan.run(q, *keys, out, grad_out, lse=lse, workspace=workspace)
        wanted = backward(
            q, *planned, out, grad_out, lse=lse, captures=["bias"], backend="reference", **options
        )
        for name in "qkv":
            np.testing.assert_allclose(getattr(got, name), getattr(wanted, name), atol=1e-4)
        np.testing.assert_allclose(got.captures["bias"], wanted.captures["bias"], atol=1e-4)
        bias *= 2
    assert "schedule" in plan.explain()
    with pytest.raises(TypeError, match="run takes"):
        plan.run(q, out)
