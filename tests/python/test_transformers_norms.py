"""The RMS norms of a frozen model, which run in one pass."""

import copy
import pickle

import pytest
from tiny_models import torch, transformers
from torch import nn

from flexattn.torch import freeze

Llama = transformers.models.llama.modeling_llama.LlamaRMSNorm
UNITS = {torch.float32: 2.0**-23, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}


def frozen_norm(kind=Llama, size=37, dtype=torch.float32):
    torch.manual_seed(0)
    norm = kind(size, eps=1e-3)
    nn.init.normal_(norm.weight)
    return freeze(nn.Sequential(norm, nn.Linear(size, 4)).to(dtype))[0]


def exact(norm, x):
    x = x.double()
    return norm.weight.double() * x / (x.square().mean(-1, True) + norm.variance_epsilon).sqrt()


def takes_one_pass(norm, x):
    with torch.profiler.profile() as profile:
        norm(x)
    return "aten::rsqrt" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", UNITS)
@pytest.mark.parametrize("shape", [(1,), (2, 3, 37), (5, 64), (3, 700, 48), (2, 8191)])
def test_it_is_within_two_roundings(shape, dtype):
    norm = frozen_norm(size=shape[-1], dtype=dtype)
    x = (torch.randn(shape) * torch.logspace(-2, 2, shape[-1])).to(dtype)
    assert takes_one_pass(norm, x)
    tolerance = 2 * UNITS[dtype] + 2.0**-21
    tiny = torch.finfo(dtype).smallest_normal * UNITS[dtype] * 8
    torch.testing.assert_close(norm(x).double(), exact(norm, x), rtol=tolerance, atol=tiny)


def test_values_that_are_not_finite_stay_in_their_row():
    norm, x = frozen_norm(), torch.randn(4, 37)
    x[0, 36], x[1, 0], x[2] = torch.nan, torch.inf, 0
    torch.testing.assert_close(norm(x), exact(norm, x).float(), equal_nan=True)


def test_it_follows_its_module():
    norm, x = frozen_norm(), torch.randn(3, 37)
    norm(x)
    norm.weight.mul_(3)
    norm.variance_epsilon = 0.5
    twin = copy.deepcopy(norm)
    twin.weight = nn.Parameter(torch.randn(37), requires_grad=False)
    for module in (norm, twin):
        assert type(module).__name__ == "LlamaRMSNorm" and takes_one_pass(module, x)
        torch.testing.assert_close(module(x), exact(module, x).float())


def test_a_weight_is_what_the_attribute_gives():
    norm, x = frozen_norm(), torch.randn(3, 37)
    vars(norm)["weight"] = torch.randn(37)
    torch.testing.assert_close(norm(x), exact(norm, x).float())


def test_it_can_be_pickled_traced_and_exported():
    norm, x = frozen_norm(), torch.randn(3, 37)
    rows = {"hidden_states": {0: torch.export.Dim("rows")}}
    for twin in (
        pickle.loads(pickle.dumps(norm)),
        torch.fx.symbolic_trace(norm),
        torch.export.export(norm, (x,), dynamic_shapes=rows).module(),
    ):
        torch.testing.assert_close(twin(x), exact(norm, x).float())


def test_a_forward_that_only_instances_have_is_left_alone():
    class OfInstances:  # As that of TorchScript's modules.
        def __get__(self, module, kind):
            return module.weight.mul

    norm = frozen_norm(type("Odd", (Llama,), {"forward": OfInstances()}))
    assert torch.equal(norm(torch.ones(37)), norm.weight)


def test_a_later_patch_of_its_class_counts(monkeypatch):
    norm = frozen_norm()
    monkeypatch.setattr(Llama, "forward", lambda self, x: -x)
    assert norm(torch.ones(37)).eq(-1).all()


def test_pytorch_takes_all_other_calls():
    norm, x = frozen_norm(), torch.randn(37, 37)
    for given in (x.T, x.bfloat16(), x[:0], x[:, :1].contiguous(), x.clone().requires_grad_()):
        assert not takes_one_pass(norm, given)
        torch.testing.assert_close(norm(given), Llama.forward(norm, given))
    expected = exact(norm, x).float()
    torch.testing.assert_close(norm(hidden_states=x), expected)
    torch.testing.assert_close(torch.vmap(norm)(x), expected)
    torch.testing.assert_close(torch.compile(norm, backend="eager", fullgraph=True)(x), expected)


def test_only_the_same_formula_is_taken():
    models, x = transformers.models, torch.randn(3, 37)
    assert takes_one_pass(frozen_norm(models.qwen2.modeling_qwen2.Qwen2RMSNorm), x)
    for kind in (
        models.olmo2.modeling_olmo2.Olmo2RMSNorm,
        models.gemma.modeling_gemma.GemmaRMSNorm,
        models.t5.modeling_t5.T5LayerNorm,
    ):
        assert type(frozen_norm(kind)) is kind
