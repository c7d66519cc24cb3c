"""How arrays enter and leave, and how long they live."""

import ctypes
import gc
import mmap
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa

DTYPES = {
    "f32": np.float32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f64": np.float64,
    "bool": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "u8": np.uint8,
    "u16": np.uint16,
    "u32": np.uint32,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
}


@pytest.mark.parametrize("name", DTYPES)
def test_views_share_memory_and_mean_the_same(name):
    array = np.arange(12).reshape(3, 4).astype(DTYPES[name])[::-1, ::2]
    tensor = fa.Tensor(array)
    assert (tensor.dtype, tensor.shape, tensor.device) == (name, (3, 2), "cpu")
    assert tensor.numpy().__array_interface__ == array.__array_interface__
    assert np.array_equal(tensor.to("f64"), array.astype(np.float64))
    assert fa.Tensor(Foreign(tensor)).numpy().__array_interface__ == array.__array_interface__


def test_any_strides_and_read_only_inputs():
    q, k, v = qkv()
    q, k, v = q[:, ::-1], np.broadcast_to(k[:1], k.shape), v[..., ::-1]
    q.flags.writeable = False
    out = np.empty((8, 37, 4, 2), np.float32).T
    assert fa.attention(q, k, v, out=out) is out
    assert_close(out, attend(q, k, v)[0])
    assert not fa.Tensor(q).numpy().flags.writeable
    assert not np.from_dlpack(fa.Tensor(q)).flags.writeable


def test_outputs_that_would_lose_the_result_are_refused():
    out = np.zeros((2, 4, 37, 8), np.float32)
    out.flags.writeable = False
    with pytest.raises(fa.InvalidArgumentError, match="out"):
        fa.attention(*qkv(), out=out)
    assert not out.any()
    with pytest.raises(fa.InvalidArgumentError, match="lse"):
        fa.attention(*qkv(), lse=list(np.zeros((2, 4, 37), np.float32)))


def test_misaligned_memory_is_refused():
    with pytest.raises(fa.InvalidArgumentError, match="align"):
        fa.Tensor(np.zeros(9, np.uint8)[1:].view(np.float32))


@pytest.mark.parametrize("name", [name for name in DTYPES if np.dtype(DTYPES[name]).itemsize > 1])
def test_another_byte_order_is_refused(name):
    with pytest.raises(fa.InvalidArgumentError, match="byte order"):
        fa.Tensor(np.zeros(3, np.dtype(DTYPES[name]).newbyteorder()))


def test_read_only_memory_leaves_only_with_its_flag():
    tensor = fa.Tensor(np.frombuffer(b"abcd", np.uint8))
    for options in ({}, {"max_version": (0, 8)}):
        with pytest.raises(BufferError, match="read-only"):
            tensor.__dlpack__(**options)
    copy = np.from_dlpack(tensor, copy=True)
    copy[0] = 0
    assert bytes(tensor.numpy()) == b"abcd"


def test_viewed_memory_cannot_be_taken_away():
    table, mapping = np.ones(8, np.float32), mmap.mmap(-1, 16)
    mods = [fa.scores.alibi(table[4:]), fa.scores.alibi(np.ndarray(4, np.float32, mapping))]
    with pytest.raises(ValueError, match="cannot resize"):
        table.resize(1 << 20, refcheck=False)
    with pytest.raises(BufferError):
        mapping.close()
    del mods
    table.resize(1 << 20, refcheck=False)
    mapping.close()


class Foreign:
    """An array of another library, which speaks the older DLPack."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self):
        return self.array.__dlpack__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def asarray(array):
        return Foreign(array)


def test_results_are_of_the_queries_kind():
    q, k, v = qkv()
    out = fa.attention(Foreign(q), k, v)
    assert_close(out.array, attend(q, k, v)[0])
    out = fa.attention(*(fa.Tensor(x).to("bf16") for x in (q, k, v)))
    assert isinstance(out, fa.Tensor) and out.dtype == "bf16"
    assert_close(out, attend(q, k, v)[0], 3e-2)


class Elsewhere(Foreign):
    """Claims to lie on another device."""

    def __init__(self, array, device):
        super().__init__(array)
        self.device = device

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))[:] = self.device
        return capsule


def test_the_device_passes_through():
    q, k, v = qkv()
    tensor = fa.Tensor(Elsewhere(k, (2, 3)))
    assert (tensor.device, tensor.__dlpack_device__()) == ("cuda:3", (2, 3))
    with pytest.raises(fa.Error, match="cuda:3"):
        fa.attention(q, tensor, v)
    with pytest.raises(fa.InvalidArgumentError, match="cuda:3"):
        tensor.numpy()
    with pytest.raises(fa.UnsupportedError, match="device type 10"):
        fa.Tensor(Elsewhere(k, (10, 0)))


def test_calls_keep_no_reference():
    q, k, v = qkv()
    slopes = normal(4)
    before = [sys.getrefcount(x) for x in (q, k, v, slopes)]
    gc.disable()
    try:
        fa.attention(q, k, v, score_mod=lambda s, b, h, q, kv: s + slopes[h])
        with pytest.raises(TypeError):
            fa.attention(q, k, v, sinks=slopes, scale="")
        assert [sys.getrefcount(x) for x in (q, k, v, slopes)] == before
    finally:
        gc.enable()


def test_a_mod_keeps_its_arrays_exactly_as_long_as_it_lives():
    table = normal(4).copy()
    alive = weakref.ref(table)
    plan = fa.Plan(*qkv(), score_mod=fa.ScoreMod("score * t[h]", {"t": table}))
    del table
    assert_close(plan.run(*qkv()), attend(*qkv(), lambda s, b, h, q, kv: s * normal(4)[h])[0])
    del plan
    assert alive() is None


def test_numpy_alone_is_enough():
    script = """
import sys
sys.modules["ml_dtypes"] = sys.modules["typing_extensions"] = None
import flexattn as fa, numpy as np
x = fa.Tensor(np.ones((1, 1, 3, 4), "f4")).to("bf16")
assert fa.attention(x, x, x, out_dtype="f32").numpy().sum() == 12
assert "torch" not in sys.modules
try:
    x.numpy()
except fa.UnsupportedError as error:
    print(error)
"""
    assert "ml_dtypes" in subprocess.check_output([sys.executable, "-c", script], text=True)
