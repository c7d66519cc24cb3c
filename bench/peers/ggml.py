"""As much of ggml's C interface as the peers need."""

import ctypes
import math
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from problem import DTYPES, CannotRunError

TYPES = {"f32": 0, "f16": 1, "q8_0": 8, "i32": 26, "bf16": 30}
CONTEXT_BYTES = 4 << 20  # For descriptions alone.

Tensor = c_void_p


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, threads: int) -> None:
        self._library = ctypes.CDLL(str(Path(os.environ["GGML_ROOT"]) / "lib" / "libggml.so"))
        self._backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self._backend, threads)
        self._context = self.call("init", InitParams(CONTEXT_BYTES, None, no_alloc=True))
        # All graphs share it, and so their intermediate results lie in the same memory.
        self._allocator = self.call("gallocr_new", self.call("backend_cpu_buffer_type"))
        self._kept: list[torch.Tensor] = []

    def call(self, name: str, *arguments: object, returns: Any = c_void_p) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = returns
        result = function(*(c_float(x) if isinstance(x, float) else x for x in arguments))
        return c_void_p(result) if returns is c_void_p else result

    def version(self) -> str:
        return str(self.call("version", returns=c_char_p).decode())

    def instruction_sets(self) -> str:
        """Those that it was compiled for. A build without this CPU's is refused."""
        names = ("avx2", "fma", "f16c", "avx512", "avx512_bf16", "neon", "llamafile")
        found = [name for name in names if self.call(f"cpu_has_{name}", returns=c_int)]
        if torch.cpu._is_avx2_supported() and "avx2" not in found:
            raise CannotRunError("this build of ggml has no AVX2 kernels")
        return ", ".join(found)

    def op(self, name: str, *arguments: object) -> Tensor:
        result: Tensor = self.call(name, self._context, *arguments)
        return result

    def encode(self, x: torch.Tensor, dtype: str) -> torch.Tensor:
        """The bytes of `x` in one of TYPES."""
        if dtype in DTYPES:
            return x.to(DTYPES[dtype]).contiguous()
        x = x.float().contiguous()
        rows, width = math.prod(x.shape[:-1]), c_int64(x.shape[-1])
        row_bytes = self.call("row_size", TYPES[dtype], width, returns=c_size_t)
        encoded = torch.empty(*x.shape[:-1], row_bytes, dtype=torch.uint8)
        source, target = c_void_p(x.data_ptr()), c_void_p(encoded.data_ptr())
        self.call(
            "quantize_chunk", TYPES[dtype], source, target, c_int64(0), c_int64(rows), width, None
        )
        return encoded

    def tensor(self, encoded: torch.Tensor, dtype: str, width: int = 0) -> Tensor:
        """Lends ggml a result of encode(). `width` is that of its rows before they were encoded."""
        sizes = [width or encoded.shape[-1], *reversed(encoded.shape[:-1])]
        tensor = self.op("new_tensor", TYPES[dtype], len(sizes), (c_int64 * len(sizes))(*sizes))
        address = c_void_p(encoded.data_ptr())
        buffer = self.call("backend_cpu_buffer_from_ptr", address, c_size_t(encoded.nbytes))
        self.call("backend_tensor_alloc", buffer, tensor, address)
        self._kept.append(encoded)
        return tensor

    def view(self, tensor: Tensor, like: torch.Tensor, width: int = 0) -> Tensor:
        """The part of `tensor` that `like` is of its own storage, or its first `width` columns."""
        sizes = map(c_int64, [width or like.shape[-1], *reversed(like.shape[:-1])])
        steps = [*reversed(like.stride()[:-1]), int(like.storage_offset())]
        places = [c_size_t(n * like.element_size()) for n in steps]
        return self.op(f"view_{like.dim()}d", tensor, *sizes, *places)

    def graph(self, outputs: list[Tensor]) -> Callable[[], None]:
        graph = self.op("new_graph")
        for output in outputs:
            self.call("set_output", output)
            self.call("build_forward_expand", graph, output)
        if not self.call("gallocr_alloc_graph", self._allocator, graph, returns=c_bool):
            raise MemoryError
        compute = self._library.ggml_backend_graph_compute

        def run() -> None:
            if status := compute(self._backend, graph):
                raise RuntimeError(f"ggml's status is {status}")

        return run

    def read(self, tensor: Tensor, shape: list[int]) -> torch.Tensor:
        out = torch.empty(shape)
        self.call(
            "backend_tensor_get",
            tensor,
            c_void_p(out.data_ptr()),
            c_size_t(0),
            c_size_t(out.nbytes),
        )
        return out
