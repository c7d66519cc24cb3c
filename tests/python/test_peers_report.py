"""The peers' page and chart can be made from the stored results."""

import importlib

import numpy as np
import pytest
from manual import ROOT

STORED = ROOT / "docs/peers.json"


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench/peers")
    return importlib.import_module("report")


def test_the_page_shows_the_stored_results(report):
    assert report.markdown(report.Results.load(STORED)) == STORED.with_suffix(".md").read_text()


def test_ticks_take_the_numbers_that_matplotlib_gives(report):
    assert [report.tick_label(x) for x in np.array([1, 1.5, 10])] == ["1x", "1.5x", "10x+"]
