"""A workload as `flexattn bench --export` writes it, in PyTorch's terms."""

import importlib.metadata
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.functional import pad

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
# With at most this many queries, a KV head's query heads are also tried as the rows of one head.
MAX_FOLDED_QUERIES = 16

Mod = Callable[..., torch.Tensor]


class CannotRunError(Exception):
    """A peer cannot run this problem in this set-up. The message says why."""


@dataclass(frozen=True)
class Setup:
    """One way to hand a problem to a peer."""

    dtype: str = ""
    # "grouped": K and V as they are. "expanded": repeated for each query head. "folded": see above.
    heads: str = ""
    # "causal": the peer's own causal mask. "additive", "boolean": a tensor.
    # For a mask workload, "eager" or "compiled". Otherwise see the peer's module.
    form: str = ""

    def __str__(self) -> str:
        return ", ".join(part for part in (self.dtype, self.heads, self.form) if part)


def require_memory(size: float, what: str) -> None:
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2:
        raise CannotRunError(f"{what} would need {size / 1e9:.0f} GB")


class Exported:
    def __init__(self, path: Path) -> None:
        self._file: Any = safe_open(path, "pt")
        self.fields: dict[str, Any] = json.loads(self._file.metadata()["problem"])

    def has(self, name: str) -> bool:
        return name in self._file.keys()  # noqa: SIM118 (it is no dict)

    def tensor(self, name: str) -> torch.Tensor:
        # The clone is aligned, as a view of the file need not be.
        tensor: torch.Tensor = self._file.get_tensor(name).clone()
        return tensor

    def out_rows(self, out: torch.Tensor) -> torch.Tensor:
        """A flat output, with the rows that `check.rows` counts as its last dimension but one."""
        return out.reshape(self.fields["rows"], -1)

    def error(self, out: torch.Tensor) -> float:
        """The relative L2 error on the rows that flexattn itself is checked on."""
        expected = self.tensor("check.expected").double()
        rows = self.out_rows(out)[..., self.tensor("check.rows"), :]
        return float((rows.double() - expected).norm() / expected.norm())


class LinearProblem(Exported):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.storage: str = self.fields["storage"]
        self.sizes: list[int] = [self.fields[n] for n in ("rows", "out_features", "in_features")]

    def weight(self, dtype: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With its rows' scales, for i8."""
        weight = self.tensor("weight")
        if dtype != "i8":
            return weight.to(DTYPES[dtype]), None
        # The exported values are codes times scales, and each row has a code of 127.
        scales = weight.abs().amax(dim=1) / 127
        return (weight / scales[:, None]).round().to(torch.int8), scales


class LayerProblem(Exported):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.heads: int = self.fields["heads"]
        self.dim: int = self.fields["dim"]
        self.cached_keys: int = self.fields["cached_keys"]

    def stored(self, keys: int) -> list[torch.Tensor]:
        """The two weights, and K and V as [heads, keys, dim], with zeros after the cached keys."""
        room = (0, 0, 0, keys - self.cached_keys)
        cache = [pad(self.tensor(name).transpose(0, 1), room) for name in "kv"]
        return [self.tensor("qkv_weight"), self.tensor("output_weight"), *cache]

    def error(self, out: torch.Tensor) -> float:
        expected = self.tensor("check.expected").double()
        return float((out.flatten().double() - expected).norm() / expected.norm())


class PagedProblem(Exported):
    """Attention of ragged requests on a paged cache. ragged.py reads the rest of it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.q_lens: list[int] = self.tensor("q_starts").diff().tolist()
        self.kv_lens: list[int] = self.tensor("kv_lens").tolist()

    def out_rows(self, out: torch.Tensor) -> torch.Tensor:
        return out.reshape(-1, self.fields["v_dim"])


class Problem(Exported):
    """Attention, or a block mask."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.mask: str = self.fields["mask"]
        self.score: str = self.fields.get("score", "")
        self.q_len: int = self.fields["q_len"]
        self.kv_len: int = self.fields["kv_len"]
        self.batch: int = self.fields.get("batch", 1)
        self.heads: int = self.fields.get("heads", 1)
        self.group: int = self.heads // self.fields.get("kv_heads", 1)
        names = sorted(set(self._file.keys()) - {"q", "k", "v", "d_out"})
        self.tables = {name: self.tensor(name) for name in names if name.isidentifier()}

    def _function(self, parameters: str, text: str) -> Mod:
        """The text of a mod is a Python expression."""
        scope: dict[str, Any] = {
            "__name__": "mod",
            "log": torch.log,
            "tanh": torch.tanh,
            "max": torch.clamp_min,
        }
        scope |= self.tables
        function: Mod = eval(f"lambda {parameters}: {text}", scope)
        return function

    def mask_mod(self) -> Mod:
        return self._function("b, h, q, kv", self.mask)

    def score_mod(self) -> Mod:
        return self._function("score, b, h, q, kv", self.score)

    def scores(self) -> int:
        return self.batch * self.heads * self.q_len * self.kv_len

    def is_causal(self) -> bool:
        return self.mask == "q >= kv"

    def softcap(self) -> float:
        """The cap, if that is all the score mod does; else 0."""
        match = re.fullmatch(r"([\d.]+) \* tanh\(score / \1\)", self.score)
        return float(match[1]) if match else 0.0

    def dtypes(self) -> list[str]:
        """Without hardware for a 16-bit type, a peer may do far better in f32."""
        return list(dict.fromkeys(["f32", self.fields["dtype"]]))

    def head_layouts(self) -> list[str]:
        if self.group == 1:
            return [""]
        return ["grouped", "folded" if self.q_len <= MAX_FOLDED_QUERIES else "expanded"]

    def inputs(self, setup: Setup) -> list[torch.Tensor]:
        q, k, v = (self.tensor(name).to(DTYPES[setup.dtype]) for name in "qkv")
        if setup.heads == "expanded":
            k, v = (x.repeat_interleave(self.group, dim=1) for x in (k, v))
        elif setup.heads == "folded":
            q = q.reshape(self.batch, -1, self.group * self.q_len, q.shape[-1])
        return [q, k, v]

    def bias(self, setup: Setup, *, with_score: bool = True) -> torch.Tensor:
        """The mods as one tensor to add to the scores, of size 1 where it does not vary."""
        planes = self.heads if self.score and with_score else 1
        require_memory(24.0 * planes * self.q_len * self.kv_len, "an additive mask")
        sizes = (self.batch, self.heads, self.q_len, self.kv_len)
        positions = [torch.arange(n).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(sizes)]
        # 16 bits hold 0 and -inf exactly, but not a bias.
        bias = torch.zeros(1, 1, 1, 1, dtype=DTYPES[setup.dtype])
        if self.score and with_score:
            mod = self.score_mod()
            bias = mod(bias.float(), *positions)
            if not torch.allclose(mod(torch.tensor(8.0), *positions), bias + 8, atol=1e-2):
                raise CannotRunError("it cannot express the score mod")
        if self.mask:
            bias = torch.where(self.mask_mod()(*positions), bias, -math.inf)
        if setup.heads == "folded":
            bias = bias.expand(-1, max(self.group, bias.shape[1]), self.q_len, self.kv_len)
            bias = bias.reshape(bias.shape[0], -1, self.group * self.q_len, self.kv_len)
        return bias.contiguous()

    def out_rows(self, out: torch.Tensor) -> torch.Tensor:
        return out.reshape(self.batch, self.heads * self.q_len, -1)


class BackwardProblem(Problem):
    """The backward pass of attention. The reference has the last KV head and its query heads."""

    def learned_tables(self) -> dict[str, torch.Tensor]:
        return {
            n: x for n, x in self.tables.items() if f"{n}[" in self.score and x.is_floating_point()
        }

    def gradient_error(self, gradients: Sequence[torch.Tensor]) -> float:
        """The largest relative L2 error of the gradients of q, k, v and the learned tables."""
        q, k, v, *tables = (gradient.double() for gradient in gradients)
        shared = self.group if k.shape[1] == self.heads else 1  # K and V may have been expanded.
        found = {
            "q": q[:, -self.group :],
            "k": k[:, -shared:].sum(1, keepdim=True),
            "v": v[:, -shared:].sum(1, keepdim=True),
        }
        expected = {name: self.tensor(f"check.d_{name}") for name in found}
        for name, table in zip(self.learned_tables(), tables, strict=True):
            found[name] = table[-self.group :]
            expected[name] = self.tensor(f"check.d_{name}")[-self.group :]
        errors = [(found[name] - x).norm() / x.norm() for name, x in expected.items()]
        return float(torch.stack(errors).max())


def load_problem(path: Path) -> Exported:
    kinds: dict[str, type[Exported]] = {
        "linear": LinearProblem,
        "layer": LayerProblem,
        "backward": BackwardProblem,
        "paged": PagedProblem,
    }
    return kinds.get(Exported(path).fields["kind"], Problem)(path)


def copies_to_rotate(inputs: list[torch.Tensor], rotation: int) -> int:
    return max(math.ceil(rotation / sum(x.nbytes for x in inputs)), 1)


def rotated(inputs: list[torch.Tensor], rotation: int) -> list[list[torch.Tensor]]:
    """The sets of inputs that the timed calls go round."""
    count = copies_to_rotate(inputs, rotation)
    return [inputs] + [[x.clone() for x in inputs] for _ in range(count - 1)]


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
