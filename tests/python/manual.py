"""The manual's pages and their fenced blocks, and the source that they speak of."""

import functools
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FLEXATTN_BUILD_DIR", ROOT / "build"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = ROOT / "tests/released/manual"
FOLDERS = (
    ".ci",
    "apidoc",
    "bench",
    "cmake",
    "examples",
    "include",
    "src",
    "templates",
    "tests",
    "third_party",
)

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)


@dataclass(frozen=True)
class Block:
    page: Path
    number: int
    """From 1, among the page's blocks in its language."""
    language: str
    code: str

    def __str__(self) -> str:
        """The name that tests/docs/CMakeLists.txt gives its file."""
        return f"{self.page.stem}_{self.number}.{self.language}"


def blocks(*pages: Path) -> list[Block]:
    found = []
    for page in pages:
        counts: Counter[str] = Counter()
        for language, code in _FENCED.findall(page.read_text("utf-8")):
            counts[language] += 1
            found.append(Block(page, counts[language], language, code))
    return found


def prose(page: Path) -> str:
    """The page without its blocks."""
    return _FENCED.sub("", page.read_text("utf-8"))


def python_of(page: str | Path) -> str:
    """The page's Python blocks, as one program."""
    code = "\n".join(block.code for block in blocks(ROOT / page) if block.language == "python")
    assert code, f"{page} has no Python"
    return code


def programs_of(page: str) -> list[str]:
    """The page's Python as it was released, if it was and differs, and then as it is today."""
    released = RELEASED / Path(page).name
    versions = [released, page] if released.exists() else [page]
    return list(dict.fromkeys(map(python_of, versions)))


@functools.cache
def sources() -> dict[str, str]:
    """The text of each file of the project but the manual, by its path."""
    files = [ROOT / "CMakeLists.txt", ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in FOLDERS:
        files += [file for file in (ROOT / folder).rglob("*") if "__pycache__" not in file.parts]
    return {
        file.relative_to(ROOT).as_posix(): file.read_text("utf-8", "replace")
        for file in files
        if file.is_file() and RELEASED not in file.parents
    }
