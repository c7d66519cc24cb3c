"""Quantized keys and values, against float64 on what they store."""

import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def decoded(data, dtype):
    """The values of rows of blocks: each is an f16 scale and then its codes."""
    blocks = data.reshape(-1, BLOCK_BYTES[dtype])
    scales, codes = blocks[:, :2].copy().view(np.float16).astype(np.float64), blocks[:, 2:]
    numbers = codes.view(np.int8) if dtype == "q8_0" else np.hstack([codes & 15, codes >> 4]) - 8.0
    return (scales * numbers).reshape(*data.shape[:-1], -1)


def blocks_of(values, dtype):
    return fa.Tensor(values).to(dtype).numpy()


@pytest.mark.parametrize("dtype, share", [("q8_0", 1 / 225), ("q4_0", 1 / 7.9)])
def test_blocks_are_bytes_to_other_libraries(dtype, share):
    values = normal(3, 5, 64)
    data = blocks_of(values, dtype)
    assert (data.dtype, data.shape) == (np.uint8, (3, 5, 2 * BLOCK_BYTES[dtype]))
    errors = np.abs(decoded(data, dtype) - values).reshape(-1, 32)
    assert (errors <= share * np.abs(values).reshape(-1, 32).max(axis=1, keepdims=True)).all()
    view = fa.Tensor(data, dtype=dtype)
    assert (view.dtype, view.shape) == (dtype, values.shape)
    assert np.array_equal(view.to("f64").numpy(), decoded(data, dtype))
    assert np.shares_memory(np.from_dlpack(view), data)


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "q4_0"), ("q4_0", "q8_0")])
def test_the_dense_call_reads_strided_blocks(types, q_len):
    q, *stored = qkv(q_len=q_len, dim=64, v_dim=32)
    by_token = [blocks_of(x.swapaxes(1, 2), dtype) for x, dtype in zip(stored, types, strict=True)]
    pairs = [(x.swapaxes(1, 2), dtype) for x, dtype in zip(by_token, types, strict=True)]
    out = fa.attention(q, *(fa.Tensor(*pair) for pair in pairs))
    assert_close(out, attend(q, *(decoded(*pair) for pair in pairs))[0])


def test_the_dense_call_takes_scales_and_other_floats():
    q, k, v = qkv()
    scales = np.abs(k).max(axis=3) / 127
    codes = np.round(k / scales[..., None]).astype(np.int8)
    v = v.astype(np.float16)
    expected = attend(q, codes * scales[..., None].astype(np.float64), v)[0]
    assert_close(fa.attention(q, codes, v, k_scales=scales), expected)
    with pytest.raises(fa.InvalidArgumentError, match="k_scales"):
        fa.attention(q, codes, v)


def test_products_may_be_bf16():
    q, k, v = qkv(q_len=100, dim=64)
    assert_close(fa.attention(q, k, v, products="bf16"), attend(q, k, v)[0], 3e-2)
    assert np.array_equal(fa.attention(q, k, v, products="exact"), fa.attention(q, k, v))
    with pytest.raises(fa.InvalidArgumentError, match="exact, bf16"):
        fa.attention(q, k, v, products="f8")


def test_bad_blocks_are_named():
    with pytest.raises(fa.InvalidArgumentError, match="multiple of 32"):
        fa.Tensor(normal(2, 48)).to("q8_0")
    with pytest.raises(fa.InvalidArgumentError, match="34"):
        fa.Tensor(np.zeros((2, 35), np.uint8), dtype="q8_0")
    with pytest.raises(fa.InvalidArgumentError, match="u8"):
        fa.Tensor(np.zeros((2, 34), np.float32), dtype="q8_0")
    with pytest.raises(fa.InvalidArgumentError, match="multiple of 32"):
        fa.KvCache([fa.LayerGroup([0], pages=2)], kv_heads=1, qk_dim=80, dtype="q4_0")
    with pytest.raises(fa.InvalidArgumentError, match="cannot be q8_0"):
        fa.attention(*qkv(dim=32, v_dim=32), out_dtype="q8_0")


@pytest.mark.parametrize("dtype, v_dtype", [("q8_0", None), ("q4_0", "q8_0"), ("i8", "bf16")])
def test_a_cache_serves_and_swaps(dtype, v_dtype):
    options = {"kv_heads": 2, "qk_dim": 64, "dtype": dtype, "v_dtype": v_dtype}
    cache = fa.KvCache([fa.LayerGroup([0], pages=4)], **options)
    q, k, v = normal(41, 4, 64), normal(41, 2, 64, seed=1), normal(41, 2, 64, seed=2)
    k[..., 5] += 100
    sequence = cache.add()
    cache.reserve({sequence: 40})
    cache.write(0, k[:40], v[:40])
    saved = cache.save(sequence)
    cache.release(sequence)

    other = fa.KvCache([fa.LayerGroup([0], pages=9)], **options)
    with pytest.raises(fa.InvalidArgumentError):
        other.restore(saved[:-1])
    sequence = other.restore(saved.tobytes())
    other.reserve({sequence: 1})
    other.write(0, k[40:], v[40:])
    keys, values = other.read(sequence, 0)
    assert np.abs(keys - k).max() < (0.6 if dtype == "q4_0" else 0.03)
    dense = (x.swapaxes(0, 1)[None] for x in (q[40:], keys, values))
    assert_close(other.attention(0, q[40:]), attend(*dense)[0][0].swapaxes(0, 1), 1e-4)
