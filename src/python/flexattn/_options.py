"""The keyword arguments that several functions share. One that is None keeps its default."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from flexattn import _core
from flexattn._arrays import Array, ArrayLike, current_stream
from flexattn._block_mask import BlockMask
from flexattn._memory import Guard
from flexattn._mods import MaskModLike, ScoreModLike, compile_mod

Backend: TypeAlias = Literal["automatic", "cpu", "reference", "cuda"]
Isa: TypeAlias = Literal[
    "portable",
    "neon",
    "neon_dot",
    "neon_bf16",
    "avx2",
    "avx512",
    "avx512_vnni",
    "avx512_bf16",
    "amx",
]
GemmProvider: TypeAlias = Literal["automatic", "builtin", "onednn"]


class Execution(TypedDict, total=False):
    """Where a call runs."""

    threads: int | None
    """At most this many. The default is system_info()["threads"]: PyTorch's, if it is imported."""
    backend: Backend | None
    """The default is the fast one of the arrays' device. "reference" is float64, and slow."""
    max_isa: Isa | None
    """Caps the CPU's instruction set."""
    gemm: GemmProvider | None
    """Whose code multiplies matrices on the CPU."""
    cuda_kernel: Literal["automatic", "portable", "hopper"] | None
    """Which kernel runs on a GPU."""
    stream: int | None
    """A cudaStream_t. The default is PyTorch's current stream for its tensors, else stream 0."""


class RunOptions(TypedDict, total=False):
    """What may differ between the runs of one plan."""

    scale: float | None
    """The default is 1 / sqrt(head size)."""
    sinks: ArrayLike | None
    """`[heads]`: one more logit per query head, whose value is zero."""
    lse: Array | None
    """Output, the result's shape without the last: the log of each softmax denominator. It is f32,
    or with f64 inputs may be f64."""
    max_scores: Array | None
    """Output, like lse: each row's largest visible score, after the score mod."""
    status: Array | None
    """Output, one i32 on the GPU, for Plan.check_status. Without it a later call raises faults."""
    dropout_seed: int | None
    """From 0 to 2^64 - 1. With the positions, it decides which weights `dropout` drops."""
    k_scales: Array | None
    """For dense i8 or fp8 keys: f32, with k's shape without the last. Each run gives its own."""
    v_scales: Array | None
    selected: ArrayLike | None
    """The blocks of keys that each query sees, in any order, or -1: integers on the host, with q's
    shape but for the last size, and with q's heads, k's or 1."""


class AttentionOptions(Execution, RunOptions, total=False):
    """The keywords of `attention`. None is the same as leaving one out.

    Beside those below, it has the keywords of Execution: `threads`, `backend`, `max_isa`, `gemm`,
    `cuda_kernel` and `stream`.

    It also has those that each run of a Plan may give anew. `scale` defaults to 1 / sqrt(head
    size), and `sinks` is one more logit for each head. `lse` and `max_scores` are f32 arrays to
    fill, of the result's shape without the last size. `k_scales` and `v_scales` go with i8 or fp8
    keys and values. `selected` names each query's blocks of keys, `dropout_seed` decides what
    `dropout` drops, and `status` is one i32 on the GPU that takes a mod's fault.
    """

    score_mod: ScoreModLike | None
    """A function, text or a ScoreMod."""
    mask_mod: MaskModLike | None
    """Give a mask mod or a block mask, not both."""
    block_mask: BlockMask | None
    """It saves analysing a mask mod in each call."""
    q_offset: int | None
    """What mods see as the first query's position."""
    q_offsets: ArrayLike | None
    """`[batch]`, integers on the host, added to q_offset."""
    kv_offset: int | None
    """What mods see as the first key's position."""
    head_offset: int | None
    """What mods see as the first query head."""
    kv_lens: ArrayLike | None
    """`[batch]`, integers on the host: how many keys each batch entry has."""
    selected_block: int | None
    """How many keys each block of `selected` has. The default is 1."""
    dropout: float | None
    """The probability that a weight is dropped. The others are divided by 1 - dropout."""
    products: Literal["exact", "bf16", "int8"] | None
    """What operands may be rounded to, where that is faster. "int8" allows bf16 too."""


@dataclass(frozen=True, eq=False)
class KeyValues:
    """One layer's keys and values for a ragged batch, with any strides.

    paged    k [pages, kv_heads, page_size, qk_dim]   v [pages, kv_heads, page_size, v_dim]
    packed   k [keys, kv_heads, qk_dim]               v [keys, kv_heads, v_dim]

    Each has any stored dtype. With i8 and fp8_e4m3, its scales are f32 and have its shape without
    the last. q8_0 and q4_0 come as a Tensor.
    """

    k: Array
    """The keys."""
    v: Array | None = None
    """The values."""
    k_scales: Array | None = None
    """A row's values are its stored ones times its scale."""
    v_scales: Array | None = None
    """Likewise."""


@dataclass(frozen=True, eq=False)
class RaggedBatch:
    """Which queries and keys belong to each request. Every array holds integers on the host. A
    request's queries are its last keys' tokens."""

    q_starts: ArrayLike
    """`[requests + 1]`: request r has the queries [q_starts[r], q_starts[r + 1])."""
    kv_starts: ArrayLike | None = None
    """Packed keys: the same for them. The default is q_starts."""
    kv_lens: ArrayLike | None = None
    """Paged keys: `[requests]`, each one's number of keys, those of its new tokens included."""
    page_table: ArrayLike | None = None
    """Paged keys: key j of request r is in page page_table[r, j // page_size]."""
    window: int | None = None
    """Hides the keys that lie this many positions or more before the query."""
    parents: ArrayLike | None = None
    """`[tokens]`: makes each request's new tokens a tree. An earlier new token's index, or -1."""
    positions: ArrayLike | None = None
    """`[tokens]`: what mods and the window see for each new token."""
    share_prefixes: bool = False
    """Reads pages that requests have in common once. Bits then depend on batch mates."""
    first_tokens: int = 0
    """How many of each request's first keys the window does not hide."""
    first_positions: ArrayLike | None = None
    """Paged keys: `[requests]`, the position of each one's first key, with whose page its row of
    the table starts."""
    skipped_pages: ArrayLike | None = None
    """Paged keys: `[requests]`, how many pages each row leaves out after `first_tokens`."""


def guards_of(fields: dict[str, Any]) -> list[Guard]:
    """Those of the arrays that the mods in the result of `fields_of` read."""
    guards = []
    for name in ("score_mod", "mask_mod", "block_mask"):
        if name in fields:
            guards += _core.guards(fields[name])
    return guards


def fields_of(given: Any, data: object) -> dict[str, Any]:
    """Turns keyword arguments into the extension's fields, in place, for a call on `data`."""
    options: dict[str, Any] = given
    if (score_mod := options.get("score_mod")) is not None:
        options["score_mod"] = compile_mod(_core.ScoreMod, score_mod, "call")
    if (mask_mod := options.get("mask_mod")) is not None:
        options["mask_mod"] = compile_mod(_core.MaskMod, mask_mod, "call")
    if isinstance(block_mask := options.get("block_mask"), BlockMask):
        options["block_mask"] = block_mask._handle
    if options.get("stream") is None and (stream := current_stream(data)) is not None:
        options["stream"] = stream
    return options
