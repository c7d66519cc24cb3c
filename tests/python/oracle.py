"""Attention in float64 NumPy, with mods evaluated on arrays of positions."""

import numpy as np


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(batch=2, heads=4, kv_heads=2, q_len=37, kv_len=53, dim=16, v_dim=8, dtype=np.float32):
    return (
        normal(batch, heads, q_len, dim, seed=1, dtype=dtype),
        normal(batch, kv_heads, kv_len, dim, seed=2, dtype=dtype),
        normal(batch, kv_heads, kv_len, v_dim, seed=3, dtype=dtype),
    )


def attend(q, k, v, score_mod=None, mask_mod=None, scale=None, sinks=None):
    """The output and the lse."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    positions = np.indices(scores.shape)
    if score_mod is not None:
        scores = np.broadcast_to(score_mod(scores, *positions), scores.shape).astype(np.float64)
    if mask_mod is not None:
        scores = np.where(mask_mod(*positions), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=3)
    if sinks is not None:
        lse = np.logaddexp(lse, np.asarray(sinks)[:, None])
    return np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None]) @ v, lse


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        np.asarray(actual).astype(np.float64), expected, rtol=tolerance, atol=tolerance
    )
