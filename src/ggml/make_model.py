"""Usage: make_model.py LLAMA_CPP_DIR OUTPUT

Converts SmolLM2-135M-Instruct, by Hugging Face under Apache 2.0, to GGUF with llama.cpp's script.
"""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(source: Path, output: Path) -> None:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    partial = output.with_suffix(".partial")
    script = source / "convert_hf_to_gguf.py"
    command = [sys.executable, str(script), folder, "--outtype", "f16", "--outfile", str(partial)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    partial.replace(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
