"""freeze on small modules, against float64, and all that must not give a stale result."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import needs
import pytest

import flexattn as fa

torch = needs.package("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from flexattn.torch import _products, freeze  # noqa: E402

X = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))
UNITS = {torch.float32: 2.0**-21, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


class Gated(nn.Module):
    def __init__(self, activation=None, width=70):
        super().__init__()
        self.gate, self.up = nn.Linear(24, width), nn.Linear(24, width, bias=False)
        self.act = activation or nn.SiLU()

    def forward(self, x):
        other = self.up(x)
        x = self.act(self.gate(x))
        return other * x


class Plain(Gated):
    def forward(self, x):
        x = self.gate(x)
        x = self.act(x)
        return x


class ReadsTheGateTwice(Gated):
    def forward(self, x):
        gate = self.gate(x)
        out = self.act(gate) * self.up(x)
        return out + gate


class ChangesItsInput(Gated):
    def forward(self, x):
        gate = self.act(self.gate(x))
        x = x + 1
        return gate * self.up(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(200, 24), nn.Linear(24, 200, bias=False)
        self.head.weight = self.embedding.weight
        self.q, self.k, self.v = nn.Linear(24, 24), nn.Linear(24, 8, bias=False), nn.Linear(24, 8)
        self.mlp, self.down = Gated(), nn.Linear(70, 24)

    def forward(self, x):
        x = x + self.embedding(torch.arange(x.shape[-2]))
        q, k, v = self.q(x), self.k(x), self.v(x)
        x = q + (k * v).view(-1).view(k.shape).repeat(1, 1, 3)
        return self.head(self.down(self.mlp(x)))


def pair(kind=Block, *arguments, dtype=torch.float32, **options):
    """A frozen model, and the same in float64."""
    torch.manual_seed(0)
    model = kind(*arguments).to(dtype)
    exact = copy.deepcopy(model).double().requires_grad_(False)
    return freeze(model, **options), exact


def assert_near(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def notes(model):
    return {entry.name: (entry.outcome, entry.reason) for entry in model.freeze_summary.entries}


def test_layers_of_one_input_are_one_product():
    model, exact = pair()
    with torch.profiler.profile() as profile:
        out = model(X)
    assert_near(out, exact(X.double()))
    operators = [event.name for event in profile.events()]
    # Those of q, k and v, of the gate, of `down` and of the head.
    assert operators.count("aten::new_empty") == 6
    assert not {"aten::linear", "aten::silu"} & set(operators)
    assert notes(model)["head"] == ("kept", "shared with embedding.weight")
    assert notes(model)["k"] == ("freed", "one product with q, v")
    assert "7 of 7 linear layers frozen" in str(model.freeze_summary)


@pytest.mark.parametrize("dtype", UNITS)
@pytest.mark.parametrize("kind", [Gated, Plain])
@pytest.mark.parametrize("act", [nn.SiLU(), nn.ReLU(), nn.GELU(), nn.GELU("tanh"), functional.gelu])
def test_an_activation_is_rounded_once(kind, act, dtype):
    model, exact = pair(kind, act, dtype=dtype)
    assert "lu" in notes(model)["gate"][1]
    x = (X * torch.tensor([0.01, 1, 4, 15, 50])[:, None]).to(dtype)
    expected, gate = exact(x.double()), x.double().abs() @ exact.gate.weight.abs().T + 1
    other = x.double().abs() @ exact.up.weight.abs().T if kind is Gated else 1
    error = (model(x).double() - expected).abs()
    rounding = UNITS[dtype] * expected.abs().clamp(min=torch.finfo(dtype).smallest_normal)
    assert (error <= rounding + 2.0**-21 * gate * other).all()
    assert model(torch.full((24,), torch.nan, dtype=dtype)).isnan().all()


def test_many_rows_and_none():
    model, exact = pair(Gated, None, 2500)
    x = torch.randn(24, 600).T
    assert_near(model(x), exact(x.double()))
    assert model(x[:0]).shape == (0, 2500)
    assert_near(model.up(x[:3]), exact.up(x[:3].double()))


@pytest.mark.parametrize("kind", [ReadsTheGateTwice, ChangesItsInput])
def test_what_only_looks_like_a_gate_is_none(kind):
    model, exact = pair(kind)
    assert "gated" not in notes(model)["gate"][1]
    assert_near(model(X), exact(X.double()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_waiting_result_is_only_for_the_same_values(mode):
    model, exact = pair()
    with mode():
        x = X.clone()
        model.q(x)
        x.numpy()[0, 0, 0] += 1
        assert_near(model.k(x), exact.k(x.double()))
        assert model.v(x) is not model.v(x)


def test_hooks_and_children_that_come_later_count():
    model, exact = pair()
    for change in (
        lambda m: m.mlp.gate.register_forward_hook(lambda _, __, out: out + 1),
        lambda m: m.mlp.gate._forward_hooks.clear(),
        lambda m: setattr(m.mlp, "act", nn.GELU()),
        lambda m: setattr(m.mlp, "act", nn.Tanh()),
        lambda m: m.mlp._modules.update(act=nn.SiLU(), gate=m.mlp.up, up=m.mlp.gate),
    ):
        change(model), change(exact)
        assert_near(model(X), exact(X.double()))


def test_layers_that_are_left_alone():
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    names = ("hooked", "normed", "patched", "skipped", "frozen")
    layers = {name: nn.Linear(8, 8) for name in names}
    layers |= {"own": Own(8, 8), "wide": nn.Linear(8, 8).double()}
    model = nn.ModuleDict(layers | {"attention": nn.MultiheadAttention(8, 2)})
    model.hooked.register_forward_pre_hook(lambda *_: None)
    nn.utils.parametrizations.weight_norm(model.normed)
    model.patched.forward = lambda x: x
    found = notes(freeze(model, skip="skip*"))
    assert found.pop("frozen") == ("freed", "")
    assert {outcome for outcome, _ in found.values()} == {"skipped"}
    assert found["attention.out_proj"][1] == "MultiheadAttention computes with its weight"
    with pytest.raises(fa.InvalidArgumentError, match="names no linear layer"):
        freeze(model, skip=["missing"])


def test_originals_are_freed_as_it_goes_and_packed_weights_with_the_model():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    storages = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
    alive, pack = [], fa.FrozenWeight.freeze

    def watch(*parts, **options):
        alive.append(sum(storage() is not None for storage in storages))
        return pack(*parts, **options)

    gc.disable()
    try:
        with mock.patch.object(fa.FrozenWeight, "freeze", watch):
            freeze(model)
        assert alive == [4, 3, 2, 1]
        product = weakref.ref(model[0]._flexattn_part.product)
        del model
        assert product() is None
    finally:
        gc.enable()


def test_the_original_values_can_be_saved():
    model, exact = pair(dtype=torch.bfloat16)
    state = pickle.loads(pickle.dumps(model.state_dict()))
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    torch.testing.assert_close(state, exact.bfloat16().state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(copy.deepcopy(model).to("cpu")(X.bfloat16()), model(X.bfloat16()))
    with pytest.raises(fa.UnsupportedError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(fa.UnsupportedError, match="cannot be exported"):
        torch.export.export(model, (X.bfloat16(),))


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"sparsity": 50}])
def test_lossy_packing(options):
    torch.manual_seed(0)
    model = nn.Linear(128, 128)
    original, x = model.weight.detach().clone(), torch.randn(3, 128)
    weight = freeze(model, **options).weight.double()
    if "sparsity" in options:
        assert torch.equal(weight, fa.prune_blocks(original, 50).double())
    else:
        assert 0 < (weight - original).abs().max() <= original.abs().max() / 253
    assert model.freeze_summary.packed_bytes < 0.6 * original.nbytes
    assert_near(model(x), functional.linear(x.double(), weight, model.bias.double()))
    with pytest.raises(fa.UnsupportedError, match="original values are gone"):
        model.state_dict()


CHANGES = {
    "in place": lambda m: m.q.weight.mul_(2),
    "data": lambda m: m.q.weight.data.zero_(),
    "a view": lambda m: m.q.weight.T[0].fill_(1),
    "an item": lambda m: m.q.weight.__setitem__(0, 1),
    "new data": lambda m: setattr(m.q.weight, "data", torch.ones(24, 24)),
    "out": lambda m: torch.neg(m.q.weight, out=m.q.weight),
    "a new weight": lambda m: setattr(m.q, "weight", nn.Parameter(torch.ones(24, 24))),
    "a bias": lambda m: m.v.bias.data.add_(1),
    "a new bias": lambda m: m.k.register_parameter("bias", nn.Parameter(torch.ones(8))),
    "the tied embedding": lambda m: m.embedding.weight.data.mul_(2),
    "loading": lambda m: m.load_state_dict(Block().state_dict()),
    "converting": lambda m: m.down.half(),
    "a functional call": lambda m: torch.func.functional_call(m, {"q.weight": torch.eye(24)}, X),
    "training": lambda m: m.train(),
    "gradients": lambda m: m.mlp.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_an_error(change):
    model, _ = pair()
    with pytest.raises((fa.Error, RuntimeError), match="frozen layer"):
        CHANGES[change](model), model(X)


WRITES = {
    "in place": lambda t: t.mul_(2),
    "data": lambda t: t.data.view(-1)[-1].add_(1),
    "numpy": lambda t: t.numpy().sort(0),
}


@pytest.mark.parametrize("name", ["embedding.weight", "k.weight", "v.bias", "mlp.up.weight"])
@pytest.mark.parametrize("way", ["older", "older state", "state"])
def test_a_write_from_outside_is_an_error(name, way):
    for write in WRITES.values():
        model = Block()
        held = model.get_parameter(name) if way == "older" else model.state_dict()[name]
        expected = freeze(model)(X)
        held = model.state_dict()[name] if way == "state" else held
        assert torch.equal(model(X), expected)
        write(held)
        del held
        for x in (X, X.clone().requires_grad_()):
            with pytest.raises(fa.InvalidArgumentError, match="has been changed"):
                model(x)


def test_new_data_for_an_older_parameter_is_an_error():
    layer = nn.Linear(24, 4)
    held = layer.weight
    freeze(layer)(X)
    held.data = held + 1
    with pytest.raises(fa.InvalidArgumentError, match="has been changed"):
        layer(X)


def test_what_is_held_outside_is_read_until_it_is_dropped():
    first, second = torch.randn(2, 400, 400)
    model = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400))
    model[0].weight, model[1].weight, x = nn.Parameter(first), nn.Parameter(second), first[0] + 1
    storage = weakref.ref(first.untyped_storage())
    del first, second
    expected = freeze(model)(x)
    assert storage() is None
    state = model.state_dict()
    with pytest.warns(UserWarning, match="slower while its weights are held"):
        assert torch.equal(model(x), expected)
    storage = weakref.ref(state["1.weight"].untyped_storage())
    del state
    assert torch.equal(model(x), expected)
    assert storage() is None


def test_autocast_derivatives_and_transforms():
    model, exact = pair()
    with torch.autocast("cpu"):
        out = model(X)
    assert out.dtype is torch.bfloat16
    assert_near(out, exact(X.double()), 0.1)
    with torch.inference_mode():
        assert_near(torch.vmap(model)(X[None])[0], exact(X.double()))
    x, wide = X.clone().requires_grad_(), X.double().requires_grad_()
    assert_near(*(torch.autograd.grad(m(t).mean(), t)[0] for m, t in ((model, x), (exact, wide))))
    with pytest.raises(RuntimeError, match="dtype"):
        model.q(X.half())


def test_compiled_in_one_graph():
    model, exact = pair()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with mock.patch.object(_products.Product, "unpack", None):
        assert_near(compiled(X), exact(X.double()))
    model.state_dict()["head.weight"].mul_(2)
    with pytest.raises(fa.InvalidArgumentError, match="has been changed"):
        compiled(X)
