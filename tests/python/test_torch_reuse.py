"""What flexattn.torch reuses between calls, and that no change hides behind it."""

import dataclasses
import types
from typing import NamedTuple
from unittest import mock

import needs
import pytest

torch = needs.package("torch")

from torch_oracle import KV, H, check, tensors  # noqa: E402

import flexattn.torch as ours  # noqa: E402
from flexattn.torch import _tracer, flex_attention  # noqa: E402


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
    state = [1.0]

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


def test_pytorchs_private_helpers_can_be_imported():
    from flexattn.torch import _create_empty_block_mask, _ModificationType, _vmap_for_bhqkv

    q, k, v = tensors()
    check(flex_attention(q, k, v, block_mask=_create_empty_block_mask(q, k)), q, k, v)
    assert _ModificationType.__module__ == _vmap_for_bhqkv.__module__ == ours.noop_mask.__module__
    with pytest.raises(AttributeError, match=r"flexattn\.torch.*flex_attention_hop"):
        _ = ours.flex_attention_hop
