"""llama-bench with and without the plugin. Other arguments are llama-bench's."""

import argparse
import json
import os
import subprocess
from pathlib import Path
from statistics import median

from pairs import Figures, compare

BUILD = Path(__file__).parents[2] / "build-llama-cpp"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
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
        name = "p{n_prompt} n{n_gen} d{n_depth}".format
        figures = {name(**row): median(row["samples_ts"]) for row in rows}
        return figures | {"peak MiB": usage.ru_maxrss / 1024}

    compare("tokens a second", measure, options.runs)


if __name__ == "__main__":
    main()
