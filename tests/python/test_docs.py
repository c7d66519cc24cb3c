"""The manual's examples run, and the extension is as its stub says."""

import ast
import re
from pathlib import Path

from flexattn import _core

ROOT = Path(__file__).resolve().parents[2]


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)
    assert len(blocks) > 5
    exec("\n".join(blocks), {"__name__": "__main__"})


def test_the_stub_names_what_the_extension_has():
    def compare(body, actual):
        nodes = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        declared = {node.name for node in nodes if not node.name.startswith("_")}
        assert declared == {name for name in vars(actual) if not name.startswith("_")}
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                compare(node.body, getattr(actual, node.name))

    compare(ast.parse((ROOT / "src/python/flexattn/_core.pyi").read_text()).body, _core)
