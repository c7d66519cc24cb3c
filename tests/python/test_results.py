"""The manual's measured figures are those of the stored results."""

import importlib
import json
import shutil
from xml.etree import ElementTree

import pytest
from manual import ROOT


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench/peers")
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("tables")


def test_the_tables_and_the_chart_are_up_to_date(tables):
    for path, text in tables.outputs().items():
        assert path.read_text("utf-8") == text, "run bench/tables.py"


def test_another_machine_adds_columns_of_medians(tables, tmp_path):
    for name in (tables.HEADLINE, "other"):
        shutil.copytree(tables.RESULTS / tables.HEADLINE, tmp_path / name)
    about = tmp_path / "other/machine.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"name": "Other"}))
    for run, seconds in enumerate([0.9, 0.001, 0.456, 0.2, 7], start=1):
        file = tmp_path / f"other/workloads-{run}.json"
        changed = {"seconds": seconds, "ceiling_fraction": seconds}
        file.write_text(json.dumps([each | changed for each in json.loads(file.read_text())]))

    page = tables.outputs(tmp_path)[ROOT / "docs/performance.md"]
    assert "| Other: ms | Other: of ceiling |" in page
    assert page.count("| 456 | 46% |") == len(tables.WORKLOADS) - len(tables.TABLES["masks"])


def test_a_run_of_the_peers_gives_a_report(tables, tmp_path):
    report = importlib.import_module("report")
    results = report.Results.load(tables.RESULTS / tables.HEADLINE / "peers-1.json")
    report.write_beside(tmp_path / "peers.json", results)
    ours = tables.figure(results.rows["llama"].best("flexattn").seconds * 1e3)
    assert f"| {ours} |" in (tmp_path / "peers.md").read_text("utf-8")
    assert f"{ours} ms" in ElementTree.parse(tmp_path / "peers.svg").getroot().itertext()
