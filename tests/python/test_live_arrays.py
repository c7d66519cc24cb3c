"""What a kept mod computes from its arrays follows them, and is in their gradients."""

import collections
import functools
import math
import types

import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

Q, K, V = qkv(batch=1, q_len=5, kv_len=6)
GRAD_OUT = normal(1, 4, 5, 8)

# Each is a factor of the score, and reads `w`, which is [8], `m`, [6, 4], or `t`, of rank 0.
FORMULAS = """
w[0] | 1 / t | np.exp(w)[h] | w.sum() | w[::2][h] | m.T[h, kv] | float(t) | t.item() * w[-1]
w[h] * w[0] | math.sqrt(t) | m[2][h] | m[:, 1][kv - 6] | m.reshape(4, 6)[h, kv] | w[None, 4:][0, h]
(w[:4] * m)[kv, h] | (np.arange(8) * w)[h] | m.mean(axis=0)[h] | m.max(1, keepdims=True)[kv, 0]
(np.exp(w) / np.exp(w).sum())[h] | w[ids][kv] | sum(w) | max(t, 0.1) | w.tolist()[3]
np.where(w > 0, w, 0)[h] | np.asarray(w)[1] | w.astype(np.float32)[h] | np.clip(w, 0, None)[h]
w[ids[0]] | w[int(ids[0]) - 1] | m[1:][q] @ (m * 2)[kv] | fa.Captured(w * 2)[h] | normalized(w)[h]
"""
TABLES = "np.cumsum(w)[h] | np.sort(w)[0] | (m @ w[:4])[kv] | w[w > 0].sum() | with_zero(w)[h]"


def normalized(w):
    x = np.abs(w)
    x /= x.sum()
    return x


def with_zero(w):
    x = w.copy()
    x[0] = 0
    return x


def cases(text):
    return text.strip().replace("\n", " | ").split(" | ")


def function_of(text):
    """The mod, the same for the oracle, and their arrays."""
    arrays = {"w": normal(8) / 2, "m": normal(6, 4) / 2, "t": np.array(1.5)}
    arrays = {name: np.array(x, np.float64) for name, x in arrays.items()}
    scope = globals() | arrays | {"ids": np.array([3, 1, 4, 1, 5, 2]), "math": math}
    plain = text.replace("m[1:][q] @ (m * 2)[kv]", "(m[1:][q] * 2 * m[kv]).sum(-1)")
    texts = text, plain.replace("fa.Captured", "")
    return *(eval(f"lambda s, b, h, q, kv: s * ({x})", scope) for x in texts), scope


@pytest.mark.parametrize("text", cases(FORMULAS) + cases(TABLES))
def test_a_kept_mod_reads_its_arrays_at_each_call(text):
    function, plain, scope = function_of(text)
    mod, plan = fa.ScoreMod(function), fa.Plan(Q, K, V, score_mod=function)
    for _ in range(2):
        expected, _ = attend(Q, K, V, plain)
        for score_mod in (function, mod, fa.ScoreMod(str(mod), mod.captures)):
            assert_close(fa.attention(Q, K, V, score_mod=score_mod), expected, 1e-4)
        assert_close(plan.run(Q, K, V), expected, 1e-4)
        for name in "wmt":
            scope[name][...] = 0.7 - scope[name] * (-1 if name == "t" else 1)
        scope["ids"] += 1


def gradient_of(score_mod, name):
    out, lse = fa.attention(Q, K, V, score_mod=score_mod, return_lse=True)
    options = {"lse": lse, "score_mod": score_mod, "captures": [name]}
    return fa.attention_backward(Q, K, V, out, GRAD_OUT, **options).captures[name]


@pytest.mark.parametrize("text", cases(FORMULAS))
def test_no_term_is_missing_from_a_gradient(text):
    function, plain, scope = function_of(text)
    for name in {"w", "m", "t"}.intersection(function.__code__.co_names):
        array, direction = scope[name], normal(*scope[name].shape, seed=7)
        losses = []
        for step in (1e-3, -2e-3, 1e-3):
            array += step * direction
            losses.append((attend(Q, K, V, plain)[0] * GRAD_OUT).sum())
        for score_mod in (function, fa.ScoreMod(function)):
            actual = (gradient_of(score_mod, name) * direction).sum()
            assert actual == pytest.approx((losses[0] - losses[1]) / 2e-3, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("text", cases(TABLES))
@pytest.mark.parametrize("more", ["", " + w[h]"])
def test_a_gradient_that_cannot_be_followed_is_an_error(text, more):
    function, _, _ = function_of(text + more)
    for score_mod in (function, fa.ScoreMod(function)):
        with pytest.raises(fa.UnsupportedError, match="gradient of w cannot be followed"):
            gradient_of(score_mod, "w")


def test_a_run_rebinds_every_use_of_an_array_or_refuses():
    function, plain, scope = function_of("w[0] + np.exp(w)[h]")
    plan = fa.Plan(Q, K, V, score_mod=function)
    scope["w"] = scope["w"] * 2
    assert_close(plan.run(Q, K, V, captures={"w": scope["w"]}), attend(Q, K, V, plain)[0], 1e-4)
    plan = fa.Plan(Q, K, V, score_mod=function_of("w[0] + np.cumsum(w)[h]")[0])
    with pytest.raises(fa.UnsupportedError, match="cannot rebind w"):
        plan.run(Q, K, V, captures={"w": scope["w"]})


def test_combined_mods_that_read_one_array_treat_it_as_one():
    arrays = {"layer.w": normal(4)}
    first = fa.ScoreMod(lambda s, b, h, q, kv: s * arrays["layer.w"][h])
    second = fa.ScoreMod(lambda s, b, h, q, kv: s * arrays["layer.w"][0])
    both, other = fa.scores.compose(first, second), normal(4, seed=1)

    def function(s, b, h, q, kv):
        return s * arrays["layer.w"][h] * arrays["layer.w"][0]

    assert_close(gradient_of(both, "layer_w"), gradient_of(function, "layer_w"), 1e-4)
    assert_close(
        fa.Plan(Q, K, V, score_mod=both).run(Q, K, V, captures={"layer_w": other}),
        attend(Q, K, V, lambda s, b, h, q, kv: s * other[h] * other[0])[0],
    )


@pytest.mark.parametrize(
    "text",
    [
        "w[h] if t > 0 else 1",
        "w[h] + len(range(ids[0]))",
        "w[h] + len(w[w > 0])",
        "w[h] + np.float32(t)",
        "w[h] + (1, 2, 3, 4)[ids[0]]",
    ],
)
def test_a_value_that_python_needs_is_refused_only_if_the_mod_is_kept(text):
    function, plain, _ = function_of(text)
    assert_close(fa.attention(Q, K, V, score_mod=function), attend(Q, K, V, plain)[0], 1e-4)
    assert gradient_of(function, "w")[:4].all()
    for keep in (fa.ScoreMod, lambda mod: fa.Plan(Q, K, V, score_mod=mod)):
        with pytest.raises(fa.ExpressionError, match="fix its present value"):
            keep(function)


@pytest.mark.parametrize("text", ["w[:3][h]", "w[None][h, 0]", "(w[:3] * 2)[h]"])
def test_an_index_beyond_a_view_is_a_fault(text):
    with pytest.raises(fa.ModFaultError):
        fa.attention(Q, K, V, score_mod=fa.ScoreMod(function_of(text)[0]))


def test_a_mask_mod_is_live_and_a_block_mask_is_not():
    lengths = np.array([2, 4], np.int32)

    def function(b, h, q, kv):
        starts = np.cumsum(lengths)
        return (kv < lengths.max()) & ((q < starts[0]) == (kv < starts[:1][0]))

    def expected():
        return attend(Q, K, V, mask_mod=function)[0]

    mod, blocks, before = fa.MaskMod(function), fa.BlockMask.create(function, 5, 6), expected()
    live = blocks.with_live_mask_mod(function)
    lengths[:] = 3, 5
    assert_close(fa.attention(Q, K, V, block_mask=blocks), before)
    assert_close(fa.attention(Q, K, V, block_mask=live), expected())
    assert_close(fa.attention(Q, K, V, mask_mod=mod & "kv >= 0"), expected())
    assert_close(fa.attention(Q, K, V, block_mask=fa.BlockMask.create(mod, 5, 6)), expected())


def test_a_table_whose_shape_has_changed_is_an_error():
    function, _, scope = function_of("w[w < 9][h]")
    mod = fa.ScoreMod(function)
    scope["w"][0] = 10
    with pytest.raises(fa.InvalidArgumentError, match=r"had the shape \[8\], and now has \[7\]"):
        fa.attention(Q, K, V, score_mod=mod)


GAIN = np.array([1.0])


def hiding_places():
    class Settings:
        gain = GAIN

        @staticmethod
        def read():
            return GAIN[0]

        def __getitem__(self, key):
            return self.gain

    settings, name = Settings(), "".join(["ga", "in"])
    holder, cached = types.SimpleNamespace(gain=GAIN), functools.cache(lambda: GAIN)
    ordered, long = collections.OrderedDict(gain=GAIN), [0] * 300 + [GAIN]
    tensor, masked = fa.Tensor(GAIN), np.ma.array(GAIN)
    pair = collections.namedtuple("Pair", "gain other")(GAIN, 0)
    return {
        "class": lambda: Settings.gain[0],
        "static method": lambda: Settings.read() * settings.read() / settings.gain[0],
        "item": lambda: settings["gain"][0],
        "getattr": lambda: getattr(holder, name)[0],
        "vars": lambda: vars(holder)[name][0],
        "cached function": lambda: cached()[0],
        "ordered dictionary": lambda: ordered.get("gain")[0],
        "long list": lambda: long[-1][0],
        "Tensor": lambda: tensor.numpy()[0],
        "subclass": lambda: masked[0],
        "named tuple": lambda: pair[0][0],
    }


@pytest.mark.parametrize("way", hiding_places())
def test_a_kept_mod_finds_hidden_arrays(way):
    read = hiding_places()[way]
    mod = fa.ScoreMod(lambda s, b, h, q, kv: s * read())
    GAIN[0] += 0.25
    expected, _ = attend(Q, K, V, lambda s, b, h, q, kv: s * GAIN[0])
    assert_close(fa.attention(Q, K, V, score_mod=mod), expected, 1e-4)


CALLS = 0


@pytest.mark.parametrize("use", [fa.ScoreMod, lambda mod: fa.attention(Q, K, V, score_mod=mod)])
def test_assignments_are_kept(use):
    table, before = normal(4), CALLS
    state, log, original = {"table": table}, [table], table

    def function(s, b, h, q, kv):
        global CALLS
        nonlocal table
        CALLS += 1
        state["twice"] = table * 2
        log.append(1)
        table = table[::-1]
        return s * GAIN[0] + state["table"][h]

    use(function)
    assert before + 1 == CALLS and log[0] is original is state["table"] and log[1:] == [1]
    for actual, expected in ((state["twice"], original * 2), (table, original[::-1])):
        assert type(actual) is np.ndarray and np.array_equal(actual, expected)


def test_an_assignment_that_a_copy_would_miss_is_an_error():
    def count():
        global CALLS
        CALLS += 1

    with pytest.raises(fa.ExpressionError, match="changes CALLS"):
        fa.ScoreMod(lambda s, b, h, q, kv: count() or s * GAIN[0] * CALLS)


def test_a_kept_mod_cannot_write_to_its_arrays():
    for text in ("w.__setitem__(0, 1)", "np.exp(w, out=w)[h]", "w[:2].__iadd__(1)[0]"):
        function, _, scope = function_of(text)
        before = scope["w"].copy()
        with pytest.raises(fa.ExpressionError, match="cannot write"):
            fa.ScoreMod(function)
        assert np.array_equal(scope["w"], before)


def test_a_branch_on_the_type_is_numpys():
    def function(s, b, h, q, kv):
        assert isinstance(GAIN, np.ndarray) and np.isscalar(GAIN[0])
        return s - kv if isinstance(kv, np.ndarray) and not isinstance(q, int) else s

    for score_mod in (function, fa.ScoreMod(function)):
        assert_close(fa.attention(Q, K, V, score_mod=score_mod), attend(Q, K, V, function)[0])
