"""The parts of the vLLM plugin that need no vLLM. `make check-vllm` runs it in the real one."""

import sys
import types

import needs
import numpy as np
import oracle
import pytest

torch = needs.package("torch")

import flexattn  # noqa: E402
import flexattn.vllm  # noqa: E402
from flexattn import _core  # noqa: E402
from flexattn.vllm import _step  # noqa: E402
from flexattn.vllm._pages import Pages, check_cache_dtype  # noqa: E402
from flexattn.vllm._settings import settings  # noqa: E402
from flexattn.vllm._step import Step, Variant  # noqa: E402

HEADS, KV_HEADS, DIM, V_DIM, BLOCK = 4, 2, 32, 16, 16
SLOPES = (0.5, 0.25, 0.125, 0.0625)
NEW, TOTAL = (1, 40, 5, 0), (70, 40, 33, 0)


@pytest.fixture(autouse=True)
def fresh_settings():
    yield
    settings.cache_clear()
    _step._options.cache_clear()


def check(variant, expected, *, paged=True, fp8=False, plans=None, seed=0, sinks=None, **step):
    """`expected(request)` gives the oracle's score mod and mask."""
    new = NEW if paged else TOTAL
    q, k, v = (
        [torch.from_numpy(oracle.normal(n, heads, dim, seed=seed)) for n in counts]
        for counts, heads, dim in ((new, HEADS, DIM), (TOTAL, KV_HEADS, DIM), (TOTAL, 2, V_DIM))
    )
    starts = torch.tensor(np.cumsum([0, *new]), dtype=torch.int32)
    kv = {"k": torch.cat(k), "v": torch.cat(v)}
    if paged:
        cache = torch.full((20, KV_HEADS, BLOCK, DIM + V_DIM), torch.nan)
        cache = cache.to(torch.float8_e4m3fn).view(torch.uint8) if fp8 else cache
        table = torch.from_numpy(np.random.default_rng(seed).permutation(20)).int().view(4, 5)
        rows = (table[:, :, None] * BLOCK + torch.arange(BLOCK)).flatten(1)
        slots = torch.cat([row[:n] for row, n in zip(rows, TOTAL, strict=True)])
        pages = Pages(DIM).of(cache, 0.5, 2.0)
        _core.write_slots(pages, slots, kv["k"], kv["v"], {})
        kv, step = pages, step | {"kv_lens": torch.tensor(TOTAL).int(), "page_table": table}
    if fp8:
        k, v = (
            [(x / scale).to(torch.float8_e4m3fn).float() * scale for x in xs]
            for xs, scale in ((k, 0.5), (v, 2.0))
        )
    out = torch.empty(sum(new), HEADS, V_DIM)
    made = Step({} if plans is None else plans, starts, **step)
    made.attend(variant, torch.cat(q), kv, out, {"scale": 0.3, "sinks": sinks})
    for request in range(3):
        shift = TOTAL[request] - new[request]
        score, mask = expected(request)
        wanted, _ = oracle.attend(
            *(x[request].transpose(0, 1)[None] for x in (q, k, v)),
            lambda s, b, h, i, j, score=score, shift=shift: score(s, h, i + shift, j),
            lambda b, h, i, j, mask=mask, shift=shift: mask(h, i + shift, j),
            0.3,
            sinks,
        )
        oracle.assert_close(out[starts[request] : starts[request + 1]], wanted[0].swapaxes(0, 1))


def plain(score, h, q, kv):
    return score


def causal(request):
    return plain, lambda h, q, kv: q >= kv


@pytest.mark.parametrize("fp8", [False, True])
def test_a_window_a_cap_alibi_and_sinks(fp8):
    def expected(request):
        return (
            lambda s, h, q, kv: 3 * np.tanh(s / 3) + np.array(SLOPES)[h] * (kv - q),
            lambda h, q, kv: (q >= kv) & (q - kv < 9),
        )

    check(Variant(HEADS, 9, 3.0, SLOPES), expected, fp8=fp8, sinks=torch.arange(4.0))


def test_an_encoder_looks_both_ways():
    def expected(request):
        return (
            lambda s, h, q, kv: s - np.array(SLOPES)[h] * abs(kv - q),
            lambda h, q, kv: abs(q - kv) < 9,
        )

    check(Variant(HEADS, 9, slopes=SLOPES), expected, paged=False, causal=False)


@pytest.mark.parametrize("window", [None, 7])
def test_causality_by_request(window):
    def expected(request):
        return plain, lambda h, q, kv: ((q >= kv) | (request == 1)) & (abs(q - kv) < (window or 99))

    check(Variant(HEADS, window), expected, causal=torch.tensor([True, False, True, True]))


def test_the_tokens_of_an_image_see_each_other():
    spans = {0: [(3, 9)], 1: [(2, 6), (20, 39)], 2: [(25, 30)]}

    def mask(request, q, kv):
        inside = [(a <= q) & (q <= z) & (a <= kv) & (kv <= z) for a, z in spans[request]]
        return np.any([q >= kv, *inside], axis=0)

    check(Variant(HEADS), lambda r: (plain, lambda h, q, kv: mask(r, q, kv)), spans=spans)


def test_a_new_step_is_planned_anew():
    plans = {}
    for seed in range(2):
        check(Variant(HEADS), causal, plans=plans, seed=seed)
    assert len(plans) == 1


def test_the_views_follow_the_cache_and_its_scales():
    pages, cache = Pages(DIM), torch.zeros(2, 1, BLOCK, 2 * DIM, dtype=torch.uint8)
    views = pages.of(cache, 1.0, 1.0)
    assert pages.of(cache, 1.0, 1.0) is views
    assert flexattn.Tensor(pages.of(cache, 1.0, 3.0)["v_scales"]).numpy()[1, 0, 5] == 3
    other = cache.clone()
    assert pages.of(other, 1.0, 3.0)["k"].layout()[0] == other.data_ptr()


def test_a_users_mods_see_true_positions_and_heads(monkeypatch):
    monkeypatch.setenv("FLEXATTN_SCORE_MOD", "score * 0.5 + 0.01 * h * kv - 0.1 * abs(q - 2 * kv)")
    monkeypatch.setenv("FLEXATTN_MASK_MOD", "(kv < 4) | (q - kv < 3 * h)")

    def expected(request):
        return (
            lambda s, h, q, kv: np.tanh(s / 3) * 1.5 + 0.01 * (h + 4) * kv - 0.1 * abs(q - 2 * kv),
            lambda h, q, kv: (q >= kv) & ((kv < 4) | (q - kv < 3 * (h + 4))),
        )

    check(Variant(HEADS, soft_cap=3.0, first_head=4), expected)
    with pytest.raises(flexattn.UnsupportedError, match="FLEXATTN_SCORE_MOD reads q, but why"):
        settings().refuse_reading(("b", "q"), "why")


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("FLEXATTN_SCORE_MOD", "score + * 2", "(?s)FLEXATTN_SCORE_MOD.*column 9"),
        ("FLEXATTN_MASK_MOD", "b == 0", "FLEXATTN_MASK_MOD reads b"),
        ("FLEXATTN_PRODUCTS", "fast", "exact, bf16 or int8"),
    ],
)
def test_bad_settings_are_refused(monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(flexattn.Error, match=words):
        settings()


def test_another_cache_type_is_refused():
    with pytest.raises(flexattn.UnsupportedError, match="no KV cache of type fp8_e5m2"):
        check_cache_dtype("fp8_e5m2")


def test_an_untested_version_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="0.330.0+cpu"))
    with pytest.raises(flexattn.UnsupportedError, match=r"but this is 0\.330\.0"):
        flexattn.vllm.register()
