"""Simulates many threads on a grid of shapes, and prints the worst and the best speed-ups."""

import argparse
import itertools
import json
import subprocess
from pathlib import Path

TOOL = Path(__file__).parents[1] / "build/flexattn"
BATCHES = 1, 5
HEADS = (1, 1), (8, 1), (16, 1), (9, 3), (28, 4), (32, 8), (12, 12)
QUERIES = 1, 5, 48, 65, 300
KEYS = 700, 3000, 20000
DIMS = 64, 128
# In pairs times the head size. Less takes one thread under half a millisecond, and more is slow.
LEAST_WORK, MOST_WORK = 8e6, 1.5e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", default="64")
    threads = parser.parse_args().threads
    rows = []
    for batch, (heads, kv_heads), q_len, kv_len, dim in itertools.product(
        BATCHES, HEADS, QUERIES, KEYS, DIMS
    ):
        if not LEAST_WORK <= batch * heads * q_len * kv_len * dim <= MOST_WORK:
            continue
        shape = f"--batch {batch} --heads {heads} --kv-heads {kv_heads} --q-len {q_len} "
        shape += f"--kv-len {kv_len} --dim {dim}"
        command = f"bench {shape} --warm --simulate {threads} --seconds 0 --json"
        (result,) = json.loads(subprocess.check_output([TOOL, *command.split()]))
        rows.append((result["speedup"], result["speedup"] * result["seconds"] * 1e3, shape))
    rows.sort()
    print(f"{len(rows)} shapes, with a median of {rows[len(rows) // 2][0]:.1f}")
    for title, some in (("all", rows), ("from 10 ms", [row for row in rows if row[1] >= 10])):
        print(title)
        for speedup, milliseconds, shape in (*some[:6], some[-1]):
            print(f"{speedup:6.1f} {milliseconds:8.2f} ms on one thread  {shape}")


if __name__ == "__main__":
    main()
