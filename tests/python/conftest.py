"""Reports the tests that were skipped for want of a package or a model. See needs.py."""

from collections import Counter
from pathlib import Path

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
