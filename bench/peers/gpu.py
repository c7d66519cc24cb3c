"""Times flexattn's CUDA backend beside compiled FlexAttention and cuDNN, on one card.

All run in one process and take turns. Each call starts with a cold L2 cache and is timed by CUDA
events, with the host running ahead, so the medians hold GPU time alone. Block masks and plans are
made apart. Every result is checked against float64: on sampled rows or, with --backward,
on all the gradients of one KV head. Decode also runs from 8-bit caches, which the peers lack.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gpu_dropout
import torch
from gpu_library import KERNELS, Backward, Library, Plan
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

DEVICE = "cuda"
CAUSAL = "q >= kv"
DOCUMENTS = [700, 90, 1311, 256, 33, 1024, 682] * 2
ERROR_LIMIT = 3e-3
GRADIENT_ERROR_LIMIT = 1.5 * 2**-8
# A peer past this is wrong, and its time does not count.
PEER_ERROR_LIMIT = 1e-2
SAMPLED_ROWS = 256
ROUNDS, CALLS_PER_ROUND = 5, 10
FLUSH_BYTES = 256 << 20
# The GPU spins this long before a round, while the host queues it.
HEAD_START_CYCLES = 10_000_000
# The dtypes of quantized caches, and their largest codes.
CACHES = {"i8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}

# It gives the output, or the gradients of Q, K and V.
Call = Callable[[], Any]


@dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    mask: str = ""
    score: str = ""


# The same as the group `gpu` in bench/workloads.cc.
WORKLOADS = {
    "gpu-single-head": Workload(1, 1, 1, 2048, 2048, 128),
    "gpu-full": Workload(4, 16, 16, 4096, 4096, 128),
    "gpu-causal": Workload(4, 32, 8, 4096, 4096, 128, CAUSAL),
    "gpu-window": Workload(4, 16, 16, 8192, 8192, 128, "(q >= kv) & (q - kv < 1024)"),
    "gpu-document": Workload(4, 16, 16, 8192, 8192, 64, "(q >= kv) & (doc[q] == doc[kv])"),
    "gpu-softcap": Workload(4, 16, 16, 4096, 4096, 128, CAUSAL, "50 * tanh(score / 50)"),
    "gpu-decode": Workload(32, 32, 8, 1, 8192, 128),
}
# Shapes that suit the tiles badly, which --awkward runs instead.
AWKWARD = {
    "short": Workload(64, 12, 12, 197, 197, 64),
    "odd": Workload(3, 14, 2, 1531, 1531, 96, CAUSAL),
    "wide": Workload(2, 8, 4, 2048, 2048, 256, CAUSAL),
}
SHAPES = WORKLOADS | AWKWARD

# FlexAttention's kernel options, of which the fastest counts. They are listed here because its own
# autotuner would time them while other processes compile on the same card.
PREFILL_SETUPS: dict[str, dict[str, Any]] = {
    "default": {},
    "128x128": {"BLOCK_M": 128, "BLOCK_N": 128, "num_warps": 8, "num_stages": 2},
    "64x64": {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3},
    "tma": {"USE_TMA": True},
}
DECODE_SETUPS: dict[str, dict[str, Any]] = {
    "default": {},
    "128 keys": {"BLOCK_N": 128, "num_warps": 4, "num_stages": 3},
}


def backward_setup(step: int, own: int, warps: int, stages: int) -> dict[str, Any]:
    """A block owns so many keys or queries, and takes so many of the others in a step."""
    sides = {"M1": step, "N1": own, "M2": own, "N2": step}
    blocks = {f"bwd_BLOCK_{side}": size for side, size in sides.items()}
    return blocks | {"bwd_num_warps": warps, "bwd_num_stages": stages}


BACKWARD_SETUPS: dict[str, dict[str, Any]] = {
    "default": {},
    "32x128": backward_setup(32, 128, 8, 3),
    "64x64": backward_setup(64, 64, 4, 2),
    "64x64, 3 stages": backward_setup(64, 64, 4, 3),
    "64x128, 4 stages": backward_setup(64, 128, 8, 4),
    "tma": {"USE_TMA": True},
}


def flex_setups(workload: Workload, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    if options.quick:
        return {"default": {}}
    if options.backward:
        return BACKWARD_SETUPS
    return DECODE_SETUPS if workload.q_len == 1 else PREFILL_SETUPS


class Problem:
    error_limit = ERROR_LIMIT

    def __init__(self, workload: Workload, dropout: float = 0) -> None:
        self.workload = w = workload
        self.dropout = dropout
        torch.manual_seed(0)
        sizes = [(w.heads, w.q_len), (w.kv_heads, w.kv_len), (w.kv_heads, w.kv_len)]
        self.inputs = [
            torch.randn(w.batch, heads, length, w.dim, dtype=torch.bfloat16, device=DEVICE)
            for heads, length in sizes
        ]
        self.doc = torch.repeat_interleave(torch.tensor(DOCUMENTS)).int()
        self.mask_mod = self.function("b, h, q, kv", w.mask)
        self.score_mod = self.function("score, b, h, q, kv", w.score)

    def function(self, parameters: str, text: str) -> Any:
        """The text of a mod is a Python expression. It is a closure, as Dynamo imports globals."""
        if not text:
            return None
        bind = eval(f"lambda tanh, doc: lambda {parameters}: {text}")
        return bind(torch.tanh, self.doc.to(DEVICE))

    def mods(self, library: Library) -> dict[str, Any]:
        w = self.workload
        mods: dict[str, Any] = {"dropout": self.dropout, "dropout_seed": gpu_dropout.SEED}
        if w.mask:
            mods["block_mask"] = library.block_mask(w.mask, self.doc, w.q_len, w.kv_len)
        if w.score:
            mods["score_mod"] = library.score_mod(w.score)
        return mods

    def ours(self, library: Library, kernel: str) -> Call:
        return Plan(library, self.inputs, kernel, self.mods(library))

    def timed(self, forward: Call) -> Call:
        return forward

    def flex(self, kernel_options: dict[str, Any]) -> Call:
        w = self.workload
        torch._dynamo.config.recompile_limit = 1000
        options = {
            "score_mod": self.score_mod,
            "enable_gqa": w.heads != w.kv_heads,
            "kernel_options": kernel_options or None,
        }
        if self.mask_mod:
            mask = create_block_mask(self.mask_mod, None, None, w.q_len, w.kv_len, device=DEVICE)
            options["block_mask"] = mask
        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        return lambda: compiled(*self.inputs, **options)

    def cudnn(self) -> torch.Tensor:
        w = self.workload
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                *self.inputs, is_causal=w.mask == CAUSAL, enable_gqa=w.heads != w.kv_heads
            )

    def weights(self, scores: torch.Tensor, *at: Any) -> torch.Tensor:
        """From the scaled products at these positions."""
        if self.score_mod:
            scores = self.score_mod(scores, *at)
        if self.mask_mod:
            scores = torch.where(self.mask_mod(*at), scores, -math.inf)
        return scores.softmax(-1) * (gpu_dropout.factors(self.dropout, *at) if self.dropout else 1)

    def checker(self) -> Callable[[Any], float]:
        """Gives an output's relative L2 error."""
        w = self.workload
        queries, keys, values = self.inputs
        b, h, q = (torch.randint(n, (SAMPLED_ROWS,)).tolist() for n in (w.batch, w.heads, w.q_len))
        kv = torch.arange(w.kv_len, device=DEVICE)
        rows = []
        for at in zip(b, h, q, strict=True):
            plane = (at[0], at[1] // (w.heads // w.kv_heads))
            scores = keys[plane].double() @ queries[at].double() / math.sqrt(w.dim)
            rows.append(self.weights(scores, *at, kv) @ values[plane].double())
        expected = torch.stack(rows)
        return lambda out: float((out[b, h, q].double() - expected).norm() / expected.norm())


class QuantizedProblem(Problem):
    """Its keys and values have a scale for each row. Its inputs are what they stand for."""

    def __init__(self, workload: Workload, dtype: torch.dtype, largest: int) -> None:
        super().__init__(workload)
        scales = [tensor.abs().amax(-1).float() / largest for tensor in self.inputs[1:]]
        codes = []
        for index, scale in enumerate(scales, 1):
            scaled = self.inputs[index] / scale[..., None]
            codes.append((scaled if dtype.is_floating_point else scaled.round()).to(dtype))
            self.inputs[index] = codes[-1].float() * scale[..., None]
        self.stored = [self.inputs[0], *codes, *scales]

    def ours(self, library: Library, kernel: str) -> Call:
        return Plan(library, self.stored, kernel, self.mods(library))


class BackwardProblem(Problem):
    error_limit = GRADIENT_ERROR_LIMIT

    def __init__(self, workload: Workload, dropout: float = 0) -> None:
        super().__init__(workload, dropout)
        self.d_out = torch.randn_like(self.inputs[0])
        for tensor in self.inputs:
            tensor.requires_grad_()

    def ours(self, library: Library, kernel: str) -> Call:
        return Backward(library, self.inputs, self.d_out, kernel, self.mods(library))

    def timed(self, forward: Call) -> Call:
        # A donated buffer would allow only one backward pass.
        functorch_config.donated_buffer = False
        out = forward()
        return lambda: torch.autograd.grad(out, self.inputs, self.d_out, retain_graph=True)

    def checker(self) -> Callable[[Any], float]:
        """Gives the largest relative L2 error of the last KV head's three gradients."""
        w = self.workload
        group = w.heads // w.kv_heads

        def parts(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            heads = zip(tensors, (group, 1, 1, group), strict=False)
            return [tensor.detach()[-1, -count:].double() for tensor, count in heads]

        *inputs, d_out = parts([*self.inputs, self.d_out])
        queries, keys, values = (tensor.requires_grad_() for tensor in inputs)
        h = torch.arange(w.heads - group, w.heads, device=DEVICE)[:, None, None]
        q, kv = (torch.arange(length, device=DEVICE) for length in (w.q_len, w.kv_len))
        at = (w.batch - 1, h, q[:, None], kv)
        scores = queries @ keys.mT / math.sqrt(w.dim)
        expected = torch.autograd.grad(self.weights(scores, *at) @ values, inputs, d_out)

        def error_of(gradients: list[torch.Tensor]) -> float:
            pairs = zip(parts(gradients), expected, strict=True)
            return float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())

        return error_of


def make_problem(name: str, options: argparse.Namespace) -> Problem:
    return (BackwardProblem if options.backward else Problem)(SHAPES[name])


def variants_of(problem: Problem, options: argparse.Namespace) -> dict[str, Problem]:
    """The forms of it that only flexattn runs."""
    variants: dict[str, Problem] = {}
    if problem.workload.q_len == 1 and not options.backward:
        for cache, form in CACHES.items():
            variants[f"flexattn from {cache}"] = QuantizedProblem(problem.workload, *form)
    if options.dropout:
        variants["flexattn with dropout"] = type(problem)(problem.workload, options.dropout)
    return variants


def fill_compile_cache(name: str, setup: dict[str, Any], options: argparse.Namespace) -> None:
    problem = make_problem(name, options)
    problem.timed(problem.flex(setup))()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def compile_in_parallel(options: argparse.Namespace) -> None:
    """Inductor caches on disk. A set-up that fails here fails again when timed, and is reported."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in options.names:
            for setup in flex_setups(SHAPES[name], options).values():
                pool.submit(fill_compile_cache, name, setup, options)


def median_times(calls: dict[str, Call]) -> dict[str, float]:
    """In milliseconds. The first round is a warm-up."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=DEVICE)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            events = [
                [torch.cuda.Event(enable_timing=True) for _ in range(2)]
                for _ in range(CALLS_PER_ROUND)
            ]
            torch.cuda._sleep(HEAD_START_CYCLES)
            for start, end in events:
                flush.zero_()
                start.record()
                call()
                end.record()
            torch.cuda.synchronize()
            times[name] += [start.elapsed_time(end) for start, end in events]
    return {name: statistics.median(found[CALLS_PER_ROUND:]) for name, found in times.items()}


def measure(name: str, library: Library | None, options: argparse.Namespace) -> dict[str, Any]:
    problem = make_problem(name, options)
    workload = problem.workload
    result: dict[str, Any] = {"name": name, "shape": asdict(workload), "failures": {}}
    calls: dict[str, Call] = {}
    peers: dict[str, Call] = {}
    if library:
        calls["flexattn"] = ours_call = problem.ours(library, options.kernel)
        if isinstance(ours_call, Plan):
            result["plan"] = ours_call.explain()
    checkers = {}
    if library:
        for who, variant in variants_of(problem, options).items():
            calls[who], checkers[who] = variant.ours(library, options.kernel), variant.checker()
    if "flex" in options.peers:
        for setup, kernel_options in flex_setups(workload, options).items():
            peers[f"flex {setup}"] = problem.flex(kernel_options)
    if "cudnn" in options.peers and workload.mask in ("", CAUSAL) and not workload.score:
        peers["cudnn"] = problem.cudnn
    for peer, forward in peers.items():
        try:
            call = problem.timed(forward)
            call()
            calls[peer] = call
        except Exception as error:  # A compiler can raise anything.
            result["failures"][peer] = str(error).strip()[:300]

    result["ms"] = median_times(calls)
    error_of = problem.checker()
    result["errors"] = {who: checkers.get(who, error_of)(call()) for who, call in calls.items()}
    right = {
        who: ms for who, ms in result["ms"].items() if result["errors"][who] <= PEER_ERROR_LIMIT
    }
    result["flex_setup"] = min(
        (w for w in right if w.startswith("flex ")), key=right.__getitem__, default=None
    )
    result["flex_ms"], result["cudnn_ms"] = right.get(result["flex_setup"]), right.get("cudnn")
    result["flexattn_ms"] = ours = result["ms"].get("flexattn")
    result["speedup"] = result["flex_ms"] / ours if ours and result["flex_ms"] else None
    result["correct"] = all(
        error <= problem.error_limit
        for who, error in result["errors"].items()
        if who.startswith("flexattn")
    )
    return result


def table_row(result: dict[str, Any]) -> str:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    cells = [result["name"]]
    cells += [cell(result[key], ".3f") for key in ("flexattn_ms", "flex_ms", "cudnn_ms")]
    cells += [cell(result["speedup"], ".2f"), cell(result["errors"].get("flexattn"), ".1e")]
    cells[-1] += "" if result["correct"] else " WRONG"
    cells += [(result["flex_setup"] or "").removeprefix("flex ")]
    return f"| {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SHAPES))
    parser.add_argument("--awkward", action="store_true", help="run " + ", ".join(AWKWARD))
    parser.add_argument("--library", type=Path, help="libflexattn.so; without it, only the peers")
    parser.add_argument("--kernel", choices=list(KERNELS), default="automatic")
    parser.add_argument("--peers", default="flex,cudnn", help="flex, cudnn, both (default) or none")
    parser.add_argument("--backward", action="store_true", help="time the backward pass instead")
    parser.add_argument("--dropout", type=float, default=0, help="also time flexattn with so much")
    parser.add_argument("--quick", action="store_true", help="only Flex's default set-up")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 14), help="processes that compile Flex"
    )
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    options.names = options.names or list(AWKWARD if options.awkward else WORKLOADS)
    options.peers = set(options.peers.split(",")) - {"none"}
    if unknown := (set(options.names) - set(SHAPES)) | (options.peers - {"flex", "cudnn"}):
        parser.error(f"unknown workload or peer: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return options


def main() -> int:
    options = parse_arguments()
    library = Library(options.library) if options.library else None
    if "flex" in options.peers:
        compile_in_parallel(options)
    results: list[dict[str, Any]] = []
    report = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "results": results,
    }
    print(f"{report['card']}, PyTorch {report['torch']}, cuDNN {report['cudnn']}; median ms\n")
    print("| Workload | flexattn | Flex | cuDNN | Speed over Flex | Error | Flex's set-up |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names:
        results.append(measure(name, library, options))
        print(table_row(results[-1]), flush=True)
        speedups = [result["speedup"] for result in results if result["speedup"]]
        report["geometric_mean"] = statistics.geometric_mean(speedups) if speedups else None
        # After each workload, so that a run that is cut short leaves what it has.
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n")
    if speedups:
        mean, least = report["geometric_mean"], min(speedups)
        print(f"\nSpeed over Flex: geometric mean {mean:.2f} of {len(speedups)}, least {least:.2f}")
    for result in results:
        for who, ms in result["ms"].items():
            if who.startswith("flexattn "):
                share, error = ms / result["flexattn_ms"], result["errors"][who]
                print(
                    f"{result['name']}, {who}: {ms:.3f} ms, {share:.2f} times the plain call's "
                    f"time, error {error:.1e}"
                )
        for peer, reason in result["failures"].items():
            print(f"{result['name']}: {peer} did not run: {reason}", file=sys.stderr)
    return 0 if all(result["correct"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
