"""The entry point that vLLM calls in each of its processes. See docs/servers.md.

It lies outside the package so that nothing is imported while the switch is off. And vLLM would only
log an error in importing it, whereas one from `register` stops the server.
"""

import importlib
import os


def register() -> None:
    switch = os.environ.get("FLEXATTN_VLLM") or "0"
    if switch not in ("0", "1"):
        raise ValueError(f"FLEXATTN_VLLM is {switch!r}, but must be 0 or 1")
    if switch == "1":
        importlib.import_module("flexattn.vllm").register()
