"""The measurements, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

PEERS = {
    "flexattn": "flexattn",
    "flex": "FlexAttention",
    "sdpa": "SDPA",
    "onednn": "oneDNN",
    "eigen": "Eigen",
}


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


@dataclass
class Row:
    """One workload."""

    group: str
    dtype: str  # Empty for a mask workload. For a linear one, the weight's.
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    paged: bool = False  # Only flexattn runs it.
    linear: bool = False

    def best(self, peer: str, dtype: str | None = None) -> Timing | None:
        """The peer's fastest set-up, in one dtype or in any."""
        timings = self.timings.get(peer, [])
        timed = [t for t in timings if t.seconds and dtype in (None, t.dtype)]
        return min(timed, key=lambda t: t.seconds or 0, default=None)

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
        """Gives each paged form the peers' times on its plain form."""
        for name, row in self.rows.items():
            if plain := self.rows.get(plain_form(name)):
                row.timings |= {p: ts for p, ts in plain.timings.items() if p != "flexattn"}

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
