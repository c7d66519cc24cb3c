"""Includes point one way, and the extension is as its stub says."""

import ast
import re

import manual
from manual import ROOT

from flexattn import _core

BACKENDS = {"cpu", "cuda", "reference"}


def test_a_folder_includes_only_from_those_above_it_in_the_manual():
    table = manual.prose(ROOT / "docs/developing.md").split("## Folders")[1].split("\n## ")[0]
    rows = [re.findall(r"`(.*?)`", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.M)]
    folders = [(folder, place, row[0]) for place, row in enumerate(rows) for folder in row]

    def row_of(path):
        """The place and first folder of the row that names the nearest folder above `path`."""
        above = [entry for entry in folders if path.startswith(entry[0] + "/")]
        assert above, f"docs/developing.md does not list the folder of {path}"
        return max(above)[1:]

    files, seen = manual.sources(), 0
    for path, code in files.items():
        if path.startswith(("tests/", "examples/")):
            continue
        for name in re.findall(r'^# *include ["<](.*?)[">]', code, re.M):
            for included in {name, f"src/{name}", f"include/{name}"} & files.keys():
                (place, folder), (other_place, other) = row_of(path), row_of(included)
                assert other_place <= place, f"{path} includes {name}"
                backends = {*folder.split("/"), *other.split("/")} & BACKENDS
                assert len(backends) < 2, f"{path} includes another backend"
                seen += 1
    assert seen > 1000


def test_the_algorithms_name_no_engine():
    engines = re.findall(r"\{(\w+?)_\w*engine,", (ROOT / "src/cpu/engines/registry.cc").read_text())
    names = set(engines) - {"f32", "bf16", "integer", "bytes"}  # These are ordinary words too.
    assert {"amx", "onednn"} < names
    for path, code in manual.sources().items():
        if path.startswith("src/cpu/attention/"):
            assert not re.search("|".join(names), code, re.I), path


def test_public_headers_include_no_dependency():
    for path, code in manual.sources().items():
        if path.startswith("include/"):
            allowed = {"stdint.h", "mpi.h"} if path.endswith("/mpi.h") else {"stdint.h"}
            assert set(re.findall(r"#include <(\w*[./].*)>", code)) <= allowed, path


def test_the_stub_names_what_the_extension_has():
    def compare(body, actual):
        nodes = [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        declared = {node.name for node in nodes if not node.name.startswith("_")}
        assert declared == {name for name in vars(actual) if not name.startswith("_")}
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                compare(node.body, getattr(actual, node.name))

    compare(ast.parse((ROOT / "src/python/flexattn/_core.pyi").read_text()).body, _core)
