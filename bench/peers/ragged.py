"""A workload as the inference engines take it: requests, pages, and mods that they know by name."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from problem import DTYPES, MAX_FOLDED_QUERIES, CannotRunError, PagedProblem, Problem


@dataclass(frozen=True)
class Mods:
    causal: bool = False  # A request's last query is at its last key.
    window: int = 0  # How many keys a query sees, with its own.
    documents: bool = False  # Each is a request.
    tree: torch.Tensor | None = None  # Which of a request's new tokens each of them sees.
    softcap: float = 0.0
    slopes: torch.Tensor | None = None  # ALiBi's.
    other_mask: bool = False
    other_score: bool = False

    def require_named(self) -> None:
        if self.other_mask or self.other_score:
            raise CannotRunError("it cannot express the mods")


def alibi_slopes(problem: Problem) -> torch.Tensor | None:
    match = re.fullmatch(r"score \+ (\w+)\[h\] \* \(kv - q\)", problem.score)
    return problem.tables[match[1]] if match else None


def _dense_tree(problem: Problem) -> torch.Tensor | None:
    if not problem.mask or problem.q_len > MAX_FOLDED_QUERIES:
        return None
    queries = torch.arange(problem.q_len)[:, None]
    seen = problem.mask_mod()(0, 0, queries, torch.arange(problem.kv_len))
    tree = seen[:, -problem.q_len :]
    return tree if seen[:, : -problem.q_len].all() and not tree.triu(1).any() else None


def _paged_tree(problem: PagedProblem) -> torch.Tensor | None:
    if not problem.has("parents"):
        return None
    tree = torch.eye(problem.q_lens[0], dtype=torch.bool)
    for token, parent in enumerate(problem.tensor("parents")[: len(tree)].tolist()):
        if parent >= 0:
            tree[token] |= tree[parent]
    return tree


def named_mods(problem: Problem | PagedProblem) -> Mods:
    if isinstance(problem, PagedProblem):
        tree = _paged_tree(problem)
        causal = bool(problem.fields["mask"]) or max(problem.q_lens) == 1 or tree is not None
        return Mods(causal=causal, tree=tree)
    window = re.fullmatch(r"\(q >= kv\) & \(q - kv < (\d+)\)", problem.mask)
    documents = problem.mask == "(q >= kv) & (doc[q] == doc[kv])"
    tree, slopes = _dense_tree(problem), alibi_slopes(problem)
    causal = problem.is_causal() or bool(window) or documents or tree is not None
    return Mods(
        causal=causal or (problem.q_len == 1 and not problem.mask),
        window=int(window[1]) if window else 0,
        documents=documents,
        tree=tree,
        softcap=problem.softcap(),
        slopes=slopes,
        other_mask=bool(problem.mask) and not causal,
        other_score=bool(problem.score) and not problem.softcap() and slopes is None,
    )


def cache_dtypes(problem: Problem | PagedProblem, eight_bits: str) -> list[str]:
    """An 8-bit cache loses accuracy, so a peer gets its own only where flexattn has one too."""
    quantized = problem.fields.get("storage", "f32") not in DTYPES
    return [eight_bits] if quantized else list(DTYPES)


def token_error(problem: Problem | PagedProblem, out: torch.Tensor) -> float:
    """The error of an output that is laid out as [tokens, heads, dim]."""
    if isinstance(problem, Problem):
        out = out.reshape(problem.batch, problem.q_len, problem.heads, -1).transpose(1, 2)
    return problem.error(out)


def starts(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


@dataclass(frozen=True)
class Ragged:
    q: torch.Tensor  # [tokens, heads, dim]
    k: torch.Tensor  # [pages, KV heads, page size, dim]
    v: torch.Tensor  # A view of `k` if the cache is latent.
    q_lens: list[int]
    kv_lens: list[int]
    page_table: torch.Tensor

    def pages(self, request: int) -> torch.Tensor:
        return self.page_table[request, : math.ceil(self.kv_lens[request] / self.k.shape[2])]

    def keys(self, pool: torch.Tensor, request: int, first: int = 0) -> torch.Tensor:
        """[KV heads, keys, dim] of `k` or `v`, from the request's key `first` on."""
        skipped, first = divmod(first, pool.shape[2])
        rows = pool[self.pages(request)[skipped:]].transpose(0, 1).flatten(1, 2)
        return rows[:, first : self.kv_lens[request] - skipped * pool.shape[2]]

    def new_tokens(self, pool: torch.Tensor) -> torch.Tensor:
        """[tokens, KV heads, dim]: for a peer that appends them to its cache itself."""
        lengths = enumerate(zip(self.q_lens, self.kv_lens, strict=True))
        return torch.cat([self.keys(pool, r, kv - q).transpose(0, 1) for r, (q, kv) in lengths])


def _from_pages(problem: PagedProblem) -> Ragged:
    def values(name: str) -> torch.Tensor:
        pool = problem.tensor(name)
        if not problem.has(f"{name}_scales"):
            return pool
        return pool.float().mul_(problem.tensor(f"{name}_scales").view(*pool.shape[:3], 1))

    k = values("k")
    v = values("v") if problem.has("v") else k[..., : problem.fields["v_dim"]]
    table = problem.tensor("page_table").clamp_min(0)
    return Ragged(problem.tensor("q"), k, v, problem.q_lens, problem.kv_lens, table)


def to_ragged(problem: Problem | PagedProblem, page_size: int) -> Ragged:
    """Plain tensors are cut into pages of `page_size` keys, in order. Pages stay as they are."""
    if isinstance(problem, PagedProblem):
        return _from_pages(problem)
    q_lens, kv_lens = [problem.q_len], [problem.kv_len]
    if named_mods(problem).documents:
        q_lens = kv_lens = problem.tables["doc"].unique_consecutive(return_counts=True)[1].tolist()
    q_lens, kv_lens = q_lens * problem.batch, kv_lens * problem.batch
    first_pages = starts([math.ceil(n / page_size) for n in kv_lens])

    def paged(name: str) -> torch.Tensor:
        x = problem.tensor(name)
        pool = x.new_zeros(int(first_pages[-1]), x.shape[1], page_size, x.shape[3])
        requests = [keys for row in x for keys in row.split(kv_lens[: len(kv_lens) // len(x)], 1)]
        for keys, (begin, end) in zip(requests, pairwise(first_pages.tolist()), strict=True):
            whole, rest = divmod(keys.shape[1], page_size)
            pages = pool[begin:end].transpose(0, 1)
            pages[:, :whole] = keys[:, : whole * page_size].unflatten(1, (whole, page_size))
            pages[:, -1, :rest] = keys[:, whole * page_size :]
        return pool

    columns = torch.arange(math.ceil(max(kv_lens) / page_size), dtype=torch.int32)
    table = (first_pages[:-1, None] + columns).clamp_max(first_pages[-1] - 1)
    q = problem.tensor("q").transpose(1, 2).flatten(0, 1).contiguous()
    return Ragged(q, paged("k"), paged("v"), q_lens, kv_lens, table)


def stacked(ragged: Ragged) -> list[torch.Tensor]:
    """q, k and v of requests that are all alike, as [batch, heads, length, dim]."""
    requests = range(len(ragged.q_lens))
    k, v = (torch.stack([ragged.keys(pool, r) for r in requests]) for pool in (ragged.k, ragged.v))
    return [ragged.q.unflatten(0, (len(requests), -1)).transpose(1, 2), k, v]
