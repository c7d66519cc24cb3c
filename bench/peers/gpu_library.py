"""As much of flexattn's C API as timing needs, on PyTorch's tensors."""

import ctypes
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.int8: 6,
    torch.int32: 8,
    torch.float8_e4m3fn: 13,
}
SCALES = ("k_scales", "v_scales")
KERNELS = {"automatic": 0, "portable": 1, "hopper": 2}
STRIDED = 1


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _options(**fields: Any) -> Any:
    """Makes a struct that starts with its size."""
    kind = _struct(struct_size=c_uint64, **fields)
    return lambda **values: kind(struct_size=ctypes.sizeof(kind), **values)


_Error = _struct(status=c_uint32, message=ctypes.c_char * 1020)
_Dims = c_int64 * 8
_Tensor = _struct(
    data=c_void_p,
    dtype=c_uint32,
    rank=c_uint32,
    sizes=_Dims,
    strides=_Dims,
    flags=c_uint64,
    device=c_uint32,
    device_index=c_int32,
    owner=c_void_p,
)
_Capture = _struct(name=c_char_p, values=_Tensor)
_execution = _options(
    threads=c_int64,
    pool=c_void_p,
    backend=c_uint32,
    max_isa=c_uint32,
    gemm=c_uint32,
    cuda_kernel=c_uint32,
    stream=c_void_p,
)
_mask_options = _options(
    **dict.fromkeys(["batch", "heads", "q_len", "kv_len", "q_block", "kv_block"], c_int64),
    execution=c_void_p,
)
_attention_options = _options(
    given=c_uint64,
    **dict.fromkeys(["score_mod", "mask_mod", "block_mask", "execution"], c_void_p),
    scale=c_double,
    **dict.fromkeys(["q_offset", "kv_offset", "head_offset"], c_int64),
    **dict.fromkeys(["sinks", "lse", "max_scores", "q_offsets", "kv_lens", "status"], _Tensor),
    products=c_uint64,
    **dict.fromkeys([*SCALES, "selected"], _Tensor),
    selected_block=c_int64,
    dropout=c_double,
    dropout_seed=c_uint64,
)
_run_options = _options(
    given=c_uint64,
    workspace=c_void_p,
    workspace_bytes=c_uint64,
    captures=c_void_p,
    capture_count=c_int64,
    scale=c_double,
    stream=c_void_p,
    **dict.fromkeys(["sinks", "lse", "max_scores", "status", *SCALES], _Tensor),
)
_gradients = _options(
    **dict.fromkeys(["out", "lse", "q", "k", "v", "sinks"], _Tensor),
    captures=c_void_p,
    capture_count=c_int64,
)
_plan_info = _options(workspace_bytes=c_uint64, backend=c_uint64)


def _view(tensor: torch.Tensor) -> Any:
    return _Tensor(
        data=tensor.data_ptr(),
        dtype=DTYPES[tensor.dtype],
        rank=tensor.dim(),
        sizes=_Dims(*tensor.shape),
        strides=_Dims(*tensor.stride()),
        flags=STRIDED,
        device=int(tensor.is_cuda),
        device_index=tensor.get_device(),
    )


class Library:
    """Its handles last as long as the process."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))

    def call(self, name: str, *arguments: Any) -> None:
        error = _Error()
        if getattr(self._library, f"flexattn_{name}")(*arguments, byref(error)) != 0:
            raise RuntimeError(error.message.decode())

    def make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, *arguments, byref(handle))
        return handle

    def score_mod(self, text: str) -> c_void_p:
        return self.make("score_mod_parse", text.encode(), None, c_int64(0))

    def block_mask(self, text: str, doc: torch.Tensor, q_len: int, kv_len: int) -> c_void_p:
        """`doc` is on the host, and the mask takes a copy of it."""
        table = _Capture(name=b"doc", values=_view(doc))
        mod = self.make("mask_mod_parse", text.encode(), byref(table), c_int64(1))
        return self.make("block_mask_create", mod, byref(_mask_options(q_len=q_len, kv_len=kv_len)))


class Plan:
    """A planned call with its workspace. It runs on the default stream.

    The inputs are q, k and v, and then the scales of a quantized k and v.
    """

    def __init__(
        self,
        library: Library,
        inputs: list[torch.Tensor],
        kernel: str,
        mods: dict[str, Any],
    ) -> None:
        self._library = library
        self._out = torch.full_like(inputs[0], torch.nan)
        self._inputs = inputs
        self._views = [byref(_view(tensor)) for tensor in (*inputs[:3], self._out)]
        scales = dict(zip(SCALES, map(_view, inputs[3:]), strict=False))
        execution = _execution(cuda_kernel=KERNELS[kernel])
        options = _attention_options(execution=ctypes.addressof(execution), **mods, **scales)
        self._plan = library.make("plan_create")
        library.call("plan_prepare", self._plan, *self._views[:3], byref(options))
        info = _plan_info()
        library.call("plan_get_info", self._plan, byref(info))
        self._workspace = self._out.new_empty(info.workspace_bytes, dtype=torch.uint8)
        self._options = _run_options(
            workspace=self._workspace.data_ptr(), workspace_bytes=info.workspace_bytes, **scales
        )

    def __call__(self) -> torch.Tensor:
        self._library.call("plan_run", self._plan, *self._views, byref(self._options))
        return self._out

    def explain(self) -> str:
        text = self._library.make("plan_explain", self._plan)
        return ctypes.string_at(text).decode()


class Backward:
    """The backward pass of one forward call. It runs on the default stream."""

    def __init__(
        self,
        library: Library,
        inputs: list[torch.Tensor],
        d_out: torch.Tensor,
        kernel: str,
        mods: dict[str, Any],
    ) -> None:
        self._library = library
        self._tensors = [*inputs, torch.full_like(d_out, torch.nan)]
        self._d_out = d_out
        self._lse = d_out.new_empty(d_out.shape[:3], dtype=torch.float32)
        self._results = [torch.full_like(tensor, torch.nan) for tensor in inputs]
        self._views = [byref(_view(tensor)) for tensor in self._tensors]
        self._execution = _execution(cuda_kernel=KERNELS[kernel])
        self._options = _attention_options(
            execution=ctypes.addressof(self._execution), lse=_view(self._lse), **mods
        )
        results = dict(zip("qkv", map(_view, self._results), strict=True))
        self._gradients = _gradients(out=_view(d_out), **results)
        library.call("attention", *self._views, byref(self._options))

    def __call__(self) -> list[torch.Tensor]:
        arguments = (*self._views, byref(self._gradients), byref(self._options))
        self._library.call("attention_backward", *arguments)
        return self._results
