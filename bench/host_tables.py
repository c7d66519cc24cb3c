"""The manual's tables of whole models, in the two servers and in transformers.

A machine on which they were not timed has none.
"""

from collections.abc import Iterator
from statistics import geometric_mean, median

from recorded import Cells, Machine, table

SHORT, LONG = 128, 4096  # Tokens in the servers' prompts.
SERVERS = {
    "llama-cpp": "llama.cpp, SmolLM2-135M",
    "llama-cpp-q8_0": "The same with a q8_0 cache",
    "llama-cpp-wide": "llama.cpp, wide",
    "vllm": "vLLM 0.33, SmolLM2-135M",
    "vllm-wide": "vLLM 0.33, wide",
}
DTYPES = {"bf16": "bfloat16", "f32": "float32"}
MODELS = {
    "minilm-1x12": "MiniLM, 1 x 12 tokens",
    "minilm-8x256": "MiniLM, 8 x 256",
    "smollm-12+24": "SmolLM2-135M, 12 and 24 new",
    "smollm-2048": "SmolLM2-135M, 2,048",
    "smollm-2048+64": "SmolLM2-135M, 2,048 and 64 new",
}
WAYS = {"flexattn": "flexattn", "frozen": "With `freeze`", "compiled": "Compiled"}


def server_table(machine: Machine) -> str:
    phases = [f"{phase} {n}" for phase in ("prefill of", "decode after") for n in (SHORT, LONG)]

    def row(step: str) -> Cells:
        speeds = machine.read(step)
        gains = (median(ours / stock for stock, ours in speeds[phase]) for phase in phases)
        return [SERVERS[step], *(f"{gain:.2f}" for gain in gains)]

    rows = [row(step) for step in SERVERS if machine.has(step)]
    return table([machine.name, *map(str.capitalize, phases)], rows) if rows else ""


def model_rows(machine: Machine, dtype: str) -> Iterator[Cells]:
    rounds = machine.read(f"transformers-{dtype}")
    gains = {
        name: [median(each["sdpa"] / each[way] for each in rounds[name]) for way in WAYS]
        for name in MODELS
    }
    for name, title in MODELS.items():
        milliseconds = median(each["sdpa"] for each in rounds[name]) * 1e3
        yield [title, dtype, f"{milliseconds:.1f}", *(f"{gain:.2f}" for gain in gains[name])]
    means = map(geometric_mean, zip(*gains.values(), strict=True))
    yield ["Geometric mean", dtype, "", *(f"{mean:.2f}" for mean in means)]


def model_table(machine: Machine) -> str:
    dtypes = [dtype for dtype in DTYPES if machine.has(f"transformers-{dtype}")]
    if not dtypes:
        return ""
    rows = (row for dtype in dtypes for row in model_rows(machine, dtype))
    version = machine.read(f"transformers-{dtypes[0]}")["torch"]
    header = [machine.name, "Dtype", "SDPA, ms", *WAYS.values()]
    return table(header, rows, 2) + f"The version of PyTorch is {version}.\n\n"
