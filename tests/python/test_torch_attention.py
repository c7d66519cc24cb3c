"""flex_attention and scaled_dot_product_attention, called eagerly."""

import functools
import inspect
import math
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import manual
import needs
import pytest

torch = needs.package("torch")

import torch.nn.attention.flex_attention as theirs  # noqa: E402
from torch.nn.attention.bias import causal_lower_right  # noqa: E402
from torch_oracle import (  # noqa: E402
    KV,
    B,
    H,
    Q,
    assert_near,
    causal,
    check,
    mask_mods,
    reference,
    score_mods,
    tensors,
)

import flexattn  # noqa: E402
import flexattn.torch as ours  # noqa: E402
from flexattn.torch import AuxRequest, create_block_mask, flex_attention  # noqa: E402
from flexattn.torch import scaled_dot_product_attention as sdpa  # noqa: E402


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_names_and_signatures():
    for name in [*theirs.__all__, "_identity", "_score_mod_signature", "_mask_mod_signature"]:
        mine, other = getattr(ours, name), getattr(theirs, name)
        # An older PyTorch lacks the last parameters.
        assert mine is other or parameters(mine)[: len(parameters(other))] == parameters(other)
    for name, method in inspect.getmembers(theirs.BlockMask, inspect.isroutine):
        if not name.startswith("__") or name in ("__getitem__", "__init__"):
            assert parameters(getattr(ours.BlockMask, name)) == parameters(method)
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    assert [(p[0], p[1].name == "KEYWORD_ONLY", p[2]) for p in parameters(sdpa)] == [
        (
            a.name,
            a.kwarg_only,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
        )
        for a in schema.arguments
    ]


def test_the_manuals_examples_run():
    for program in manual.programs_of("README.md") + manual.programs_of("docs/pytorch.md"):
        exec(program, {"__name__": "__main__"})


@pytest.mark.parametrize("name", score_mods())
def test_score_mods(name):
    q, k, v = tensors()
    mod = score_mods()[name]
    out = flex_attention(q, k, v, mod)
    check(out, q, k, v, mod)
    assert torch.equal(flex_attention(q, k, v, mod), out)


@pytest.mark.parametrize("name", mask_mods())
def test_mask_mods(name):
    q, k, v = tensors()
    mod = mask_mods()[name]
    mask = create_block_mask(mod, B, H, Q, KV, "cpu", (16, 8))
    check(flex_attention(q, k, v, block_mask=mask), q, k, v, None, mod)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("q_len", [1, Q])
def test_groups_scale_and_statistics(dtype, q_len):
    q, k, v = tensors(q_len, kv_heads=2, dtype=dtype)
    k, v = k[:1], v[:1, ..., :5]
    score_mod = score_mods()["alibi"]
    mask_mod = ours.or_masks(
        ours.and_masks(causal, lambda b, h, q, kv: h > 0), lambda b, h, q, kv: b > 0
    )
    mask = create_block_mask(mask_mod, B, H, q_len, KV, "cpu")
    arguments = (q, k, v, score_mod, mask, 0.3, True)
    expected = reference(q, k, v, score_mod, mask_mod, 0.3)
    out, aux = flex_attention(*arguments, return_aux=AuxRequest(lse=True, max_scores=True))
    assert (out.dtype, aux.lse.dtype, aux.max_scores.dtype) == (dtype, torch.float32, torch.float32)
    for actual, wanted in zip((out, *aux), expected, strict=True):
        assert_near(actual, wanted, dtype)
    assert torch.equal(flex_attention(*arguments, True)[1], aux.lse)
    assert flex_attention(*arguments, return_aux=AuxRequest())[1] == (None, None)


def test_kernel_options_change_nothing():
    q, k, v = tensors()
    names = (
        "PRESCALE_QK ROWS_GUARANTEED_SAFE BLOCKS_ARE_CONTIGUOUS SKIP_MASK_SCORE OUTPUT_LOGSUMEXP"
    )
    options = {**dict.fromkeys(names.split(), True), "fwd_BLOCK_M": 32, "BACKEND": "TRITON"}
    assert torch.equal(flex_attention(q, k, v, kernel_options=options), flex_attention(q, k, v))


def test_the_output_has_the_layout_of_the_query():
    q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors())
    out = flex_attention(q, k, v, ours._identity)
    assert out.stride() == q.stride()
    check(out, q, k, v)


def test_empty_and_meta_tensors():
    assert flex_attention(*tensors(device="meta")).shape == (B, H, Q, 16)
    assert flex_attention(*tensors(q_len=0)).shape == (B, H, 0, 16)
    mask = create_block_mask(causal, None, None, Q, 0, "cpu")
    assert not flex_attention(*tensors(kv_len=0), block_mask=mask).any()


def test_each_call_sees_current_values():
    q, k, v = tensors()
    slopes, state = torch.randn(H), {"gain": 1.0}

    def mod(s, b, h, q, kv):
        return s * state["gain"] + slopes[h] * (kv % 4)

    for step in range(5):
        check(flex_attention(q, k, v, mod), q, k, v, mod)
        if step == 0:
            slopes.mul_(2)
        elif step == 1:
            slopes.numpy()[:] = 0.25
        elif step == 2:
            slopes = torch.arange(H + 1)
        else:
            state["gain"] = -2


GAIN = 1.0
TABLE = torch.ones(KV)


def test_no_change_hides_behind_a_repeated_call(monkeypatch):
    q, k, v = tensors()
    number, table, other, pair = 0.0, torch.ones(KV), torch.ones(KV), (1, 2)
    items, layer = [1.0], torch.nn.Module()
    layer.max = 1.0

    def inner(s, factor=1.0):
        return s * factor

    def counting(s, b, h, q, kv):
        nonlocal calls
        calls += 1
        return s

    mods = [
        lambda s, b, h, q, kv: s * torch.copysign(s, number) + number * s,
        lambda s, b, h, q, kv: s * GAIN * TABLE[kv],
        lambda s, b, h, q, kv: s * table[kv] + other[kv] * table.shape[0] % 7,
        lambda s, b, h, q, kv: s * (table * 2)[kv],
        lambda s, b, h, q, kv: s * table.max() + table[0] * s,
        lambda s, b, h, q, kv: s * float(table[0]),
        lambda s, b, h, q, kv: s if table[0] == 1 else -s,
        lambda s, b, h, q, kv: s * items[0],
        lambda s, b, h, q, kv: s * layer.max,
        lambda s, b, h, q, kv: s * torch.is_grad_enabled(),
        lambda s, b, h, q, kv: inner(s) * pair[1],
        functools.partial(lambda s, b, h, q, kv, gain: s * gain, gain=1.0),
    ]

    def check_all():
        for mod in mods * 2:
            check(flex_attention(q, k, v, mod), q, k, v, mod)

    check_all()
    number, pair, items[0], layer.max = -0.0, (1, 3), 2.0, 2.0
    table.numpy()[:] = 0.5
    mods[-1].keywords["gain"] = 2.0
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    check_all()
    other = table
    inner.__defaults__ = (0.5,)
    monkeypatch.setitem(globals(), "TABLE", torch.arange(KV) % 3)
    with torch.no_grad():
        check_all()
    other = torch.rand(KV)
    table.data = torch.rand(KV + 1)
    inner.__code__ = (lambda s, factor: s.abs()).__code__
    check_all()
    calls = 0
    for _ in range(3):
        flex_attention(q, k, v, counting)
    assert calls == 3


def test_a_call_keeps_no_tensor_alive():
    q, k, v = tensors()
    table = torch.ones(KV)
    watched = weakref.ref(table.untyped_storage())
    flex_attention(q, k, v, lambda s, b, h, q, kv, table=table: s + table[kv])
    del table
    assert watched() is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(H, Q, 16)}, NotImplementedError, "4D"),
        ({"query": torch.ones(B, H, Q, 8)}, ValueError, "embedding dimension"),
        ({"query": torch.ones(B, 8, Q, 16)}, ValueError, "enable_gqa"),
        ({"query": torch.ones(B, 6, Q, 16), "enable_gqa": True}, ValueError, "multiple"),
        ({"query": torch.ones(3, H, Q, 16)}, ValueError, "batch size"),
        ({"query": torch.ones(B, H, Q, 16).half()}, ValueError, "float16"),
        ({"value": torch.ones(B, H, KV + 1, 16)}, ValueError, "length"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "not both"),
        ({"kernel_options": 3}, TypeError, "dict"),
        ({"block_mask": torch.ones(Q, KV)}, TypeError, "BlockMask"),
        (
            {"block_mask": create_block_mask(causal, 1, 1, 128, 256)},
            ValueError,
            "128 x 256.*45 x 70",
        ),
        ({"block_mask": create_block_mask(causal, 1, 2, Q, KV)}, ValueError, "2 heads"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("query", "key", "value"), tensors(), strict=True))
    with pytest.raises(error, match=message):
        flex_attention(**{**arguments, **change})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_derivatives_are_an_error():
    q, k, v = tensors()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        flex_attention(torch._make_dual(q, q.clone(), 0), k, v)


def test_inference_mode_and_autocast():
    mod = score_mods()["dense"]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        q, k, v = tensors()
        out = flex_attention(q, k, v, mod, create_block_mask(causal, None, None, Q, KV, "cpu"))
        plain = sdpa(q, k.bfloat16(), v)
    narrow = [t.bfloat16() for t in (q, k, v)]
    check(out, *narrow, mod, causal)
    check(plain, *narrow)


def test_calls_from_many_threads():
    q, k, v = tensors()
    mods = [lambda s, b, h, q, kv, gain=gain: s * gain + q % 3 * kv for gain in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda mod: flex_attention(q, k, v, mod), mods))
    for mod, result in zip(mods, results, strict=True):
        assert torch.equal(result, flex_attention(q, k, v, mod))


THREADS = """
import os, sys
import torch
from flexattn.torch import create_block_mask, flex_attention

def threads():
    return len(os.listdir("/proc/self/task"))

x = torch.ones(1, 16, 512, 16)
torch.set_num_threads(1)
before, modules = threads(), set(sys.modules)
mask = create_block_mask(lambda b, h, q, kv: q >= kv, 1, 1, 512, 512, "cpu")
flex_attention(x, x, x, lambda s, b, h, q, kv: s + x[b, h, q, 0], mask)
assert set(sys.modules) == modules, "a first call imports"
assert threads() == before, "one thread was asked for"
torch.set_num_threads(3)
torch.ones(1 << 22).exp()
shared = threads()
flex_attention(x, x, x)
assert threads() == shared > before, "PyTorch's threads serve"
with open("/proc/self/maps") as maps:
    paths = {line.split()[-1] for line in maps}
runtimes = [p for p in paths if os.path.basename(p).startswith(("libgomp", "libomp", "libiomp"))]
assert len(runtimes) == 1, runtimes
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_threads_are_pytorchs():
    subprocess.run([sys.executable, "-c", THREADS], check=True)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((2, 4, 9, 8), (2, 4, 13, 8), (2, 4, 13, 5), (2, 1, 9, 13), {}),
        ((2, 4, 9, 8), (2, 4, 13, 8), (2, 4, 13, 8), None, {"is_causal": True, "scale": 0.7}),
        ((2, 6, 13, 8), (2, 2, 9, 8), (2, 2, 9, 8), (6, 1, 9), {"enable_gqa": True}),
        ((2, 6, 9, 8), (2, 2, 13, 8), (2, 3, 13, 8), (9, 13), {"enable_gqa": True}),
        ((1, 1, 9, 8), (2, 4, 13, 8), (2, 1, 13, 8), (2, 4, 9, 1), {}),
        ((2, 4, 9, 8), (1, 1, 13, 8), (1, 1, 13, 8), (1, 13), {}),
        ((9, 8), (13, 8), (13, 8), (9, 13), {}),
        ((3, 9, 8), (13, 8), (3, 13, 8), (3, 9, 13), {}),
        ((2, 3, 4, 9, 8), (3, 4, 13, 8), (2, 1, 4, 13, 8), (2, 1, 1, 9, 13), {}),
        ((2, 3, 2, 1, 9, 8), (2, 3, 2, 1, 13, 8), (13, 8), (3, 2, 1, 1, 13), {}),
        ((2, 4, 0, 8), (2, 4, 13, 8), (2, 4, 13, 8), (0, 13), {}),
    ],
)
def test_sdpa(q, k, v, mask, options):
    torch.manual_seed(0)
    q, k, v = map(torch.randn, (q, k, v))
    masks = [None]
    if mask is not None:
        visible = torch.rand(mask) < 0.6
        masks += [visible, torch.randn(mask).masked_fill(~visible, -math.inf)]
    for mask in masks:
        wide = mask.double() if mask is not None and mask.is_floating_point() else mask
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = torch.nn.functional.scaled_dot_product_attention(
                q.double(), k.double(), v.double(), wide, **options
            )
        assert_near(sdpa(q, k, v, mask, **options), expected)


def test_sdpa_causal_forms():
    q, k, v = tensors()
    out = sdpa(q, k, v, causal_lower_right(Q, KV))
    check(out, q, k, v, None, lambda b, h, q, kv: q + KV - Q >= kv)
    keys = torch.arange(KV) % 3 == 1
    out = sdpa(q, k, v, keys, is_causal=True)
    check(out, q, k, v, None, lambda b, h, q, kv: keys[kv] & (q >= kv))


def test_sdpa_refusals():
    q, k, v = tensors()
    with pytest.raises(ValueError, match="dropout must be a probability"):
        sdpa(q, k, v, dropout_p=1.1)
    with pytest.raises(RuntimeError, match=r"\[45, 69\] does not broadcast"):
        sdpa(q, k, v, torch.ones(Q, KV - 1))
    with pytest.raises(RuntimeError, match="boolean or a float"):
        sdpa(q, k, v, torch.ones(Q, KV).int())
    with pytest.raises(RuntimeError, match="do not broadcast"):
        sdpa(q, k[:, :2], v[:, :2])
    with pytest.raises(RuntimeError, match="one dtype"):
        sdpa(q, k.half(), v)


@pytest.mark.skipif(ours._native.why_not_cuda() is None, reason="CUDA works")
def test_cuda_without_the_backend_says_why():
    with pytest.raises(flexattn.UnsupportedError, match=r"cuda:0.*FLEXATTN_WITH_CUDA"):
        ours._native._stream_for(torch.device("cuda:0"))
