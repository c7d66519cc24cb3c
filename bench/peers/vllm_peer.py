"""The paged attention and MLA kernels of vLLM's CPU backend."""

import os
from pathlib import Path

import torch
from problem import DTYPES, CannotRunError, PagedProblem, Problem, Setup, rotated
from ragged import Ragged, cache_dtypes, named_mods, starts, to_ragged, token_error
from trial import Reporter, Trial, pin_openmp_threads

DEFAULT_PAGE_SIZE = 128
MLA_PAGE_SIZE = 16


def version() -> str | None:
    if not (library := os.environ.get("VLLM_LIBRARY")):
        return None
    stamp = Path(library).with_name("version")
    return stamp.read_text().strip() if stamp.exists() else "unknown"


def setups(problem: Problem | PagedProblem) -> list[Setup]:
    dtypes = cache_dtypes(problem, "fp8")
    if isinstance(problem, PagedProblem) and not problem.has("v"):
        return [Setup(dtype, form="MLA") for dtype in dtypes]
    # vLLM takes vec16 only for odd sizes, but its tile suits 16 registers better.
    found = [Setup(dtype, form=kernel) for dtype in dtypes for kernel in ("vec", "vec16")]
    if torch.cpu._is_amx_tile_supported():
        found += [Setup(dtype, form="amx") for dtype in dtypes if dtype not in ("f32", "f16")]
    return found


def _time_mla(problem: PagedProblem, ragged: Ragged, trial: Trial, reporter: Reporter) -> None:
    dtype, dim = DTYPES[trial.setup.dtype], ragged.q.shape[-1]
    split = ragged.k.shape[2] // MLA_PAGE_SIZE
    table = (ragged.page_table[..., None] * split + torch.arange(split)).flatten(1).int()
    copies = rotated(
        [ragged.q.to(dtype), ragged.k.to(dtype).view(-1, MLA_PAGE_SIZE, dim)], trial.rotation
    )
    out = torch.empty(*ragged.q.shape[:2], ragged.v.shape[-1], dtype=dtype)
    kv_lens = torch.tensor(ragged.kv_lens, dtype=torch.int32)
    decode = torch.ops._C.mla_decode_kvcache.default
    reporter.ready()
    reporter.time_calls(
        trial,
        lambda run: decode(out, *copies[run % len(copies)], dim**-0.5, table, kv_lens),
        lambda _: problem.error(out),
    )


def time_attention(problem: Problem | PagedProblem, trial: Trial, reporter: Reporter) -> None:
    pin_openmp_threads(trial.threads)
    mods, kernel, fp8 = named_mods(problem), trial.setup.form, trial.setup.dtype == "fp8"
    mods.require_named()
    if mods.tree is not None:
        raise CannotRunError("it has no tree mask")
    if fp8 and not torch.cpu._is_avx512_supported():
        raise CannotRunError("its only 8-bit cache is fp8, which needs AVX-512")
    torch.ops.load_library(os.environ["VLLM_LIBRARY"])
    ragged = to_ragged(problem, DEFAULT_PAGE_SIZE)
    if isinstance(problem, PagedProblem) and kernel == "MLA":
        _time_mla(problem, ragged, trial, reporter)
        return

    ops = torch.ops._C
    dtype = DTYPES[problem.fields["dtype"] if fp8 else trial.setup.dtype]
    storage = (1.0, 1.0, "fp8_e4m3" if fp8 else "auto")
    pages, kv_heads, page_size, dim = ragged.k.shape
    # As in vLLM, a page's values follow its keys.
    cache = torch.empty(pages, kv_heads, 2 * page_size, dim, dtype=torch.uint8 if fp8 else dtype)
    rows = [pool.transpose(1, 2).flatten(0, 1).to(dtype) for pool in (ragged.k, ragged.v)]
    slots = torch.arange(pages * page_size)
    ops.cpu_attn_reshape_and_cache(*rows, *cache.chunk(2, dim=2), slots, kernel, *storage)
    copies = [
        (q, *kv.chunk(2, dim=2)) for q, kv in rotated([ragged.q.to(dtype), cache], trial.rotation)
    ]

    q_starts, kv_lens = starts(ragged.q_lens), torch.tensor(ragged.kv_lens, dtype=torch.int32)
    window, split_keys = mods.window or -1, True
    schedule = ops.get_scheduler_metadata(
        len(kv_lens), ragged.q.shape[1], kv_heads, dim, kv_lens, dtype, q_starts, mods.causal,
        window, kernel, split_keys, None, storage[2],
    )  # fmt: skip
    out = torch.empty_like(ragged.q, dtype=dtype)
    rest = (
        out, q_starts, kv_lens, dim**-0.5, mods.causal, mods.slopes, window, ragged.page_table,
        mods.softcap, schedule, None, None, *storage,
    )  # fmt: skip
    attend = ops.cpu_attention_with_kv_cache.default
    reporter.ready()
    reporter.time_calls(
        trial,
        lambda run: attend(*copies[run % len(copies)], *rest),
        lambda _: token_error(problem, out),
    )
