"""Every block of the manual has a test, and what the manual names exists."""

import re
import subprocess
from pathlib import Path

import manual
import pytest
from manual import PAGES, ROOT, Block

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def a_test_has(text: str) -> bool:
    return any(text in code for path, code in manual.sources().items() if path.startswith("tests/"))


def is_excerpt(block: Block) -> bool:
    """Whether its lines are, in order, those of an example that its page names."""
    for path in re.findall(r"examples/[\w/]+\.cc?\b", block.page.read_text("utf-8")):
        lines = (line.strip() for line in manual.sources()[path].splitlines())
        if all(line.strip() in lines for line in block.code.splitlines() if line):
            return True
    return False


@pytest.mark.parametrize("block", manual.blocks(*PAGES), ids=str)
def test_each_block_has_a_test(block):
    if copy := re.match(r"// (examples/[\w/.]+)", block.code):
        assert block.code == manual.sources()[copy[1]]
    elif block.language == "cpp":
        tested = "int main(" in block.code or a_test_has(f"blocks/{block}") or is_excerpt(block)
        assert tested, f"include blocks/{block} in tests/docs/fragments.cc"
    elif block.language == "cmake":
        assert a_test_has(f"blocks/{block}"), f"include blocks/{block} in a test's project"
    elif block.language == "python":
        call = f'programs_of("{block.page.relative_to(ROOT)}")'
        assert a_test_has(call), f"no test runs manual.{call}"
    else:
        # test_docs_commands.py has the first two, and the third is no code.
        assert block.language in ("sh", "console", "text"), "name the block's language"


def test_the_python_page_runs_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program in manual.programs_of("docs/python.md"):
        names = {"__name__": "__main__"}
        exec(program, names)
    assert names["rounded"].shape == names["gentler"].shape == names["q"].shape
    assert names["projected"].shape == (101, 512)


def test_the_sparse_page_selects_what_its_mask_shows():
    (program,) = manual.programs_of("docs/sparse.md")
    names = {}
    exec(program, names)
    assert abs(names["out"] - names["same"]).max() < 1e-5


def test_the_errors_of_storage_are_those_that_the_example_prints():
    program = manual.BUILD / "tests/docs/example_quantization_error"
    if not program.is_file():
        pytest.skip("the examples are not built")
    output = subprocess.check_output([program], text=True)
    printed = [line.split()[-2:] for line in output.splitlines()]
    table = manual.prose(ROOT / "docs/accuracy.md").split("| Storage |")[1].split("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert [row[0] for row in rows] == list(dict(printed))
    for name, *shown in rows:
        errors = [float(error) for dtype, error in printed if dtype == name]
        assert list(map(float, shown)) == pytest.approx(errors, rel=0.1), name


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", manual.prose(target), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, path


def test_the_readme_lists_each_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", manual.prose(PAGES[0])))
    assert listed == {page.name for page in PAGES[1:]}


@each_page
def test_the_files_and_variables_that_it_names_exist(page):
    text = page.read_text("utf-8")
    paths = {str(each) for path in map(Path, manual.sources()) for each in (path, *path.parents)}
    # A path may leave out src/. What starts with flexattn/ may be in an installation.
    tops = {*manual.FOLDERS, *(folder.name for folder in (ROOT / "src").iterdir())}
    for path, top in re.findall(r"(?<=[` ])(([\w.]+)/[\w/.-]*\w)(?=[` \n])", text):
        assert top not in tops or path in paths or f"src/{path}" in paths, path
    for name in set(re.findall(r"FLEXATTN_\w+", text)):
        assert any(name in code for code in manual.sources().values()), name
