"""`make docs` refuses a public name that has no documentation."""

import shutil
import subprocess
import sys

import pytest
from manual import ROOT

ADDITIONS = {
    "merge.h": "namespace flexattn {\nvoid bare();\n/// New.\nstruct New { int field; };\n}",
    "c/core.h": "void flexattn_bare(void);\nenum { FLEXATTN_BARE = 1 };",
}
WITH_A_BARE_METHOD = """
import runpy, sys
import flexattn
exec("def bare(self): ...", vars(flexattn._attention))
flexattn.Plan.bare = flexattn._attention.bare
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.full
def test_it_lists_exactly_the_undocumented_names(tmp_path):
    pytest.importorskip("pdoc", reason="`make docs` installs pdoc")
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    for header, code in ADDITIONS.items():
        with (include / "flexattn" / header).open("a") as file:
            print(code, file=file)
    build = [ROOT / "apidoc/build.py", tmp_path / "docs", "--include", include]
    result = subprocess.run(
        [sys.executable, "-c", WITH_A_BARE_METHOD, *build],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    _, _, listing = result.stderr.partition("have no documentation:\n")
    names = {line.split()[-1] for line in listing.splitlines()}
    assert names == {"bare", "field", "flexattn_bare", "FLEXATTN_BARE", "flexattn.Plan.bare"}
