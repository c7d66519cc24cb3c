"""The gradients of a mod's tables, in every way to run it. An unused entry adds nothing."""

import functools
import io
import math
from types import SimpleNamespace

import needs
import numpy as np
import pytest

torch = needs.package("torch")

from test_torch_tables import KV, MODS, Parts, Q, band  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.overrides import handle_torch_function, has_torch_function  # noqa: E402
from torch_oracle import B, H, assert_near, attend, tensors  # noqa: E402

from flexattn import InvalidArgumentError, UnsupportedError  # noqa: E402
from flexattn.torch import create_block_mask, flex_attention  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore:While compiling"
)


class Layer(torch.nn.Module):
    def __init__(self, mod):
        super().__init__()
        self.parts, self.mod = Parts(), mod

    def forward(self, q, k, v):
        mask = create_block_mask(band, B, H, q.shape[2], k.shape[2], "cpu")
        return flex_attention(q, k, v, functools.partial(self.mod, self.parts), mask)


def loss_of(out):
    return (out * torch.linspace(-1, 1, out.numel()).view(out.shape)).sum()


def gradients_of(out, module):
    parameters = dict(module.named_parameters())
    return torch.autograd.grad(loss_of(out), parameters, materialize_grads=True)


def check_gradients(found, mod, inputs):
    """Against those of `mod` in float64. A strict export has only the parameters that it uses."""
    wide = Layer(mod).double()
    expected = gradients_of(attend(*inputs, functools.partial(mod, wide.parts), band)[0], wide)
    assert any(wanted.any() for wanted in expected.values())
    for name, wanted in expected.items():
        scale = max(1, wanted.abs().max().item())
        assert_near(found.get(name, torch.zeros(wanted.shape)) / scale, wanted / scale)


def exported(layer, inputs, **options):
    """The program as a module, after it has been saved and loaded."""
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, tuple(inputs), **options), file)
    return torch.export.load(file).module()


def of_module(convert):
    def way(layer, inputs):
        module = convert(layer, inputs)
        return gradients_of(module(*inputs), module)

    return way


def compiled_in_place(module, _=None, backend="aot_eager"):
    torch._dynamo.reset()
    module.compile(backend=backend, fullgraph=True)
    return module


def exported_while_fixed(layer, inputs):
    return exported(layer.requires_grad_(False), inputs).requires_grad_()


def decomposed(layer, inputs):
    return torch.export.export(layer, tuple(inputs)).run_decompositions().module()


def of_function(differentiate):
    """`differentiate` takes the loss as a function of the parameters, and those."""

    def way(layer, inputs):
        def loss(parameters):
            return loss_of(torch.func.functional_call(layer, parameters, tuple(inputs)))

        return differentiate(loss, dict(layer.named_parameters()))

    return way


def mean_of_copies(loss):
    return lambda given: torch.vmap(loss)({n: torch.stack([x, x]) for n, x in given.items()}).mean()


def backward(loss, parameters):
    return torch.autograd.grad(loss(parameters), parameters, materialize_grads=True)


def batched_backward(loss, parameters):
    found = torch.autograd.grad(
        loss(parameters), parameters, torch.arange(2.0), is_grads_batched=True, allow_unused=True
    )
    return {n: torch.zeros_like(parameters[n]) if x is None else x[1] for n, x in found.items()}


def export_under_vmap(layer, inputs):
    way = of_function(lambda loss, given: backward(mean_of_copies(loss), given))
    return way(decomposed(layer, inputs), inputs)


WAYS = {
    "eager": of_module(lambda layer, _: layer),
    "export": of_module(exported),
    "batched gradients": of_function(batched_backward),
    "func.grad": of_function(lambda loss, given: torch.func.grad(loss)(given)),
    "vmap": of_function(lambda loss, given: backward(mean_of_copies(loss), given)),
    "func.grad of vmap": of_function(lambda f, given: torch.func.grad(mean_of_copies(f))(given)),
    "make_fx": of_function(lambda loss, given: backward(make_fx(loss)(given), given)),
    "compile": of_module(compiled_in_place),
    "strict export": of_module(functools.partial(exported, strict=True)),
    "export while fixed": of_module(exported_while_fixed),
    "decomposed export": of_module(decomposed),
    "compiled export": of_module(lambda layer, inputs: compiled_in_place(exported(layer, inputs))),
    "export under vmap": export_under_vmap,
}

# Where `distance` is negative, each has a value or a derivative that is not finite.
UNDEFINED = {
    "value": lambda m, b, h, q, distance: m.wide((distance + 1).log()[None])[h],
    "derivative": lambda m, b, h, q, distance: (m.c * (distance + 1).relu()).sqrt().add(1).lgamma(),
    "head": lambda m, b, h, q, distance: (m.w[h, b].exp() * (distance + 1)).log().median(),
    "chain": lambda m, b, h, q, distance: m.wide((m.c * distance + 1).log().cumsum(0)[None])[h],
    "pairs": lambda m, b, h, q, distance: m.two(((m.c * distance + 1).log() / (q + 1))[None])[h],
}


def cases(names, ways, is_quick):
    return [
        pytest.param(name, way, marks=() if is_quick(name, way) else pytest.mark.full)
        for name in names
        for way in ways
    ]


@pytest.mark.parametrize(
    ("name", "way"),
    cases(UNDEFINED, WAYS, lambda name, way: way in ("eager", "export") or name == "derivative"),
)
def test_a_masked_position_adds_nothing(name, way):
    def mod(m, s, b, h, q, kv, is_safe=False):
        distance = (q - kv).clamp(min=0) if is_safe else q - kv
        return s + UNDEFINED[name](m, b, h, q, distance.to(s.dtype))

    inputs = tensors(Q, KV)
    check_gradients(WAYS[way](Layer(mod), inputs), functools.partial(mod, is_safe=True), inputs)


@pytest.mark.parametrize("way", ["eager", "export"])
def test_nor_does_a_masked_row_of_nan(way):
    def mod(m, s, b, h, q, kv):
        return s + m.project(m.y[kv]).tanh() @ m.x[b, h, q]

    layer, inputs = Layer(mod), tensors(Q, KV)
    layer.parts.y.data[Q:] = math.nan
    check_gradients(WAYS[way](layer, inputs), mod, inputs)


@pytest.mark.parametrize(
    ("name", "way"),
    cases(
        [name for name, (_, has_table) in MODS.items() if has_table],
        ["export", "strict export"],
        lambda name, way: way == "export" and name in ("several results", "in place", "einsum"),
    ),
)
def test_an_exported_program_has_the_steps_of_its_tables(name, way):
    inputs = tensors(Q, KV)
    check_gradients(WAYS[way](Layer(MODS[name][0]), inputs), MODS[name][0], inputs)


def test_a_table_without_parameters_beside_one_under_autocast():
    def mod(m, s, b, h, q, kv):
        with torch.autocast("cpu"):
            learned = m.wide((q - kv + 1).to(s.dtype).log()[None])[h]
        return s * (kv + 2.0).digamma() + learned.float()

    layer, inputs = Layer(mod), tensors(Q, KV)
    expected = WAYS["eager"](layer, inputs)
    assert all(gradient.isfinite().all() for gradient in expected.values())
    for way in ("export", "decomposed export"):
        torch.testing.assert_close(WAYS[way](layer, inputs), expected, rtol=0.02, atol=0.02)


def test_the_steps_may_use_dynamic_sizes():
    def mod(m, s, b, h, q, kv, length, is_safe=False):
        distance = (q - kv).clamp(min=0) if is_safe else q - kv
        root = (m.c * distance.clamp(max=length % 3 + 1) + 1).sqrt()
        return s + (root * (9 / length)).lgamma()

    class Dynamic(Layer):
        def forward(self, q, k, v):
            mask = create_block_mask(band, B, H, q.shape[2], k.shape[2], "cpu")
            score_mod = functools.partial(mod, self.parts, length=k.shape[2])
            return flex_attention(q, k, v, score_mod, mask)

    lengths = [{2: torch.export.Dim.DYNAMIC}] * 3
    module, inputs = exported(Dynamic(mod), tensors(Q, KV), dynamic_shapes=lengths), tensors(9, 31)
    safe = functools.partial(mod, length=31, is_safe=True)
    check_gradients(gradients_of(module(*inputs), module), safe, inputs)


@pytest.mark.full
def test_inductor_takes_an_exported_program():
    def mod(m, s, b, h, q, kv, least=-KV):
        return s + UNDEFINED["chain"](m, b, h, q, (q - kv).clamp(min=least).to(s.dtype))

    inputs = tensors(Q, KV)
    module = compiled_in_place(exported(Layer(mod), inputs), backend="inductor")
    check_gradients(gradients_of(module(*inputs), module), functools.partial(mod, least=0), inputs)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize(
    "factor", [lambda c, h: (c * h + 1).lgamma(), lambda c, h: torch.gcd((9 * c).long(), h + 2)]
)
def test_mapped_parameters_are_not_taken_for_positions(factor, mode):
    inputs, gains = tuple(tensors(Q, KV)), torch.linspace(0.3, 0.9, H)
    layer = Layer(lambda m, s, b, h, q, kv: s * factor(m.c, h))

    def run(module, gain):
        return torch.func.functional_call(module, {"parts.c": gain}, inputs)

    with mode():
        module = exported(layer, inputs)
        torch.testing.assert_close(module(*inputs), layer(*inputs))
        with pytest.raises(UnsupportedError, match="run_decompositions"):
            torch.vmap(functools.partial(run, module))(gains)
        found = torch.vmap(functools.partial(run, decomposed(layer, inputs)))(gains)
    torch.testing.assert_close(found, torch.stack([run(layer, gain) for gain in gains]))


def test_numbers_of_numpy_are_saved():
    def mod(m, s, b, h, q, kv):
        return s + (m.c * kv * np.float32(0.5) + np.int64(2)).lgamma() / 9

    inputs = tensors(Q, KV)
    module = exported(Layer(mod), inputs)
    check_gradients(gradients_of(module(*inputs), module), mod, inputs)


@pytest.mark.parametrize(
    "name",
    ["torch.load", "torch.save", "torch.from_file", "aten.from_file.default", "torch.os.getcwd"],
)
def test_a_saved_step_can_only_compute(name):
    inputs = tuple(tensors(Q, KV))
    program = torch.export.export(
        Layer(lambda m, s, b, h, q, kv: s + (m.c * kv + 1).lgamma()), inputs
    )
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.flexattn.where_used.default
    )
    node.args = (*node.args[:-1], node.args[-1].replace("torch.Tensor.lgamma", name))
    module = program.module()
    with pytest.raises(InvalidArgumentError, match=f"calls {name}, which is no operation"):
        gradients_of(module(*inputs), module)


def test_a_step_that_cannot_be_saved_refuses_only_the_backward_pass():
    def own(x):
        return handle_torch_function(own, (x,), x) if has_torch_function((x,)) else x.lgamma()

    layer, inputs = Layer(lambda m, s, b, h, q, kv: s + own(m.c * kv + 1)), tensors(Q, KV)
    module = exported(layer, inputs)
    torch.testing.assert_close(module(*inputs), layer(*inputs))
    with pytest.raises(UnsupportedError, match=r"cannot be saved.*own"):
        gradients_of(module(*inputs), module)


@pytest.mark.parametrize("name", ["mlp of the distance", "deep fire"])
def test_each_entry_of_a_batch_has_its_own_gradient(name):
    parts, (q, k, v) = Parts(), tensors(Q, KV)

    def total(attention, gain):
        mod = functools.partial(
            MODS[name][0],
            SimpleNamespace(c=gain, two=parts.two, wide=lambda x: parts.wide(x * gain)),
        )
        return attention(q, k, v, mod).square().mean()

    gains = torch.tensor([0.3, 0.6])
    found = torch.vmap(torch.func.grad(functools.partial(total, flex_attention)))(gains)
    gain = gains[1].clone().requires_grad_()
    (batched,) = torch.autograd.grad(
        total(flex_attention, gain), gain, gains, is_grads_batched=True
    )
    parts.double()
    wide = gain.double()
    (expected,) = torch.autograd.grad(total(lambda *given: attend(*given)[0], wide), wide)
    torch.testing.assert_close(found[1].double(), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(batched.double(), expected * gains.double(), rtol=1e-3, atol=0)
