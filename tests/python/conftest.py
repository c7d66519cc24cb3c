"""Fixtures for tests that need a package or a model. See needs.py."""

from collections.abc import Callable
from types import ModuleType

import needs
import pytest


@pytest.fixture(scope="session")
def needs_torch() -> ModuleType:
    return needs.package("torch")


@pytest.fixture(scope="session")
def needs_transformers(needs_torch: ModuleType) -> ModuleType:
    return needs.package("transformers")


@pytest.fixture(scope="session")
def needs_model() -> Callable[[str], str]:
    """`needs_model("openai-community/gpt2")` is a folder for `from_pretrained`."""
    return needs.model
