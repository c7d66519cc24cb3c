"""The measurements, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

PEERS = {
    "flexattn": "flexattn",
    "flex": "FlexAttention",
    "sdpa": "SDPA",
    "onednn": "oneDNN",
    "vllm": "vLLM",
    "openvino": "OpenVINO",
    "onnxruntime": "ONNX Runtime",
    "ggml": "llama.cpp",
    "eigen": "Eigen",
}
# These run a `-paged` form themselves.
PAGED_PEERS = ("flexattn", "vllm", "openvino")
# These are also shown in the workload's own dtype.
OWN_DTYPE_PEERS = ("flex", "sdpa")
# A set-up that took at most this many times as long as its peer's best may yet be the best.
CLOSE_SETUP = 1.3
# A peer that took more than this many times as long as the fastest peer cannot overtake it.
CLOSE_PEER = 1.5


def plain_form(name: str) -> str:
    """The workload that poses the same problem on plain tensors, if there is one; else `name`."""
    return name.removesuffix("-paged")


@dataclass
class Timing:
    """One peer in one set-up. Without `seconds`, `note` says why."""

    setup: str
    dtype: str
    seconds: float | None = None
    stopped: bool = False  # Its first run had not ended after `seconds`.
    error: float | None = None
    note: str = ""
    kernel: str = ""  # What the peer says that it ran.
    screening: bool = False  # From an earlier or a rough run, which served to choose set-ups.


@dataclass
class Row:
    """One workload."""

    group: str
    dtype: str  # Empty for a mask workload. For a linear one, the weight's.
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    paged: bool = False
    linear: bool = False  # Whether it has frozen weights, alone or in a layer.

    def best(self, peer: str, dtype: str | None = None) -> Timing | None:
        """The peer's fastest set-up, in one dtype or in any."""
        timings = self.timings.get(peer, [])
        timed = [t for t in timings if t.seconds and dtype in (None, t.dtype)]
        return min(timed, key=lambda t: (t.screening, t.seconds), default=None)

    def winners(self, within: float) -> dict[str, set[str]]:
        """The set-ups to time again, of those that took at most `within` times flexattn's time."""
        ratios = {
            peer: [(r, t) for t in timings if not t.stopped and (r := self.ratio(t))]
            for peer, timings in self.timings.items()
            if peer != "flexattn"
        }
        lowest = {peer: min(r for r, _ in pairs) for peer, pairs in ratios.items() if pairs}
        chosen = {}
        for peer, best in lowest.items():
            slack = CLOSE_SETUP if best <= CLOSE_PEER * min(lowest.values()) else 1
            own_dtype = self.best(peer, self.dtype) if peer in OWN_DTYPE_PEERS else None
            chosen[peer] = {
                t.setup
                for r, t in ratios[peer]
                if r <= within and (r <= slack * best or t is own_dtype)
            }
        return chosen

    def ratio(self, timing: Timing | None) -> float | None:
        """How many times as long as flexattn it took."""
        ours = self.best("flexattn")
        if timing and timing.seconds and ours and ours.seconds:
            return timing.seconds / ours.seconds
        return None


@dataclass
class Results:
    machine: dict[str, str]
    rows: dict[str, Row] = field(default_factory=dict)

    def share_peer_times(self) -> None:
        """Gives each paged form the times on its plain form of the peers without pages."""
        for name, row in self.rows.items():
            if plain := self.rows.get(plain_form(name)):
                row.timings |= {p: ts for p, ts in plain.timings.items() if p not in PAGED_PEERS}

    def save(self, path: Path) -> None:
        temporary = path.with_suffix(".tmp")
        temporary.write_text(json.dumps(asdict(self), indent=1) + "\n")
        temporary.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        results = Results(stored["machine"])
        for name, row in stored["rows"].items():
            timings = {peer: [Timing(**t) for t in ts] for peer, ts in row["timings"].items()}
            results.rows[name] = Row(**row | {"timings": timings})
        return results
