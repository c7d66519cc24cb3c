"""Attention, plans and merging, against float64."""

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa


def causal(b, h, q, kv):
    return q >= kv


@pytest.mark.parametrize(
    "dtype, tolerance", [(np.float32, 2e-5), (np.float16, 3e-3), (ml_dtypes.bfloat16, 2e-2)]
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_dtype(dtype, tolerance, backend):
    q, k, v = qkv(dtype=dtype)
    out, lse = fa.attention(q, k, v, mask_mod=causal, return_lse=True, backend=backend)
    expected, expected_lse = attend(q, k, v, mask_mod=causal)
    assert (type(out), out.dtype, lse.dtype) == (np.ndarray, dtype, np.float32)
    assert_close(out, expected, tolerance)
    assert_close(lse, expected_lse, tolerance)
    assert fa.attention(q, k, v, out_dtype=np.float32).dtype == np.float32


def test_every_option_reaches_the_library():
    q, k, v = qkv()
    sinks, q_offsets, kv_lens = normal(4), np.array([0, 5]), np.array([53, 20])
    max_scores = np.empty((2, 4, 37), np.float32)

    def score_mod(score, b, h, q, kv):
        return score + 0.01 * h * (kv - q)

    out, lse = fa.attention(
        *(q, k, v),
        score_mod=score_mod,
        mask_mod="q >= kv",
        scale=0.3,
        sinks=sinks,
        q_offset=9,
        q_offsets=q_offsets,
        kv_offset=2,
        head_offset=3,
        kv_lens=[53, 20],
        max_scores=max_scores,
        return_lse=True,
        threads=1,
        max_isa="portable",
        gemm="builtin",
    )

    def shifted(score, b, h, q, kv):
        return score_mod(score, b, h + 3, q + 9 + q_offsets[b], kv + 2)

    def visible(b, h, q, kv):
        return (q + 9 + q_offsets[b] >= kv + 2) & (kv < kv_lens[b])

    expected, expected_lse = attend(q, k, v, shifted, visible, 0.3, sinks)
    assert_close(out, expected)
    assert_close(lse, expected_lse)
    at = np.indices((2, 4, 37, 53))
    scores = shifted(q @ np.repeat(k, 2, axis=1).mT * 0.3, *at)
    assert_close(max_scores, np.where(visible(*at), scores, -np.inf).max(axis=3))


def test_empty_rows_and_tensors():
    q, k, v = qkv()
    out, lse = fa.attention(q, k[:, :, :0], v[:, :, :0], return_lse=True)
    assert not out.any() and np.all(lse == -np.inf)
    assert fa.attention(q[:, :, :0], k, v).shape == (2, 4, 0, 8)


Q, K, V = qkv()


@pytest.mark.parametrize(
    "arguments, options, error, words",
    [
        ((Q, K, V[:, :, :5]), {}, fa.InvalidArgumentError, "53"),
        ((Q[0], K, V), {}, fa.InvalidArgumentError, r"q must have 4.*\[4, 37, 16\]"),
        ((Q, K.astype("f8"), V), {}, fa.InvalidArgumentError, "f64"),
        ((Q, K.astype("c8"), V), {}, fa.InvalidArgumentError, "k: .*dtype"),
        ((Q, K.astype(">f4"), V), {}, fa.InvalidArgumentError, "k: .*byte order"),
        ((Q, "keys", V), {}, TypeError, "k: str is not an array"),
        ((Q, K, V), {"causal": True}, TypeError, "'causal'.*mask_mod"),
        ((Q, K, V), {"scale": "big"}, TypeError, "scale"),
        ((Q, K, V), {"q_offset": 1.5}, TypeError, "q_offset"),
        ((Q, K, V), {"threads": 2**40}, TypeError, "threads"),
        ((Q, K, V), {"threads": 5000}, fa.LimitError, "5000"),
        ((Q, K, V), {"backend": "tpu"}, fa.InvalidArgumentError, "'tpu'.*reference"),
        ((Q, K, V), {"block_mask": causal}, TypeError, "block_mask"),
        ((Q, K, V), {"score_mod": fa.masks.causal()}, TypeError, "ScoreMod, not a MaskMod"),
        ((Q, K, V), {"out": Q[..., :8]}, fa.InvalidArgumentError, "overlap"),
        ((Q, K, V), {"out_dtype": "f8"}, fa.InvalidArgumentError, "f8"),
        ((Q, K, V), {"mask_mod": "q >= k"}, fa.ExpressionError, "column 6"),
        ((Q, K, V), {"score_mod": "score + q // (kv - 3)"}, fa.ModFaultError, "zero"),
    ],
)
def test_bad_calls_name_their_cause(arguments, options, error, words):
    with pytest.raises(error, match=words):
        fa.attention(*arguments, **options)


def test_errors_carry_their_code():
    assert sorted(kind.code for kind in fa.Error.__subclasses__()) == list(fa.ErrorCode)
    with pytest.raises(MemoryError) as caught:
        fa.Tensor.empty((2**30, 2**25), "f32")
    assert caught.value.code is fa.ErrorCode.OUT_OF_MEMORY


def test_ragged_batch_of_packed_keys():
    q, k, v = normal(9, 4, 16), normal(20, 2, 16), normal(20, 2, 8)
    batch = fa.RaggedBatch([0, 1, 9], kv_starts=[0, 7, 20], window=6)
    out = fa.ragged_attention(q, fa.KeyValues(k, v), batch, mask_mod=causal)
    for rows, keys, offset in [(slice(0, 1), slice(0, 7), 6), (slice(1, 9), slice(7, 20), 5)]:
        dense = (x.swapaxes(0, 1)[None] for x in (q[rows], k[keys], v[keys]))
        expected, _ = attend(
            *dense, mask_mod=lambda b, h, q, kv, at=offset: (q + at >= kv) & (q + at - kv < 6)
        )
        assert_close(out[rows], expected[0].swapaxes(0, 1))

    plan = fa.Plan(q, fa.KeyValues(k, v), batch, mask_mod=causal)
    assert np.array_equal(plan.run(q, fa.KeyValues(k, v)), out)
    with pytest.raises(fa.InvalidArgumentError, match="ragged"):
        plan.run(Q, K, V)


def test_plan_rebinds_by_name_and_by_capture():
    slopes, other = normal(4) / 10, normal(4, seed=1) / 10
    plan = fa.Plan(Q, K, V, score_mod=lambda s, b, h, q, kv: s + slopes[h] * (kv - q))
    assert plan.backend == "cpu" and "score mod" in plan.explain()

    def expected(table):
        return attend(Q, K, V, lambda s, b, h, q, kv: s + table[h] * (kv - q))[0]

    assert_close(plan.run(Q, K, V, captures={"slopes": other}), expected(other))
    assert_close(plan.run(Q, K, V, captures=[(plan.captures["slopes"], -other)]), expected(-other))
    workspace = np.full(plan.workspace_bytes, 255, np.uint8)
    assert_close(plan.run(Q, K, V, workspace=workspace), expected(slopes))
    assert np.any(workspace != 255)

    with pytest.raises(fa.InvalidArgumentError, match=r"slopes.*'bias'"):
        plan.run(Q, K, V, captures={"bias": other})
    with pytest.raises(fa.InvalidArgumentError, match="contiguous"):
        plan.run(Q, K, V, workspace=np.repeat(workspace, 2)[::2])


def test_plan_recovers_from_a_failed_replan():
    plan = fa.Plan(Q, K, V)
    with pytest.raises(fa.InvalidArgumentError):
        plan.replan(Q, K, V[:, :, :5])
    with pytest.raises(fa.InvalidArgumentError, match="empty"):
        plan.run(Q, K, V)
    plan.replan(Q, K[:, :, :5], V[:, :, :5], scale=2)
    assert_close(
        plan.run(Q, K[:, :, :5], V[:, :, :5]), attend(Q, K[:, :, :5], V[:, :, :5], scale=2)[0]
    )


def test_merge_counts_the_sink_once():
    parts = [
        fa.attention(Q, K[:, :, keys], V[:, :, keys], return_lse=True)
        for keys in (slice(0, 30), slice(30, 30), slice(30, 53))
    ]
    expected, expected_lse = attend(Q, K, V, sinks=normal(4))
    out, lse = fa.merge_states(parts, sinks=normal(4), return_lse=True)
    assert_close(out, expected)
    assert_close(lse, expected_lse)
    assert fa.merge_states(parts, out=parts[0][0], lse=parts[0][1]) is parts[0][0]
    assert_close(parts[0][0], attend(Q, K, V)[0])


def test_a_status_is_explained():
    table = normal(53)
    plan = fa.Plan(Q, K, V, score_mod=lambda s, b, h, q, kv: s + table[kv])
    plan.check_status(0)
    with pytest.raises(fa.InvalidArgumentError, match="12345"):
        plan.check_status(12345)
