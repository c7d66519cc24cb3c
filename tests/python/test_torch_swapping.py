"""torch.utils.swap_tensors takes a tensor that a call has read, as it has no reference left."""

import functools
import gc
import weakref

import needs
import pytest

torch = needs.package("torch")

import test_torch_tables as tables  # noqa: E402
from torch.utils import swap_tensors  # noqa: E402
from torch_oracle import KV, H, Q, check, score_mods, tensors  # noqa: E402

from flexattn.torch import (  # noqa: E402
    _pairs,
    create_block_mask,
    flex_attention,
    scaled_dot_product_attention,
)

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(autouse=True)
def swapping_and_no_collector():
    """A view in a cycle of references would count as a use of its tensor."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    gc.disable()
    yield
    gc.enable()
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("q_len", [3, Q])
def test_repeated_calls_see_the_new_values_and_free_the_old(q_len):
    q, k, v = tensors(q_len)
    slopes, ids, bias = torch.rand(H), torch.arange(KV) // 16, torch.randn(q_len, KV)
    score_mod = lambda s, b, h, q, kv: s + slopes[h] * (kv % 3)  # noqa: E731
    mask = create_block_mask(lambda b, h, q, kv: ids[q] == ids[kv], 1, 1, q_len, KV, "cpu", 16)
    for convert in (torch.clone, torch.Tensor.double, torch.Tensor.float):
        for _ in range(3):
            flex = flex_attention(q, k, v, score_mod, mask)
            sdpa = scaled_dot_product_attention(q, k, v, bias)
            check(flex, q, k, v, score_mod, mask.mask_mod)
            check(sdpa, q, k, v, lambda s, b, h, q, kv: s + bias[q, kv])
        for tensor in (slopes, ids, bias):
            old = weakref.ref(tensor.untyped_storage())
            swap_tensors(tensor, convert(tensor.roll(5)))
            assert old() is None
        for tensor in (q, k, v, mask.kv_indices):
            swap_tensors(tensor, tensor.clone())


@pytest.mark.parametrize("name", score_mods())
def test_after_a_step_of_training(name):
    q, k, v = tensors()
    parameters = []
    mod = score_mods("cpu", parameters)[name]
    with torch.no_grad():
        flex_attention(q, k, v, mod)
    if name != "custom op":
        loss = flex_attention(q.requires_grad_(), k, v, mod).sum()
        loss.backward()
    for tensor in parameters:
        swap_tensors(tensor, tensor.detach() / 2)
    with torch.no_grad():
        out = flex_attention(q, k, v, mod)
    check(out, q, k, v, mod)


@pytest.mark.parametrize("name", tables.MODS)
def test_a_module_is_loaded_and_converted_while_its_loss_is_held(name):
    parts, (q, k, v) = tables.Parts(), tensors(tables.Q, tables.KV)
    mod = functools.partial(tables.MODS[name][0], parts)
    loss = flex_attention(q, k, v, mod).sum()
    loss.backward()
    parts.load_state_dict({key: x / 2 for key, x in parts.state_dict().items()})
    with torch.no_grad():
        out = flex_attention(q, k, v, mod)
    check(out, q, k, v, functools.partial(tables.MODS[name][0], parts.double()))


def test_after_a_table_of_pairs_in_parts(monkeypatch):
    monkeypatch.setattr(_pairs, "_PART_ELEMENTS", 48 * tables.KV * 7)
    parts, inputs = tables.Parts(), tensors(tables.Q, tables.KV)

    def mod(s, b, h, q, kv):
        return s + (parts.own[0].T @ parts.two[0]((q / (kv + 1)).to(s.dtype)[None]).sin()).sum()

    loss = flex_attention(*inputs, mod).sum()
    loss.backward()
    parts.double()
    assert parts.own.grad.dtype is torch.float64
