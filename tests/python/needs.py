"""Skips tests whose packages or models could not be downloaded.

A test file that imports one at its top calls `needs.package("torch")` first.
"""

import functools
import importlib
import importlib.util
import os
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")


def find(name: str) -> ModuleSpec:
    """If the package `name` is missing the test is skipped, but in CI it fails."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        if _is_set("CI") or _is_set("FLEXATTN_REQUIRE_TORCH"):
            pytest.fail(f"{name} is not installed, and CI or FLEXATTN_REQUIRE_TORCH is set")
        pytest.skip(f"{name} is not installed", allow_module_level=True)
    return spec


def package(name: str) -> ModuleType:
    """Finds and imports it."""
    find(name)
    return importlib.import_module(name)


@functools.cache
def _download(name: str) -> str | Exception:
    hub = importlib.import_module("huggingface_hub")
    wanted = {
        "allow_patterns": ["*.json", "*.txt", "*.model", "*.safetensors"],
        "ignore_patterns": ["*/*"],
    }
    try:
        return hub.snapshot_download(name, **wanted)
    except Exception as error:  # The client's errors have no common base.
        return error


def model(name: str) -> str:
    """The folder of a model of the Hugging Face hub. Skips the test if it cannot be had."""
    package("torch")
    package("transformers")
    folder = _download(name)
    if isinstance(folder, Exception):
        pytest.skip(f"cannot download {name}: {type(folder).__name__}: {folder}"[:300])
    if not any(file.endswith(".safetensors") for file in os.listdir(folder)):
        pytest.skip(f"the download of {name} has no weights")
    return folder
