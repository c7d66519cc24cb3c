"""Tracing. A function is checked by what NumPy makes of the same function on real positions."""

import copy
import dataclasses
import functools
import math
import types
from typing import NamedTuple

import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

Q, K, V = qkv(q_len=9, kv_len=11)
TABLE = normal(4, 11)
SCALAR = np.array(3)


def check_score(traced, plain=None):
    expected, expected_lse = attend(Q, K, V, plain or traced)
    out, lse = fa.attention(Q, K, V, score_mod=traced, return_lse=True)
    assert_close(out, expected, 1e-4)
    assert_close(lse, expected_lse, 1e-4)


EXPRESSIONS = """
s + q - kv * 2 | 3 - s | 2 * s + (1 + q) | q / (kv + 1) | 5 / (kv + 1)
(q - kv) // 3 | 7 // (kv + 1) | (q - kv) % 3 | 7 % (kv + 1) | (q % 3) ** 2 | 2.0 ** -h
-s | +s | abs(s) | ~q | (q & 3) + (5 & kv) | (q ^ 3) + (5 ^ kv) | (q << 1) + (1 << h)
(kv >> 1) + (9 >> h) | q < kv | q <= kv | q > kv | q >= kv | q == kv | q != kv | 4 < kv
np.add(q, kv) | np.subtract(2, kv) | np.multiply(s, 2) | np.divide(kv, 2) | np.power(kv, 0.5)
np.floor_divide(kv, 2) | np.remainder(kv, 4) | np.negative(s) | np.abs(s) | np.square(s)
np.exp(s / 4) | np.exp2(s / 4) | np.log(kv + 1) | np.log2(kv + 1) | np.sqrt(kv) | np.tanh(s)
np.sin(kv) | np.cos(kv) | np.floor(kv / 4) | np.ceil(kv / 4) | np.sign(q - kv)
np.tan(kv / 9) | np.arcsin(kv / 11) | np.arccos(kv / 11) | np.arctan(s) | np.arctan2(q - 4, kv - 5)
np.sinh(s / 4) | np.cosh(s / 4) | np.arcsinh(s) | np.arccosh(kv + 1) | np.arctanh(kv / 11)
np.hypot(q, s) | np.log1p(kv) | np.expm1(s / 4) | np.log10(kv + 1) | np.isclose(q * 0.1, kv / 10)
np.isclose(3, kv, 0.2, atol=1) | sum(divmod(q - kv, 3)) | divmod(7, kv + 1)[1] | np.divmod(kv, 4)[0]
np.minimum(s, 0.5) | np.maximum(q, kv) | np.clip(s, -1, 0.5) | np.clip(s, a_min=0, a_max=None)
np.where(q > kv, s, -1) | np.where(kv % 2, s, 1) | np.logical_and(q, kv) | np.logical_or(q, kv)
np.logical_not(kv) | np.logical_xor(q, kv) | np.bitwise_or(q, kv) | np.invert(q > kv)
(kv / 3).astype(int) | kv.astype(bool) | kv.astype(np.float32) / 2
np.float32(2) * s | s * np.float64(2) | np.int64(4) > kv | s + np.True_ | SCALAR - kv | kv - SCALAR
TABLE[h, kv] | TABLE[h, -1] | TABLE[1][kv] | (TABLE * 2).T[kv, h] | TABLE[h, q - kv // 2]
TABLE.max() * s | s * len(TABLE) | TABLE[np.int32(1), kv] | TABLE[h, kv * SCALAR % 11]
"""


@pytest.mark.parametrize("text", EXPRESSIONS.strip().replace("\n", " | ").split(" | "))
def test_numpy_means_the_same_traced(text):
    check_score(eval(f"lambda s, b, h, q, kv: {text}"))


@pytest.mark.parametrize(
    "traced, text",
    [
        (
            lambda q, kv: fa.where((q > kv) | (kv == 0), q, 0.5),
            "where((q > kv) | (kv == 0), q, .5)",
        ),
        (lambda q, kv: (True | (q > 1)) & (4 | kv > 5), "(4 | kv) > 5"),
        (lambda q, kv: fa.clamp(q, max=3) + fa.clamp(kv, 1, 2), "min(q, 3) + clamp(kv, 1, 2)"),
        (lambda q, kv: fa.to_int(fa.sigmoid(q) * 9), "int(sigmoid(double(q)) * 9)"),
        (lambda q, kv: fa.to_bool(q) * fa.to_float(kv), "bool(q) * float(kv)"),
        (lambda q, kv: math.floor(q / 2) + fa.Expr(2), "floor(double(q) / 2) + 2"),
    ],
)
def test_functions_give_the_mod_that_text_does(traced, text):
    assert str(fa.ScoreMod(lambda s, b, h, q, kv: traced(q, kv))) == str(fa.ScoreMod(text))


TIMES, SECONDS = 1.7e9 + np.arange(11), 1_700_000_000 + 20 * np.arange(11)
BYTES = np.array([3, 250, 0, 128, 7, 99, 200, 1, 255, 64, 31], np.uint8)
SIGNED, WORDS, FLAGS = BYTES.view(np.int8), BYTES.astype(np.int32) << 23, BYTES % 2 == 1
TENTHS = np.arange(11, dtype=np.float32) / 10
PROMOTIONS = """
TIMES[kv] <= TIMES[q] | s + TIMES[kv] - TIMES[q] | SECONDS[q] / 60 - SECONDS[kv] / 60
np.floor(SECONDS[q] / 60) == SECONDS[kv] // 60 | SECONDS[kv] + TENTHS[q] - SECONDS[0]
TIMES[kv] > 1.7e9 + 4.5 | TIMES[kv] > TIMES[4] | SECONDS[kv].astype(float) % 7
TIMES[kv].astype(np.float32) - 1.7e9 | TENTHS[kv] <= 0.1 | TENTHS[kv] <= np.float64(0.1)
TENTHS[kv] <= float(TIMES[0] / 1.7e10) | (q + 2**24) * 1.0 - (kv + 2**24) | q * 0.1 > kv * 0.3
(BYTES[q] - BYTES[kv]) / 64 | (BYTES[q] - kv) / 64 | (BYTES[kv] + 10) // 64 | ~BYTES[kv] > 9
-BYTES[kv] > 9 | abs(SIGNED[kv]) > 0 | SIGNED[q] * SIGNED[kv] > 0 | (SIGNED[q] + BYTES[kv]) / 64
(BYTES[kv] << 2) % 7 | BYTES[kv] * np.uint8(3) % 7 | np.where(q > kv, BYTES[q], 1) * 2 % 7
BYTES[kv] * TENTHS[1] == np.float32(0.3) | (WORDS[kv] * 3 + WORDS[q]) % 7 | BYTES[kv] > -1
SECONDS[kv].astype(np.int32) * 2 > 0 | FLAGS[q] + FLAGS[kv] | FLAGS[kv] + (q > 3)
np.add(q > 1, kv > 1) | sum([FLAGS[q], FLAGS[kv]])
"""


@pytest.mark.parametrize("text", PROMOTIONS.strip().replace("\n", " | ").split(" | "))
def test_types_are_promoted_as_in_numpy(text):
    function = eval(f"lambda s, b, h, q, kv: {text}")
    check_score(function)
    check_score(fa.ScoreMod(function), function)


def test_positions_have_pythons_meaning_where_numpy_has_another_or_none():
    check_score(
        lambda s, b, h, q, kv: s - 2 ** -(h + 1) * abs(q - kv) + ((q > 1) + (kv > 1)),
        lambda s, b, h, q, kv: s - 0.5 ** (h + 1) * abs(q - kv) + (q > 1) + (kv > 1),
    )
    with pytest.raises(fa.ModFaultError):
        fa.attention(Q, K, V, score_mod=lambda s, b, h, q, kv: s + 2 ** (1 - h))


def test_every_function_of_the_table_is_there():
    assert {"exp", "logical_and", "stop_gradient"} <= set(fa.__all__)
    assert str(fa.ScoreMod(fa.stop_gradient(fa.leaves().score))) == "stop_gradient(score)"
    with pytest.raises(TypeError, match="log takes 1"):
        fa.log(2, 3)


def test_chained_indices_and_rows():
    left, right = normal(4, 9, 5), normal(11, 5)

    def plain(s, b, h, q, kv):
        return (left[h, q] * right[kv]).sum(-1) + left[h, q, 2]

    check_score(lambda s, b, h, q, kv: fa.dot(left[h][q], right[kv]) + left[h][q][2], plain)
    check_score(lambda s, b, h, q, kv: left[h, q, :] @ right[kv] + left[h][q, 2], plain)
    check_score(lambda s, b, h, q, kv: np.dot(left[h, q], right[kv]) + left[h, q][2], plain)


def read_global(h, kv):
    return TABLE[h, kv]


def with_table(table, s, b, h, q, kv):
    return s + table[h, kv]


class Model:
    def __init__(self):
        self.table = TABLE
        self.calls = 0

    def read(self, h, kv):
        return self.table[h, kv]

    def __call__(self, s, b, h, q, kv):
        assert isinstance(self, Model)
        self.calls += 1
        return s + self.read(h, kv)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    table: np.ndarray

    @property
    def same(self):
        return self.table


class Pair(NamedTuple):
    table: np.ndarray
    other: int


def reaching_a_table():
    table, model, slotted, pair = TABLE, Model(), Slotted(TABLE), Pair(TABLE, 1)
    nested = {"layers": [types.SimpleNamespace(bias=TABLE)]}
    module = types.ModuleType("settings")
    module.table = TABLE

    def recursive(s, b, h, q, kv, depth=2):
        return s + table[h, kv] if depth == 0 else recursive(s, b, h, q, kv, depth - 1)

    def passed_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    return {
        "cell": lambda s, b, h, q, kv: s + table[h, kv],
        "helper": lambda s, b, h, q, kv: s + read_global(h, kv),
        "inner function": lambda s, b, h, q, kv: s + (lambda: TABLE[h, kv])(),
        "default": lambda s, b, h, q, kv, t=TABLE: s + t[h, kv],
        "keyword default": lambda s, b, h, q, kv, *, t=TABLE: s + t[h, kv],
        "partial": functools.partial(with_table, TABLE),
        "callable": model,
        "method": model.__call__,
        "called object": lambda *args: model(*args),
        "attribute": lambda s, b, h, q, kv: s + model.table[h, kv],
        "method of a cell": lambda s, b, h, q, kv: s + model.read(h, kv),
        "slots": lambda s, b, h, q, kv: s + slotted.table[h, kv],
        "property": lambda s, b, h, q, kv: s + slotted.same[h, kv],
        "named tuple": lambda s, b, h, q, kv: s + pair.table[h, kv] * pair[1],
        "containers": lambda s, b, h, q, kv: s + nested["layers"][0].bias[h, kv],
        "module": lambda s, b, h, q, kv: s + module.table[h, kv],
        "recursion": recursive,
        "decorated": passed_on(lambda s, b, h, q, kv: s + table[h, kv]),
    }


@pytest.mark.parametrize("way", reaching_a_table())
def test_arrays_are_found_without_wrapping(way):
    check_score(reaching_a_table()[way], functools.partial(with_table, TABLE))


def test_tracing_calls_once_and_leaves_the_users_objects_alone():
    model = Model()
    mod = fa.ScoreMod(model)
    assert model.calls == 1 and model.table is TABLE
    assert np.shares_memory(mod.captures["table"].values.numpy(), TABLE)


def test_a_function_is_traced_at_each_call_and_a_mod_reads_live_values():
    gain, table = 1.0, normal(4, 11)

    def function(s, b, h, q, kv):
        return gain * s + table[h, kv] + table[0, q]

    mod = fa.ScoreMod(function)
    assert list(mod.captures) == ["table"]
    table *= 2
    check_score(mod, function)
    gain, table = 2.0, normal(4, 11, seed=5)
    check_score(function)


def test_similar_functions_are_not_taken_for_each_other():
    """The same operations on other constants, table sizes, types and patterns of sharing."""

    def function_of(first, second, gain):
        return lambda s, b, h, q, kv: s + gain * first[kv] - second[kv] + (first[-1] > second[-1])

    one, other = normal(11), normal(11, seed=1)
    for arguments in [
        (one, one, 1),
        (one, other, 1),
        (other, one, 1),
        (one, other, 0),
        (one, other, 2),
        (one, other, 2.5),
        (normal(20), other, 1),
        (np.arange(11) % 3, other, 1),
    ] * 2:
        check_score(function_of(*arguments))
    with pytest.raises(fa.ModFaultError, match="first"):
        fa.attention(Q, K, V, score_mod=function_of(normal(5), other, 1))
    for steps in (300, 301):
        check_score(lambda s, b, h, q, kv, n=steps: s + sum(kv * i for i in range(n)) % 5)


def test_text_round_trips_and_mods_nest():
    mod = fa.ScoreMod("score + bias[h, kv]", {"bias": fa.Captured(TABLE, "other")})
    check_score(fa.ScoreMod(str(mod), mod.captures), functools.partial(with_table, TABLE))
    check_score(
        lambda s, b, h, q, kv: mod(2 * s, b, 3 - h, q, kv),
        lambda s, b, h, q, kv: 2 * s + TABLE[3 - h, kv],
    )
    at = fa.leaves()
    assert repr(fa.MaskMod(at.q > at.kv)) == repr(fa.MaskMod("q > kv"))
    assert [x.type for x in (at.score, at.q, at.q > 1)] == ["float32", "int64", "bool"]


def make_array():
    return np.arange(9)


@pytest.mark.parametrize(
    "function, words",
    [
        (lambda b, h, q, kv: True if q > kv else kv == 0, "where"),
        (lambda b, h, q, kv: q >= kv and kv > 0, "where"),
        (lambda b, h, q, kv: max(q, kv) > 0, "where"),
        (lambda b, h, q, kv: math.tanh(q) > 0, "flexattn.tanh"),
        (lambda b, h, q, kv: [1, 2][h] > 0, "Captured"),
        (lambda b, h, q, kv: make_array()[q] > 0, "Captured"),
        (lambda b, h, q, kv: np.cbrt(q) > 0, "numpy.cbrt"),
        (lambda b, h, q, kv: np.cumsum(q) > 0, "numpy.cumsum"),
        (lambda b, h, q, kv: np.add(q, 1, dtype="i1") > 0, "dtype"),
        (lambda b, h, q, kv: q.astype(np.int8) > 0, "i8"),
        (lambda b, h, q, kv: q > TABLE, r"index the array of shape \(4, 11\)"),
        (lambda b, h, q, kv: TABLE[h] > 0, "TABLE.*2 indices"),
        (lambda b, h, q, kv: TABLE[h, q][0] > 0, "cannot be indexed"),
        (lambda b, h, q, kv: TABLE[h, 1:] > 0, "slice"),
        (lambda b, h, q, kv: q > 2**63, "64 bits"),
        (lambda b, h, q, kv: q - kv, "boolean"),
        (lambda b, h, q, kv: None, "NoneType"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(function, words):
    with pytest.raises(fa.ExpressionError, match=words):
        fa.MaskMod(function)


def test_a_fault_names_the_variable():
    short = normal(3)
    with pytest.raises(fa.ModFaultError, match="short"):
        fa.attention(Q, K, V, score_mod=lambda s, b, h, q, kv: s + short[h])


IDS, LENGTHS, VISIBLE = np.arange(11) // 4, np.array([3, 7]), normal(9, 11) > 0


@pytest.mark.parametrize(
    "mod, plain",
    [
        (fa.masks.causal(), lambda b, q, kv: kv <= q),
        (fa.masks.sliding_window(2), lambda b, q, kv: (kv <= q) & (kv > q - 2)),
        (fa.masks.window(1, 3), lambda b, q, kv: (kv >= q - 1) & (kv <= q + 3)),
        (fa.masks.prefix_lm(np.int64(4)), lambda b, q, kv: (kv <= q) | (kv < 4)),
        (fa.masks.prefix_lm([3, 7]), lambda b, q, kv: (kv <= q) | (kv < LENGTHS[b])),
        (fa.masks.document(IDS), lambda b, q, kv: IDS[q] == IDS[kv]),
        (fa.masks.chunked(3), lambda b, q, kv: q // 3 == kv // 3),
        (fa.masks.dilated(3), lambda b, q, kv: (q - kv) % 3 == 0),
        (fa.masks.padding(LENGTHS), lambda b, q, kv: kv < LENGTHS[b]),
        (fa.masks.neighborhood_2d(3, 4, 1, 4), lambda b, q, kv: q // 4 == kv // 4),
        (fa.masks.dense(VISIBLE), lambda b, q, kv: VISIBLE[q, kv]),
        (~fa.masks.causal() & "kv < 8", lambda b, q, kv: (kv > q) & (kv < 8)),
        ((lambda b, h, q, kv: kv == 9) | fa.masks.causal(), lambda b, q, kv: (kv == 9) | (kv <= q)),
    ],
)
def test_ready_made_masks(mod, plain):
    expected, _ = attend(Q, K, V, mask_mod=lambda b, h, q, kv: plain(b, q, kv))
    assert_close(fa.attention(Q, K, V, mask_mod=mod), expected)


@pytest.mark.parametrize(
    "mod, plain",
    [
        (fa.scores.alibi(4), lambda s, h, q, kv: s + 4.0 ** -(h + 1) * (kv - q)),
        (fa.scores.alibi(TABLE[:, 0]), lambda s, h, q, kv: s + TABLE[h, 0] * (kv - q)),
        (fa.scores.softcap(2), lambda s, h, q, kv: 2 * np.tanh(s / 2)),
        (fa.scores.relative_position(), lambda s, h, q, kv: s + q - kv),
        (
            fa.scores.bias_table(TABLE, 2),
            lambda s, h, q, kv: s + TABLE[h, np.clip(kv - q + 2, 0, 10)],
        ),
        (fa.scores.dense_bias(fa.Captured(TABLE[:, None])), lambda s, h, q, kv: s + TABLE[h, kv]),
        (fa.scores.compose("score + kv", "score / 4"), lambda s, h, q, kv: (s + kv) / 4),
    ],
)
def test_ready_made_scores(mod, plain):
    check_score(mod, lambda s, b, h, q, kv: plain(s, h, q, kv))


def test_a_model_that_holds_mods_can_be_deep_copied():
    table, weight = TABLE.copy(), fa.FrozenWeight.freeze(TABLE)
    model = types.SimpleNamespace(
        score=fa.ScoreMod(lambda s, b, h, q, kv: s + table[h, kv]),
        mask=fa.masks.causal(),
        blocks=fa.BlockMask.create("q >= kv", 9, 11),
        captured=fa.Captured(table),
        tensor=fa.Tensor(table),
        weight=weight,
    )
    twin = copy.deepcopy(model)
    table *= 2
    expected, _ = attend(
        Q,
        K,
        V,
        score_mod=lambda s, b, h, q, kv: s + table[h, kv],
        mask_mod=lambda b, h, q, kv: q >= kv,
    )
    assert_close(fa.attention(Q, K, V, score_mod=twin.score, block_mask=twin.blocks), expected)
    assert_close(fa.attention(Q, K, V, score_mod=twin.score, mask_mod=twin.mask), expected)
    np.testing.assert_array_equal(twin.captured.values, table)
    np.testing.assert_array_equal(twin.tensor, TABLE)
    np.testing.assert_array_equal(twin.weight.unpack(), TABLE)
