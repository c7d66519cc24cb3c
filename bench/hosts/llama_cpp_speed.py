"""Tokens a second in llama-bench, with and without the plugin. Other arguments go to it."""

import json
import os
import subprocess
from pathlib import Path
from statistics import median

from pairs import Figures, in_turn, parser_for, report

BUILD = Path(__file__).parents[2] / "build-llama-cpp"


def name_of(row: dict[str, int]) -> str:
    if not row["n_prompt"]:
        return f"decode after {row['n_depth']}"
    return f"prefill of {row['n_prompt']}" + (f" after {row['n_depth']}" if row["n_depth"] else "")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=f"{BUILD}/model.gguf")
    parser.add_argument("--stock", default="", help="more arguments for stock alone")
    options, flags = parser.parse_known_args()

    def measure(with_plugin: bool) -> Figures:
        command = [f"{BUILD}/bin/llama-bench", "-m", options.model, "-o", "jsonl", *flags]
        variables = dict(os.environ)
        if with_plugin:
            variables["GGML_BACKEND_PATH"] = str(BUILD / "libggml-flexattn.so")
        else:
            command += options.stock.split()
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            rows = [json.loads(line) for line in process.stdout]
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit("llama-bench has failed")
        figures = {name_of(row): median(row["samples_ts"]) for row in rows}
        return figures | {"peak MiB": usage.ru_maxrss / 1024}

    report(in_turn(measure, options.runs), options.json)


if __name__ == "__main__":
    main()
