"""Reads what record.py has stored, and lays figures out as tables."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent / "peers"))

from results import PEERS, Results

RUNS = 5

Cells = list[str]


class Machine:
    """One folder of results."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name: str = self.read("machine")["name"]

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def read(self, name: str) -> Any:
        return json.loads((self.folder / f"{name}.json").read_text())

    def runs(self, kind: str, workload: str) -> list[dict[str, Any]]:
        files = [self.read(f"{kind}-{run}") for run in range(1, RUNS + 1)]
        found = [result for file in files for result in file if result["name"] == workload]
        if len(found) != RUNS or not all(result["correct"] for result in found):
            sys.exit(f"{self.folder} does not have {RUNS} correct runs of {workload}")
        return found

    def median(self, workload: str, field: str, kind: str = "workloads") -> float:
        return float(median(result[field] for result in self.runs(kind, workload)))

    def peers(self, workload: str) -> dict[str, float]:
        """For each library, the median time of the set-up whose median is least."""
        times: dict[str, dict[str, list[float]]] = {}
        for run in range(1, RUNS + 1):
            row = Results.load(self.folder / f"peers-{run}.json").rows[workload]
            for peer, timings in row.timings.items():
                for each in timings:
                    if each.seconds and not each.screening and not each.stopped:
                        setups = times.setdefault(PEERS[peer], {})
                        setups.setdefault(each.setup, []).append(each.seconds)
        return {peer: min(map(median, setups.values())) for peer, setups in times.items()}

    def leads(self, workload: str) -> dict[str, float]:
        """Each peer's time over flexattn's."""
        times = self.peers(workload)
        ours = times.pop("flexattn")
        return {peer: seconds / ours for peer, seconds in times.items()}


def table(header: Cells, rows: Iterable[Cells], words: int = 1) -> str:
    """The first `words` columns hold text, and the others numbers."""
    rule = "|" + "---|" * words + "---:|" * (len(header) - words)
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n\n" + "\n".join([lines[0], rule, *lines[1:]]) + "\n\n"
