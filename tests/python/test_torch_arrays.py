"""PyTorch's tensors in the package's own functions."""

import needs
import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

torch = needs.package("torch")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.float8_e4m3fn]
)
def test_views_share_memory_and_mean_the_same(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(dtype)[1:, ::2]
    back = fa.Tensor(tensor).torch()
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), (4, 2), dtype)
    assert fa.Tensor(tensor).to(torch.float64).numpy().tolist() == tensor.double().tolist()


def test_results_are_tensors_and_mods_close_over_them():
    q, k, v = (torch.from_numpy(x).bfloat16() for x in qkv())
    table = torch.nn.Parameter(torch.from_numpy(normal(4, 53)))
    limit = torch.tensor(40)

    def traced(s, b, h, q, kv):
        return torch.where(limit > kv, torch.tanh(s), limit / (kv + 1) - 1) + table[h][kv]

    out, lse = fa.attention(q, k, v, score_mod=traced, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    expected, _ = attend(
        *(x.float() for x in (q, k, v)),
        lambda s, b, h, q, kv: (
            np.where(kv < 40, np.tanh(s), 40 / (kv + 1) - 1) + normal(4, 53)[h, kv]
        ),
    )
    assert_close(out.float(), expected, 2e-2)
    assert set(fa.ScoreMod(traced).captures) == {"table", "limit"}


def test_what_dlpack_cannot_describe_is_refused():
    negated = torch.ones(3, dtype=torch.complex64).conj().imag
    for tensor in (negated, torch.ones(3).to_sparse(), torch.ones(3, device="meta")):
        with pytest.raises(fa.Error, match="array: "):
            fa.Tensor(tensor)
    with pytest.raises(fa.InvalidArgumentError, match="negative strides"):
        fa.Tensor(normal(3)[::-1]).torch()


def test_a_view_keeps_memory_that_its_tensor_gives_up():
    layer = torch.nn.Linear(1000, 1)
    before = layer.weight.tolist()
    storage = torch.multiprocessing.reductions.StorageWeakRef(layer.weight.untyped_storage())
    view = fa.Tensor(layer.weight)
    layer.bfloat16()
    assert not storage.expired()
    assert view.numpy().tolist() == before
    del view
    assert storage.expired()
