"""Installs the package with pip into clean environments, outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import needs
import pytest
from manual import BUILD, ROOT

SYSTEM = re.compile(r"ld-.*|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+)\.so.*")

USE = """
import importlib.metadata, sys
import flexattn, numpy as np
assert flexattn.__file__.startswith(sys.prefix) and "torch" not in sys.modules
assert flexattn.__version__ == importlib.metadata.version("flexattn")
q, v = np.zeros((1, 1, 300, 1), "f4"), np.arange(300, dtype="f4").reshape(1, 1, 300, 1)
out = flexattn.attention(q, q, v, mask_mod=lambda b, h, q, kv: q >= kv, threads=2)
np.testing.assert_allclose(out, v / 2, rtol=1e-5)
print(open("/proc/self/maps").read())
"""

BESIDE_TORCH = """
import os, {first}, {second}
torch.set_num_threads(3)
assert flexattn.system_info()["threads"] == 3
x = torch.ones(1, 8, 256, 64)
(x @ x.mT).exp()
before = len(os.listdir("/proc/self/task"))
assert torch.allclose(flexattn.attention(x, x, x), x)
assert len(os.listdir("/proc/self/task")) == before, "a second team of threads was started"
print(flexattn.__file__, open("/proc/self/maps").read())
"""


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    """Returns the package's folder in a new environment."""
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install")
    try:
        run(*pip, "--no-compile", "--retries=1", "numpy", cwd=folder)
    except AssertionError:
        if os.environ.get("CI"):
            raise
        pytest.skip("cannot download NumPy")
    run(*pip, requirement, cwd=folder)
    return next(folder.glob("venv/lib/*/site-packages/flexattn"))


def openmp_runtimes(maps):
    return set(re.findall(r"/\S*/lib[gi]?omp\S*", maps))


def check_stands_alone(package):
    venv = package.parents[3]
    maps = run(venv / "bin/python", "-c", USE, cwd=venv)
    assert [Path(path).parent for path in openmp_runtimes(maps)] == [package / "lib"]

    listing = run("ldd", next(package.glob("_core*.so")), cwd=venv)
    for name, path in re.findall(r"(\S+) => (\S+)", listing):
        assert SYSTEM.fullmatch(name) or Path(path).parent == package / "lib", listing


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a wheel that the real backend makes of the build tree's extension."""
    folder = tmp_path_factory.mktemp("wheel").resolve()
    run(
        *(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", ROOT),
        f"--config-settings=cmake.source-dir={ROOT / 'tests/python/prebuilt'}",
        f"--config-settings=cmake.define.BUILT={BUILD}",
        cwd=folder,
    )
    return install(folder, next(folder.glob("flexattn-*.whl")))


def test_needs_only_numpy_and_the_c_and_cxx_runtimes(installed):
    check_stands_alone(installed)


def test_holds_the_sources_and_nothing_of_the_cxx_package(installed):
    source = ROOT / "src/python/flexattn"
    for file in (*source.rglob("*.py"), source / "py.typed", source / "_core.pyi"):
        assert (installed / file.relative_to(source)).read_bytes() == file.read_bytes()
    record = next(installed.parent.glob("flexattn-*.dist-info/RECORD")).read_text()
    assert all(line.removeprefix("__pycache__/").startswith("flexattn") for line in record.split())


def test_the_vllm_plugin_does_nothing_without_its_switch(installed, tmp_path):
    script = """
import importlib.metadata, sys
(plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins")
try:
    plugin.load()()
except ModuleNotFoundError as error:
    print(error.name)
print("flexattn" in sys.modules)
"""
    python = installed.parents[3] / "bin/python"
    assert run(python, "-c", script, cwd=tmp_path, FLEXATTN_VLLM="").split() == ["False"]
    assert run(python, "-c", script, cwd=tmp_path, FLEXATTN_VLLM="1").split() == ["vllm", "True"]


def test_carries_a_notice_for_each_library(installed):
    bundled = [re.match(r"lib([^.-]+)", file.name)[1] for file in (installed / "lib").iterdir()]
    for name in (*bundled, "hwy", "Eigen", "nlohmann", "nanobind", "robin_map"):
        texts = [file.read_text().lower() for file in (installed / "licenses" / name).iterdir()]
        assert any("copyright" in text for text in texts), name


@pytest.mark.parametrize("first, second", [("flexattn", "torch"), ("torch", "flexattn")])
def test_shares_one_openmp_runtime_with_torch(installed, tmp_path, first, second):
    torch = Path(needs.find("torch").origin).parent
    if not (torch / "lib/libgomp.so.1").exists() or not (installed / "lib/libgomp.so.1").exists():
        pytest.skip("this PyTorch and this build do not both carry libgomp")
    (tmp_path / "flexattn").symlink_to(installed)
    script = BESIDE_TORCH.format(first=first, second=second)
    output = run(sys.executable, "-c", script, cwd=tmp_path)
    assert Path(output.split()[0]).resolve().parent == installed
    assert len(openmp_runtimes(output)) == 1


@pytest.mark.full
def test_installs_from_a_git_url(tmp_path):
    """It builds the last commit from nothing."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    check_stands_alone(install(tmp_path.resolve(), f"git+{ROOT.as_uri()}@{commit}"))
