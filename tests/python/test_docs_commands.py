"""The manual's shell commands.

Those of the tool run. Those that build, install or need other hardware have their targets, scripts
and flags checked.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import manual
import needs
import numpy as np
import pytest
from manual import BUILD, PAGES, ROOT

import flexattn as fa

# Today's blocks, and the released ones that differ.
BLOCKS = {
    block.code: block for block in manual.blocks(*sorted(manual.RELEASED.glob("*.md")), *PAGES)
}.values()
SCRIPTS = [block for block in BLOCKS if block.language == "sh"]
SESSIONS = [block for block in BLOCKS if block.language == "console"]
# test_docs.py checks the paths and variables in their arguments.
OTHER_PROGRAMS = {
    ".",
    "c++",
    "cc",
    "export",
    "pip",
    "pkg-config",
    "prefix/quickstart",
    "vllm",
}


def run(command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A folder with the tool and the examples."""
    if not (BUILD / "flexattn").is_file():
        pytest.skip("the tool is not built")
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def supply_inputs(block, folder):
    """The released manual read files that nothing made. Today's makes all of its own, one of them
    from a model, which only test_scripts_on_a_real_model downloads."""
    names = ["layer"] if "save_layer.py save layer.safetensors" in block.code else []
    if block.page.parent == manual.RELEASED:
        names = ["in", "layer", "documents"]
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 16), np.float32)
    tables = {"doc": np.arange(4096) // 64, "slopes": np.float32([0.5, 0.25])}
    for name in names:
        fa.save_safetensors(folder / f"{name}.safetensors", {"q": q, "k": k, "v": v, **tables})


def commands(script):
    """The words of each simple command, from its program on."""
    for line in script.replace("\\\n", " ").splitlines():
        substitution = r"\$\(([^()]*)\)"
        for part in (*re.findall(substitution, line), *re.sub(substitution, "", line).split("&&")):
            words = shlex.split(part, comments=True)
            while words and re.match(r"\w+=", words[0]):
                words.pop(0)
            if words:
                yield words


def cmake_code():
    return "".join(code for path, code in manual.sources().items() if "CMakeLists" in path)


def check_target(name):
    configured = f"/{name}.dir\n" in (BUILD / "CMakeFiles/TargetDirectories.txt").read_text()
    assert configured or re.search(rf"add_\w+\({re.escape(name)}\s", cmake_code()), name


def check_script(path, arguments):
    """It must know each flag, and a first word such as a subcommand."""
    code = manual.sources()[path]
    if path.endswith(".sh"):  # It may hand them on.
        for name in re.findall(r"\$here/(\w+\.py)", code):
            code += manual.sources()[f"{Path(path).parent}/{name}"]
    for word in arguments:
        assert not word.startswith("--") or re.search(rf"{word.split('=')[0]}[^\w-]", code), word
    if arguments and re.fullmatch("[a-z]+", arguments[0]) and "add_subparsers" in code:
        assert f'"{arguments[0]}"' in code


def check_make(words):
    recipe = run(["make", "--dry-run", *words[1:]], ROOT)
    for name, _, value in (word.partition("=") for word in words if "=" in word):
        assert f"$({name})" in manual.sources()["Makefile"], name
        if name == "ARGS":
            script = re.search(rf"(\S+\.sh) {re.escape(value)}", recipe)
            assert script, "the target takes no ARGS"
            check_script(script[1], shlex.split(value))


def with_value(words, flag, value):
    at = words.index(flag) if flag in words else len(words)
    return [*words[:at], flag, value, *words[at + 2 :]]


def run_tool(words, folder, slow):
    """A benchmark runs once, and on the CPU alone. Unless `slow`, a custom problem is made small,
    and a set of workloads is only listed."""
    if words[1:2] == ["bench"] and not {"--list", "--help", "--export"} & {*words}:
        chosen = json.loads(run([*words, "--list", "--json"], folder))
        if "cuda" in words or (len(chosen) > 1 and not slow):
            return
        words = with_value(words, "--seconds", "0")
        if chosen[0]["name"] == "custom" and not slow:
            words = [*with_value(words, "--len", "256"), "--warm"]
    run(words, folder)


def check(words, folder, slow=False):
    program = words[0]
    scripts = [at for at, word in enumerate(words[:2]) if word in manual.sources()]
    if program == "build/flexattn":
        run_tool(words, folder, slow)
    elif program == "make":
        check_make(words)
    elif program == "cmake":
        for name in words[words.index("--target") + 1 :] if "--target" in words else []:
            check_target(name)
    elif program == "ctest":
        assert "-R" not in words or words[words.index("-R") + 1].strip("^$") in cmake_code()
    elif program.startswith("build-llama-cpp/bin/"):
        assert Path(program).name in run(["make", "--dry-run", "llama-cpp"], ROOT)
    elif program.startswith("build") or (program == "mpirun" and words[-1].startswith("build/")):
        check_target(Path(words[-1] if program == "mpirun" else program).name)
    elif scripts:
        check_script(words[scripts[0]], words[scripts[0] + 1 :])
    else:
        known = program in OTHER_PROGRAMS or program == "mpirun" or words[1:2] == ["-m"]
        assert known, f"no check knows the command {words}"


@pytest.mark.parametrize("block", SCRIPTS, ids=str)
def test_scripts(block, checkout):
    run(["bash", "-n", "-c", block.code], checkout)
    supply_inputs(block, checkout)
    for words in commands(block.code):
        check(words, checkout)


def test_the_readme_links_its_program(checkout):
    (block,) = [block for block in SCRIPTS if "prefix/quickstart" in block.code]
    script = block.code.removeprefix("make\n")  # `make test` has done that.
    output = run(["bash", "-e", "-c", script], checkout, LD_LIBRARY_PATH="prefix/lib")
    assert output.endswith("62% skipped, out = 0.38\n")


@pytest.mark.parametrize("block", SESSIONS, ids=str)
def test_sessions_print_what_they_show(block, checkout):
    for step in re.split(r"^\$ ", block.code, flags=re.M)[1:]:
        command, _, output = step.partition("\n")
        assert run(["bash", "-c", command], checkout).replace(" \n", "\n") == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_within_the_text(page, checkout):
    programs = "make|bash|python|ctest|build/flexattn"
    for line in set(re.findall(rf"`((?:{programs})\s[^`]*)`", manual.prose(page))):
        (words,) = commands(line.replace("\n", " "))
        listed = ["--list"] if words[:2] == ["build/flexattn", "bench"] else []
        check(words + listed, checkout)


@pytest.mark.full
@pytest.mark.parametrize("block", [b for b in SCRIPTS if "flexattn bench" in b.code], ids=str)
def test_whole_benchmarks(block, checkout):
    supply_inputs(block, checkout)
    for words in commands(block.code):
        check(words, checkout, slow=True)


@pytest.mark.full
@pytest.mark.parametrize("block", [b for b in SCRIPTS if "save_layer.py" in b.code], ids=str)
def test_scripts_on_a_real_model(block, checkout):
    needs.model("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run(["bash", "-e", "-c", block.code], checkout, PATH=path)
