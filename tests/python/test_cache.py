import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, attend, normal

import flexattn as fa

GROUPS = [fa.LayerGroup([0], pages=8), fa.LayerGroup([1], pages=8, window=5)]
SIZES = {"kv_heads": 2, "qk_dim": 16, "v_dim": 8, "page_size": 4}
Q, K, V = normal(14, 4, 16), normal(14, 2, 16), normal(14, 2, 8)


def expected(mask_mod):
    dense = (x.swapaxes(0, 1)[None] for x in (Q, K, V))
    return attend(*dense, mask_mod=mask_mod)[0][0].swapaxes(0, 1)


def test_a_window_keeps_the_first_tokens_of_a_sequence_that_starts_late():
    cache = fa.KvCache([fa.LayerGroup([0], 4, window=3, first_tokens=2)], dtype="f32", **SIZES)
    sequence = cache.add(1001)
    wanted = expected(lambda b, h, q, kv: (q >= kv) & ((q - kv < 3) | (kv < 2)))
    for token in range(14):
        new = slice(token, token + 1)
        cache.reserve({sequence: 1})
        cache.write(0, K[new], V[new])
        cache.trim()
        assert_close(fa.ragged_attention(Q[new], cache.layer(0), cache.batch()), wanted[new])
    assert cache.length(sequence) == 1015
    assert cache.batch().page_table.shape == (1, 2)


@pytest.mark.parametrize(
    "dtype, tolerance", [(np.float32, 2e-5), (None, 2e-2), ("i8", 5e-2), ("fp8_e4m3", 0.2)]
)
def test_prefill_then_decode(dtype, tolerance):
    cache = fa.KvCache(GROUPS, dtype=dtype, **SIZES)
    sequence = cache.add()
    wanted = [
        expected(lambda b, h, q, kv: q >= kv),
        expected(lambda b, h, q, kv: (q >= kv) & (q - kv < 5)),
    ]
    for new in (slice(0, 12), slice(12, 13), slice(13, 14)):
        cache.reserve({sequence: new.stop - new.start})
        for layer in range(cache.layers):
            cache.write(layer, K[new], V[new])
            out = cache.attention(layer, Q[new], mask_mod="q >= kv")
            assert_close(out, wanted[layer][new], tolerance)
            step = cache.layer(layer), cache.batch(cache.group_of(layer))
            assert np.array_equal(fa.ragged_attention(Q[new], *step, mask_mod="q >= kv"), out)
    assert (cache.length(sequence), cache.first_held(sequence, 1)) == (14, 8)
    assert_close(cache.read(sequence, 1)[1], V[8:], tolerance)


def test_a_drafted_tree_and_the_life_of_sequences():
    cache = fa.KvCache(GROUPS[:1], dtype="f32", **SIZES)
    first = cache.add()
    assert cache.pages_needed({first: 14}) == 4
    cache.reserve([(first, 14)])
    cache.write(0, K, V)
    parents = [*range(-1, 12), 11]
    out = cache.attention(0, Q, parents=parents)
    assert_close(out, expected(lambda b, h, q, kv: (q >= kv) & ((q != 13) | (kv != 12))))

    cache.keep(first, 12, [1])
    second = cache.fork(first, 6)
    cache.truncate(second, 5)
    assert np.array_equal(cache.read(first, 0)[0], K[[*range(12), 13]])
    assert np.array_equal(cache.read(second, 0)[0], K[:5])
    with pytest.raises(fa.CacheFullError):
        cache.reserve({second: 100})
    cache.release(first)
    assert cache.pages_free() == 6
    with pytest.raises(fa.InvalidArgumentError, match="unknown"):
        cache.length(first)


@pytest.mark.parametrize("own_memory", [False, True])
def test_what_it_hands_out_outlives_the_step_and_the_cache(own_memory):
    options = {"dtype": "f32", **SIZES}
    # Large enough that freeing it would unmap it.
    memory = np.empty(fa.KvCache.bytes_needed(GROUPS, **options) + 2**26, np.uint8)
    cache = fa.KvCache(GROUPS, memory=memory if own_memory else None, **options)
    sequence = cache.add()
    cache.reserve({sequence: 14})
    cache.write(0, K, V)
    pages, batch, slots = cache.layer(0), cache.batch(), cache.slots()
    assert np.shares_memory(pages.k.numpy(), memory) == own_memory
    cache.reserve({sequence: 1})
    del cache, memory
    assert batch.kv_lens.tolist() == [14]
    assert np.array_equal(pages.k.numpy()[slots // 4, :, slots % 4], K)


def test_latent_cache():
    cache = fa.KvCache(GROUPS[:1], kv_heads=1, qk_dim=16, v_dim=8, latent=True, dtype="f32")
    cache.reserve({cache.add(): 14})
    cache.write(0, K[:, :1])
    dense = (x.swapaxes(0, 1)[None] for x in (Q, K[:, :1], K[:, :1, :8]))
    assert_close(cache.attention(0, Q), attend(*dense)[0][0].swapaxes(0, 1))


def test_pages_of_the_callers():
    k_pages, v_pages = (np.zeros((5, 2, 4, dim), ml_dtypes.float8_e4m3fn) for dim in (16, 8))
    pages = fa.KeyValues(k_pages, v_pages, *np.ones((2, 5, 2, 4), np.float32))
    slots = np.arange(19, 5, -1)
    fa.write_slots(pages, slots, K, V)
    stored = k_pages.astype(np.float32) * pages.k_scales[..., None]
    assert_close(stored[slots // 4, :, slots % 4], K, 0.07)
    values = np.empty_like(V)
    fa.read_slots(pages, slots, None, values)
    assert_close(values, V, 0.07)


def used_cache():
    """Its pages hold 768, from a sequence that has been released."""
    cache = fa.KvCache([fa.LayerGroup([0, 1], pages=4)], dtype="f32", **SIZES)
    before = cache.add()
    cache.reserve({before: 14})
    for layer in range(2):
        cache.write(layer, K, np.full_like(V, 768))
    cache.release(before)
    return cache


def test_a_step_that_was_not_written_is_an_error_and_can_be_taken_back():
    cache = used_cache()
    sequence = cache.add()
    cache.reserve({sequence: 4})
    with pytest.raises(fa.InvalidArgumentError):
        cache.write(0, K, V)
    cache.reserve({sequence: 4})
    cache.write(0, K[:4], V[:4])
    for call in (lambda: cache.attention(0, Q[:4]), lambda: cache.read(sequence, 0)):
        with pytest.raises(fa.InvalidArgumentError, match="never written"):
            call()
    cache.cancel()
    assert cache.length(sequence) == 4


def test_the_callers_own_code_may_fill_the_pages():
    cache = used_cache()
    cache.reserve({cache.add(): 14})
    page, offset = np.divmod(cache.slots(), 4)
    cache.layer(0).k.numpy()[page, :, offset] = K
    with pytest.raises(fa.InvalidArgumentError, match="never written"):
        cache.attention(0, Q)
    cache.layer(0).v.numpy()[page, :, offset] = V
    assert_close(cache.attention(0, Q), expected(None))
    assert np.isnan(cache.layer(1).v.numpy()[page, :, offset]).all()


def test_a_plan_a_batch_and_slots_end_with_their_step():
    cache = used_cache()
    first, pages = cache.add(), cache.layer(0)
    cache.reserve({first: 2})
    batch, slots = cache.batch(), cache.slots()
    plan = fa.Plan(Q[:2], pages, batch)
    cache.release(first)
    cache.reserve({cache.add(): 2})
    cache.write(0, K[:2], V[:2])
    assert np.array_equal(cache.slots(), slots)
    for call in (
        lambda: plan.run(Q[:2], pages),
        lambda: fa.ragged_attention(Q[:2], pages, batch),
        lambda: fa.write_slots(pages, slots[1:], K[:1], V[:1]),
    ):
        with pytest.raises(fa.InvalidArgumentError, match="current step"):
            call()
