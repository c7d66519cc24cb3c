"""What flexattn.torch reuses between calls, and that no change hides behind it."""

import collections
import dataclasses
import types
import weakref
from typing import NamedTuple
from unittest import mock

import needs
import pytest

torch = needs.package("torch")

from torch_oracle import KV, H, check, tensors  # noqa: E402

import flexattn.torch as ours  # noqa: E402
from flexattn.torch import _flex, _tracer, flex_attention  # noqa: E402


def runs_of(mod):
    """Checks two calls, and counts how often the second ran the mod."""
    q, k, v = tensors(q_len=3)
    check(flex_attention(q, k, v, mod), q, k, v, mod)
    with mock.patch.object(_tracer, "_run", wraps=_tracer._run) as spy:
        out = flex_attention(q, k, v, mod)
    check(out, q, k, v, mod)
    return spy.call_count


@dataclasses.dataclass(slots=True)
class Config:
    period: int = 3


class Pair(NamedTuple):
    gain: float
    table: torch.Tensor


class Layer(torch.nn.Module):
    gain = 0.5

    def __init__(self):
        super().__init__()
        self.config = Config()
        self.slopes = torch.nn.Buffer(torch.rand(H))
        self.inner = torch.nn.Embedding(KV, H).requires_grad_(False)

    @staticmethod
    def squash(x, *, cap=2.0):
        return cap * torch.tanh(x / cap)

    def distance(self, q, kv):
        return ((kv - q) % self.config.period).abs()

    def mod(self, s, b, h, q, kv):
        def bias():
            return self.inner.weight[kv, h] + self.slopes[h] * self.distance(q, kv)

        return self.squash(s) * self.gain + bias()


def test_a_mod_that_reads_attributes_runs_once_and_sees_every_change(monkeypatch):
    layer, other = Layer(), Layer()
    changes = [
        lambda: None,
        lambda: layer.slopes.mul_(3),
        lambda: setattr(layer, "slopes", torch.arange(H)),
        lambda: setattr(layer.config, "period", 5),
        lambda: setattr(layer, "config", types.SimpleNamespace(period=2)),
        lambda: setattr(layer, "inner", other.inner),
        lambda: monkeypatch.setattr(Layer, "gain", 2.0),
        lambda: setattr(layer, "gain", -1.0),
        lambda: monkeypatch.setitem(Layer.squash.__kwdefaults__, "cap", 0.5),
        lambda: monkeypatch.setattr(Layer, "distance", lambda self, q, kv: kv // 9),
        lambda: setattr(layer, "distance", other.distance),
    ]
    for change in changes:
        change()
        assert runs_of(layer.mod) == runs_of(other.mod) == 0
        assert runs_of(lambda *at: layer.mod(*at)) == 0


def test_callable_objects_modules_and_named_tuples_run_once():
    class Scaled:
        def __call__(self, s, b, h, q, kv):
            return s * self.pair.gain * settings.GAIN + self.pair.table[kv]

    mod, settings = Scaled(), types.ModuleType("settings")
    for mod.pair, settings.GAIN in [(Pair(g, torch.rand(KV)), 3 - g) for g in (1.0, 1.0, 0.25)]:
        assert runs_of(mod) == 0


def test_an_attribute_is_told_from_a_method_of_its_name():
    table = torch.rand(KV)

    def mod(s, b, h, q, kv):
        return s + source.abs()[kv]

    source = types.SimpleNamespace(abs=lambda: table)
    assert runs_of(mod) == 0
    source = -torch.rand(KV)
    assert runs_of(mod) == 1


def test_a_mod_that_runs_an_objects_code_runs_each_time():
    state = collections.UserList([1.0])

    class Lively:
        plain = 2.0
        computed = property(lambda self: state[0])

        def __getattr__(self, name):
            return state[0]

        def __getitem__(self, index):
            return state[0]

        def __bool__(self):
            return state[0] > 1

        def counting(self, s, b, h, q, kv):
            self.seen = True
            return s

        def swapping(self, s, b, h, q, kv):
            self = Spying()
            return s * self.plain

    class Spying:
        plain = 2.0

        def __getattribute__(self, name):
            return state[0]

    x, y, table = Lively(), Spying(), torch.ones(KV)
    mods = [
        lambda s, b, h, q, kv: s * x.computed,
        lambda s, b, h, q, kv: s * x.missing,
        lambda s, b, h, q, kv: s * x.plain * x[0],
        lambda s, b, h, q, kv: s * (x.plain if x else 1),
        lambda s, b, h, q, kv: s * (y if table.ndim else x).max,
        lambda s, b, h, q, kv: s * y.plain,
        lambda s, b, h, q, kv: s * (1 + table.requires_grad),
        x.counting,
        x.swapping,
    ]
    for state[0] in (1.0, 3.0):
        assert [runs_of(mod) for mod in mods] == [1] * len(mods)


def test_containers_properties_and_modules_run_once_and_see_every_change():
    class Settings:
        gain = property(lambda self: gains["outer"] * gains.get("inner")[0])

    def mod(s, b, h, q, kv):
        return s * settings.gain + buckets(kv // 9)[h]

    settings, gains = Settings(), {"outer": 1.0, "inner": [2.0]}
    buckets = torch.nn.Embedding(KV, H).requires_grad_(False)
    for change in (
        lambda: None,
        lambda: gains.update(outer=0.5),
        lambda: gains["inner"].insert(0, 3),
        lambda: setattr(buckets.weight, "data", torch.randn(KV, H)),
    ):
        change()
        assert runs_of(mod) == 0
    buckets.register_forward_hook(lambda _, __, out: out * 2)
    assert runs_of(mod) == 1


def test_a_mod_that_writes_to_a_list_runs_each_time():
    def mod(s, b, h, q, kv):
        seen[0] = True
        return s

    for _ in range(3):
        seen = [False]
        flex_attention(*tensors(), mod)
        assert seen[0]


@pytest.mark.parametrize("q_len", [3, 40])
def test_a_repeated_call_is_recalled_and_sees_every_change(q_len):
    state = types.SimpleNamespace(slopes=torch.rand(H), ids=torch.arange(KV) // 16, cap=2.0)
    state.inputs, state.scale, state.aux = tensors(q_len), None, ours.AuxRequest()

    def mask_mod(b, h, q, kv):
        return state.ids[q] == state.ids[kv]

    def score_mod(s, b, h, q, kv):
        return state.cap * (s / state.cap).tanh() + state.slopes[h] * (kv % 3)

    mask = ours.create_block_mask(mask_mod, None, None, q_len, KV, "cpu", 16)
    for change in (
        lambda: None,
        lambda: state.slopes.numpy().fill(0.3),
        lambda: state.ids.numpy().fill(0),
        lambda: setattr(state.ids, "data", torch.arange(KV) % 2),
        lambda: setattr(state, "cap", 0.5),
        lambda: setattr(state, "scale", 1.0),
        lambda: setattr(state, "inputs", tensors(q_len, dtype=torch.bfloat16)),
        lambda: setattr(state, "aux", ours.AuxRequest(lse=True, max_scores=True)),
        lambda: setattr(mask, "mask_mod", lambda b, h, q, kv: kv < 20),
        lambda: mask.kv_indices,
    ):
        change()
        options = {"scale": state.scale, "return_aux": state.aux}
        with mock.patch.object(_flex, "attend", wraps=_flex.attend) as spy:
            results = [flex_attention(*state.inputs, score_mod, mask, **options) for _ in range(3)]
        assert spy.call_count < 3
        check(results[0][0], *state.inputs, score_mod, mask.mask_mod, scale=state.scale)
        torch.testing.assert_close(results[2], results[0], rtol=0, atol=0)
    mask.kv_num_blocks.zero_(), mask.full_kv_num_blocks.zero_()
    assert not flex_attention(*state.inputs, score_mod, mask, **options)[0].any()


def test_a_recalled_call_is_still_checked_and_keeps_no_table():
    (q, k, v), table = tensors(), torch.zeros(KV)
    storage = weakref.ref(table.untyped_storage())
    for _ in range(3):
        ours.scaled_dot_product_attention(q, k, v, table)
    assert ours.scaled_dot_product_attention(q, k, v, table.requires_grad_()).requires_grad
    table.requires_grad_(False)
    with pytest.raises(RuntimeError, match="does not broadcast"):
        ours.scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:], table)
    with torch.autocast("cpu"):
        assert ours.scaled_dot_product_attention(q, k, v, table).dtype is torch.bfloat16
    k.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="freed or shrunk"):
        ours.scaled_dot_product_attention(q, k, v, table)
    del table
    assert storage() is None


def test_a_recalled_call_keeps_no_tensor_that_its_mod_only_measures():
    inputs, held = tensors(), [torch.zeros(7)]
    storage = weakref.ref(held[0].untyped_storage())
    for _ in range(3):
        flex_attention(*inputs, lambda s, b, h, q, kv: s / held[0].shape[0])
    held.clear()
    assert storage() is None


def test_a_negated_view_does_not_pass_for_its_tensor():
    (q, k, v), table = tensors(), torch.randn(KV)
    held = table.detach()
    for other in (table.detach(), torch._neg_view(table), table.detach()):
        torch.utils.swap_tensors(held, other)
        for _ in range(3):
            out = flex_attention(q, k, v, lambda s, b, h, q, kv: s + held[kv])
        check(out, q, k, v, lambda s, b, h, q, kv: s + held[kv])


def test_pytorchs_private_helpers_can_be_imported():
    from flexattn.torch import _create_empty_block_mask, _ModificationType, _vmap_for_bhqkv

    q, k, v = tensors()
    check(flex_attention(q, k, v, block_mask=_create_empty_block_mask(q, k)), q, k, v)
    assert _ModificationType.__module__ == _vmap_for_bhqkv.__module__ == ours.noop_mask.__module__
    with pytest.raises(AttributeError, match=r"flexattn\.torch.*flex_attention_hop"):
        _ = ours.flex_attention_hop
