"""Arrays of other libraries on a GPU. The GPUs are those of the C++ tests' fake driver, which a new
process must load first. The calls have no queries or are refused, so they compile nothing."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from manual import BUILD
from test_arrays import Elsewhere

import flexattn as fa

DRIVER = BUILD / "tests/cuda/fake/libcuda.so.1"
HOST, CUDA, MANAGED = 1, 2, 13


class Producer(Elsewhere):
    """Notes the streams that it is asked to be ready on."""

    def __init__(self, shape, device=(CUDA, 0), dtype=np.float32):
        super().__init__(np.zeros(shape, dtype), device)
        self.streams = []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        return super().__dlpack__()


def arrays(count, device=(CUDA, 0)):
    return [Producer((1, 1, 0, 8), device) for _ in range(count)]


def check_streams():
    q, k, v, out = given = arrays(4)

    def streams_of(call, **options):
        for array in given:
            array.streams.clear()
        call(q, k, v, **options)
        return {stream for array in given for stream in array.streams}

    lengths = Producer((1,), (HOST, 0), np.int32)
    assert streams_of(fa.attention, out=out, stream=77, kv_lens=lengths) == {77}
    assert lengths.streams == [None]
    # DLPack forbids 0, and takes None for the default stream.
    assert streams_of(fa.attention, out=out, stream=0) == {None}
    plan = fa.Plan(q, k, v, stream=77)
    assert streams_of(plan.run, out=out) == {77}
    assert streams_of(plan.run, out=out, stream=88) == {88}
    assert streams_of(fa.attention, out=out) == {None}

    # It is refused for want of an lse, but only after its arrays are taken.
    backward = fa.attention_backward
    with pytest.raises(fa.InvalidArgumentError, match="lse"):
        streams_of(lambda *qkv: backward(*qkv, out, out, wrt={"q": arrays(1)[0]}, stream=99))
    assert k.streams == [99]


def check_managed_memory(driver):
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1)
    driver.cuCtxSetCurrent(context)
    managed = arrays(3, (MANAGED, 0))
    assert fa.Tensor(managed[0]).__dlpack_device__() == (CUDA, 1)
    assert "cuda:1" in fa.Plan(*managed).explain()
    fa.attention(*managed, out=arrays(1, (CUDA, 1))[0])


def check_refusals():
    q, pages = Producer((1, 1, 8)), Producer((1, 1, 4, 8))
    lists = {"q_starts": [0, 1], "kv_lens": [4], "page_table": np.zeros((1, 1), np.int32)}
    for stream in ({"window": 2, "first_tokens": 1}, {"first_positions": [1]}):
        batch = fa.RaggedBatch(**lists, **stream)
        with pytest.raises(fa.UnsupportedError, match=r"cuda: .* first_tokens or first_positions"):
            fa.ragged_attention(q, fa.KeyValues(pages, pages), batch, out=Producer((1, 1, 8)))


@pytest.mark.skipif(not DRIVER.exists(), reason="flexattn was built without CUDA")
def test_streams_refusals_and_managed_memory():
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    fake = ctypes.CDLL(str(DRIVER))
    check_streams()
    check_refusals()
    check_managed_memory(fake)
