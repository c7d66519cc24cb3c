"""The tables of docs/cuda.md, from the files that `bench/peers/gpu.py --json` writes."""

import json
from pathlib import Path
from typing import Any

from chart import figure
from recorded import Cells, table

PASSES = ("forward", "backward")


def _times(result: dict[str, Any]) -> Cells:
    if not result["correct"]:
        raise SystemExit(f"the GPU's result for {result['name']} was wrong")
    times = (result[key] for key in ("flexattn_ms", "flex_ms", "cudnn_ms"))
    return [*("-" if ms is None else figure(ms) for ms in times), f"{result['speedup']:.2f}"]


def _row(result: dict[str, Any]) -> Cells:
    dropped = result["ms"].get("flexattn with dropout")
    cost = "-" if dropped is None else f"{dropped / result['flexattn_ms'] - 1:.0%}"
    return [f"`{result['name']}`", *_times(result), cost]


def _shape(result: dict[str, Any]) -> Cells:
    shape = result["shape"]
    sizes = "{batch}, {heads}/{kv_heads}, {q_len} x {kv_len}, {dim}".format(**shape)
    mods = ", ".join(f"`{shape[kind]}`" for kind in ("mask", "score") if shape[kind])
    return [f"`{result['name']}`", sizes, mods]


def gpu_parts(folder: Path) -> dict[str, str]:
    """What stands between each pair of marks."""

    def read(name: str) -> Any:
        return json.loads((folder / f"{name}.json").read_text("utf-8"))

    parts, first = {}, read("forward")
    header = ["flexattn", "Flex", "cuDNN", "Speed over Flex", "Dropout adds"]
    for name in PASSES:
        report = read(name)
        results = report["results"] + read(f"awkward-{name}")["results"]
        parts[f"gpu-{name}"] = table([f"{name.capitalize()}: ms", *header], map(_row, results))
        parts[f"gpu-{name}-mean"] = f"{report['geometric_mean']:.2f}"
    parts["gpu-shapes"] = table(["Workload", "Shape", "Mods"], map(_shape, results), 3)
    parts["gpu-card"] = f"{first['card']}, with PyTorch {first['torch']}"
    decode = next(each["ms"] for each in first["results"] if each["name"] == "gpu-decode")
    for cache in ("i8", "fp8"):
        parts[f"gpu-{cache}"] = f"{decode['flexattn'] / decode[f'flexattn from {cache}']:.2f}"
    return parts
