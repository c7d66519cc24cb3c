"""Frozen weights, the store, safetensors files and the layer."""

import json
import weakref

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, attend, normal

import flexattn as fa

X, W = normal(3, 5, 40), normal(24, 40)


@pytest.mark.parametrize("dtype, tolerance", [(None, 0), (ml_dtypes.bfloat16, 2**-8), ("i8", 0.02)])
def test_linear(dtype, tolerance):
    weight = fa.FrozenWeight.freeze(W[:10], W[10:], dtype=dtype, gemm="builtin", max_isa="portable")
    assert (weight.shape, weight.provider, weight.isa) == ((24, 40), "builtin", "portable")
    assert_close(weight.unpack(), W, tolerance)
    bias, residual = normal(24), normal(3, 5, 24)
    expected = X.astype(np.float64) @ weight.unpack().T + bias + residual
    assert_close(fa.linear(X, weight, bias, residual=residual), expected)
    assert fa.linear(X, weight, bias, residual=residual, out=residual) is residual
    assert_close(residual, expected)
    with pytest.raises(TypeError, match="freeze"):
        fa.linear(X, W)


def test_given_scales_and_pruning():
    codes, scales = (W * 20).astype(np.int8), np.abs(normal(24))
    assert_close(fa.FrozenWeight.freeze(codes, scales=scales).unpack(), codes * scales[:, None])

    dense = normal(256, 256) * np.repeat([1, 9], 128).astype(np.float32)
    pruned = fa.prune_blocks(dense, 50, (128, 64))
    assert not pruned[:, :128].any() and np.array_equal(pruned[:, 128:], dense[:, 128:])
    sparse = fa.FrozenWeight.freeze(pruned, gemm="builtin")
    assert sparse.sparsity() == 50 and sparse.nbytes < dense.nbytes


def test_safetensors_round_trip(tmp_path):
    arrays = {"a": W.T, "b": W.astype(ml_dtypes.bfloat16), "none": np.zeros((0, 3), np.int32)}
    fa.save_safetensors(tmp_path / "file", arrays, {"format": "pt"})
    file = fa.SafetensorsFile(tmp_path / "file")
    assert (list(file), file.metadata, file.get("c")) == (list(arrays), {"format": "pt"}, None)
    for name, array in fa.load_safetensors(tmp_path / "file").items():
        assert array.dtype == arrays[name].dtype and np.array_equal(array, arrays[name])
    with pytest.raises(OSError, match="missing"):
        fa.SafetensorsFile(bytes(tmp_path) + b"/missing\xff")
    for use in (
        fa.SafetensorsFile,
        fa.AttentionLayer.count,
        lambda x: fa.AttentionLayer.load(x, 0),
    ):
        with pytest.raises(fa.InvalidArgumentError, match="null byte"):
            use(f"{tmp_path}/file\0.txt")


def test_a_tensor_of_another_dtype_leaves_the_rest_readable(tmp_path):
    arrays = {
        "F32": np.array([1.5], np.float32),
        "U64": np.array([[2**63, 1]], np.uint64),
        "F8_E5M2": np.array([0.75, -4], ml_dtypes.float8_e5m2),
        "F8_E8M0": np.array(8, ml_dtypes.float8_e8m0fnu),
        "F4": np.array([0x21], np.uint8),
    }
    header, data = {}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        shape = [2] if name == "F4" else array.shape
        header[name] = {"dtype": name, "shape": shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)

    loaded = fa.load_safetensors(tmp_path)
    raw = loaded.pop("F4")
    assert (raw.dtype, raw.shape, raw.data.numpy().tolist()) == ("F4", (2,), [0x21])
    assert len(loaded) == 4
    for name, array in loaded.items():
        assert array.dtype == arrays[name].dtype and np.array_equal(array, arrays[name])

    store = fa.Constants()
    store.load(tmp_path)
    assert (store["F32"].numpy()[0], store.kind("U64")) == (1.5, "unreadable")
    for use in (store.tensor, store.freeze):
        with pytest.raises(fa.UnsupportedError, match="'U64' has the unsupported dtype"):
            use("U64")


def test_the_store_frees_what_nothing_else_shares():
    store, own, tied = fa.Constants(), W.copy(), W.copy()
    alive = weakref.ref(own)
    store["own"], store["tied"], store["embedding"] = own, tied, tied
    store["held"] = held = W.copy()
    store["mask"] = fa.masks.causal()
    del own
    store.freeze("held")
    del store["held"]
    assert np.array_equal(held, W)
    report = store.freeze(["own", "tied", "mask"])
    outcomes = {entry.name: entry.outcome for entry in report.entries}
    assert outcomes == {"own": "freed", "tied": "kept", "mask": "skipped"}
    assert alive() is None and report.freed_bytes == W.nbytes and "tied" in str(report)

    assert [store.kind(name) for name in store] == ["tensor", "mask_mod", "frozen", "frozen"]
    assert np.array_equal(store["own"].unpack(), W) and np.array_equal(store.tensor("tied"), W)
    assert str(store["mask"]) == "q >= kv"
    del store["mask"]
    assert len(store) == 3
    with pytest.raises(KeyError):
        store["mask"]


TOKENS = normal(10, 32)
CHECKPOINT = {
    "attn.q_proj.weight": normal(32, 32) / 6,
    "attn.k_proj.weight": normal(16, 32) / 6,
    "attn.v_proj.weight": normal(16, 32, seed=1) / 6,
    "attn.out.weight": normal(20, 32) / 6,
    "attn.out.bias": normal(20),
    "attn.q_norm.weight": normal(8),
}
NAMES = {"output": "out", "k_norm": ""}
ROTARY = fa.Rotary(fa.rotary_frequencies(8, 100), factor=1.5)
CONFIG = fa.LayerConfig(
    heads=4, kv_heads=2, qk_dim=8, norm=fa.RmsNorm(0.1), rotary=ROTARY, mask_mod="q >= kv"
)


def normed(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * weight


def turned(x, first=slice(0, 4), second=slice(4, 8)):
    angles = np.arange(len(x))[:, None, None] * 100 ** (-np.arange(4) / 4)
    pairs = (x[..., first] + 1j * x[..., second]) * 1.5 * np.exp(1j * angles)
    result = np.empty(x.shape)
    result[..., first], result[..., second] = pairs.real, pairs.imag
    return result


def layer_output():
    q, k, v = ((TOKENS @ CHECKPOINT[f"attn.{x}_proj.weight"].T).reshape(10, -1, 8) for x in "qkv")
    heads = (turned(normed(q, normal(8))), turned(k), v)
    out, _ = attend(*(x.swapaxes(0, 1)[None] for x in heads), mask_mod=lambda b, h, q, kv: q >= kv)
    return out[0].swapaxes(0, 1).reshape(10, 32) @ CHECKPOINT["attn.out.weight"].T + normal(20)


def test_the_steps_alone():
    x = normal(10, 4, 8)
    assert_close(fa.rms_norm(x, normal(8), fa.RmsNorm(0.1, True)), normed(x, 1 + normal(8)))
    assert_close(fa.rms_norm(x, norm=fa.RmsNorm(0.1)), normed(x, 1))
    assert_close(fa.rotary(x, range(10), ROTARY), turned(x))
    interleaved = fa.Rotary(ROTARY.frequencies, "interleaved", 1.5)
    assert_close(fa.rotary(x, range(10), interleaved), turned(x, slice(0, 8, 2), slice(1, 8, 2)))


@pytest.mark.parametrize("source", ["weights", "file", "store"])
def test_a_layer_from_each_source(source, tmp_path):
    fa.save_safetensors(tmp_path / "file", CHECKPOINT)
    store = fa.Constants()
    store.load(tmp_path / "file")
    if source == "weights":
        *qkv, output, bias, norm = CHECKPOINT.values()
        weights = fa.FrozenWeight.freeze(*qkv), fa.FrozenWeight.freeze(output)
        layer = fa.AttentionLayer(CONFIG, *weights, output_bias=bias, q_norm=norm)
    else:
        found = store if source == "store" else tmp_path / "file"
        layer = fa.AttentionLayer.load(found, "attn.", CONFIG, names=NAMES)
    assert_close(layer(TOKENS, residual=normal(10, 20)), layer_output() + normal(10, 20), 1e-4)


@pytest.mark.parametrize("way", ["cache", "pages", "planned cache", "planned pages"])
def test_a_layer_decodes(way):
    store = fa.Constants()
    for name, array in CHECKPOINT.items():
        store[name] = array
    layer = fa.AttentionLayer.load(store, "attn.", CONFIG, names=NAMES)
    cache = fa.KvCache([fa.LayerGroup([0, 1], 4)], kv_heads=2, qk_dim=8, dtype="f32", page_size=4)
    sequence = cache.add()
    for new in (slice(0, 9), slice(9, 10)):
        cache.reserve({sequence: new.stop - new.start})
        if way.endswith("cache"):
            step, pages = fa.LayerStep.of(cache, 1), (cache, 1)
        else:
            step, pages = fa.LayerStep(cache.batch(), cache.layer(1)), (cache.layer(1),)
        if way.startswith("planned"):
            out = fa.LayerPlan(layer, TOKENS[new], step).run(layer, TOKENS[new], *pages)
        else:
            out = layer(TOKENS[new], step)
        assert_close(out, layer_output()[new], 1e-4)

    # The same slot, for a later step.
    plan = fa.LayerPlan(layer, TOKENS[new], step)
    cache.cancel()
    cache.reserve({sequence: 1})
    with pytest.raises(fa.InvalidArgumentError, match="current step"):
        plan.run(layer, TOKENS[new], *pages)
    if way.endswith("pages"):
        with pytest.raises(fa.InvalidArgumentError, match="current step"):
            layer(TOKENS[new], step)
    with pytest.raises(fa.InvalidArgumentError, match="never written"):
        cache.read(sequence, 1)
