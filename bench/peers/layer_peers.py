"""A decode step through a whole attention layer, from PyTorch's and from llama.cpp's operations.

Each projects x, rotates the query and the key, writes the key and the value to its cache, attends,
and projects the result.
"""

import math
from collections.abc import Callable
from ctypes import c_int64

import torch
from ggml import Ggml, Tensor
from ggml_peer import FLASH, KEY_MULTIPLE, MATMUL, attend
from problem import DTYPES, LayerProblem, Setup, rotated
from torch.nn.functional import linear, scaled_dot_product_attention
from trial import Reporter, Trial, pin_openmp_threads

ROPE_OF_HALVES = 2  # GGML_ROPE_TYPE_NEOX


def torch_setups(_: LayerProblem) -> list[Setup]:
    """`packed` has oneDNN's prepacked weights, which torch.compile's freezing also uses."""
    return [Setup(dtype, form=form) for dtype in DTYPES for form in ("plain", "packed")]


def ggml_setups(_: LayerProblem) -> list[Setup]:
    return [Setup(dtype, form=form) for dtype in DTYPES for form in (FLASH, MATMUL)]


def _torch_product(weight: torch.Tensor, form: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if form == "plain":
        return lambda x: linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def time_torch(problem: LayerProblem, trial: Trial, reporter: Reporter) -> None:
    pin_openmp_threads(trial.threads)
    heads, dim, cached = problem.heads, problem.dim, problem.cached_keys
    dtype = DTYPES[trial.setup.dtype]
    x = problem.tensor("x").to(dtype)
    angles = cached / problem.fields["rotary_base"] ** (torch.arange(0, dim, 2).double() / dim)
    cos = angles.cos().repeat(2).to(dtype)
    sin = torch.cat([-angles.sin(), angles.sin()]).to(dtype)
    stored = [t.to(dtype).contiguous() for t in problem.stored(cached + 1)]
    copies = [
        (_torch_product(qkv, trial.setup.form), _torch_product(output, trial.setup.form), k, v)
        for qkv, output, k, v in rotated(stored, trial.rotation)
    ]

    def call(run: int) -> torch.Tensor:
        project_in, project_out, k, v = copies[run % len(copies)]
        qkv = project_in(x).view(3, heads, dim)
        q, key = torch.addcmul(qkv[:2] * cos, qkv[:2].roll(dim // 2, -1), sin)
        k[:, cached], v[:, cached] = key, qkv[2]
        attended = scaled_dot_product_attention(q[None, :, None], k[None], v[None])
        return project_out(attended.view(1, -1))

    reporter.ready()
    reporter.time_calls(trial, call, problem.error)


def time_ggml(problem: LayerProblem, trial: Trial, reporter: Reporter) -> None:
    pin_openmp_threads(trial.threads)
    ggml, dtype, form = Ggml(trial.threads), trial.setup.dtype, trial.setup.form
    heads, dim, cached = problem.heads, problem.dim, problem.cached_keys
    keys = (cached // KEY_MULTIPLE + 1) * KEY_MULTIPLE
    x = ggml.tensor(ggml.encode(problem.tensor("x"), "f32"), "f32")
    position = ggml.tensor(torch.tensor([cached], dtype=torch.int32), "i32")
    mask_dtype = "f16" if form == FLASH else "f32"
    hidden = torch.where(torch.arange(keys) > cached, -math.inf, 0.0)
    mask = ggml.tensor(ggml.encode(hidden[None], mask_dtype), mask_dtype)
    stored = problem.stored(keys)
    if form == MATMUL:
        stored[3] = stored[3].mT

    def graph(copy: list[torch.Tensor]) -> tuple[Callable[[], None], Tensor]:
        qkv_weight, output_weight, k, v = (ggml.tensor(t, dtype) for t in copy)
        qkv = ggml.op(MATMUL, qkv_weight, x)
        q, key, value = (ggml.view(qkv, t) for t in torch.empty(3, 1, heads, dim))
        q, key = (ggml.op("rope", t, position, dim, ROPE_OF_HALVES) for t in (q, key))
        writes = [
            ggml.op("cpy", key, ggml.view(k, copy[2].narrow(1, cached, 1))),
            ggml.op(
                "cpy", value, ggml.view(v, copy[3].narrow(1 if form == FLASH else 2, cached, 1))
            ),
        ]
        q = ggml.op("reshape_3d", q, *map(c_int64, (dim, 1, heads)))
        attended = attend(ggml, form, (q, k, v, mask), dim)
        out = ggml.op(MATMUL, output_weight, ggml.op("reshape_1d", attended, c_int64(heads * dim)))
        return ggml.graph([*writes, out]), out

    graphs = [graph(c) for c in rotated([ggml.encode(t, dtype) for t in stored], trial.rotation)]

    def call(run: int) -> Tensor:
        compute, out = graphs[run % len(graphs)]
        compute()
        return out

    reporter.ready(ggml.instruction_sets())
    reporter.time_calls(
        trial, call, lambda out: problem.error(ggml.read(out, [problem.fields["width"]]))
    )
