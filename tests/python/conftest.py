"""Fixtures for tests that need a package or a model. See needs.py."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import needs
import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--skip-report", type=Path, help="write what was skipped, and why, here")


def pytest_sessionfinish(session: pytest.Session) -> None:
    """CTest shows nothing of a run that passes, so it would hide skips."""
    report = session.config.getoption("--skip-report")
    if report is None:
        return
    results = session.config.pluginmanager.get_plugin("terminalreporter").stats
    reasons = Counter(skip.longrepr[2] for skip in results.get("skipped", []))
    report.parent.mkdir(exist_ok=True)
    report.write_text("".join(f"{report.name}: {why} ({n} x)\n" for why, n in reasons.items()))
    if session.exitstatus == pytest.ExitCode.OK and not results.get("passed"):
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.fixture(scope="session")
def needs_torch() -> ModuleType:
    return needs.package("torch")


@pytest.fixture(scope="session")
def needs_model() -> Callable[[str], str]:
    """`needs_model("openai-community/gpt2")` is a folder for `from_pretrained`."""
    return needs.model
