"""Makes an installed package stand alone: copies in its shared libraries, and their licences.

Usage: bundle.py BUILT_EXTENSION INSTALLED_PACKAGE [HEADER...]

Each HEADER is a file of a library that is compiled in, whose licence is wanted too.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# What every Linux system has, and a GPU's driver.
SYSTEM = re.compile(r"(ld-.*|lib(c|c\.musl-.*|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+|cuda))\.so")
# The loader shares a library between extensions by its name. An OpenMP runtime keeps its own, so
# that a process has one, whether this package or PyTorch brought it. The others get a new name, so
# that they neither replace nor are replaced by another version.
OPENMP = re.compile(r"lib(gomp|omp|iomp5)\.so")


def output_of(*command: str | Path) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=environment
    ).stdout


def query(*command: str | Path) -> list[str]:
    """The lines that a package manager answers, if there is one and it knows."""
    if shutil.which(command[0]) is None:
        return []
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    return result.stdout.splitlines() if result.returncode == 0 else []


def libraries_of(extension: Path) -> dict[str, Path]:
    found = {}
    for name, path in re.findall(
        r"(?m)^\s*(\S+) => (.*?)(?: \(0x\w+\))?$", output_of("ldd", extension)
    ):
        if SYSTEM.match(Path(name).name):
            continue
        if not Path(path).is_file():
            sys.exit(f"{extension} needs {name}, which was not found")
        found[name] = Path(path)
    return found


def notices_of(file: Path) -> list[Path]:
    """The licence files of the Debian, RPM or conda package, or the prefix, that holds `file`."""
    real = file.resolve()
    # dpkg knows a file by one of its two names where /lib is a link to /usr/lib.
    for path in (str(real), str(real).removeprefix("/usr")):
        for line in query("dpkg-query", "--search", path)[-1:]:
            notice = Path("/usr/share/doc", re.split("[:,]", line)[0], "copyright")
            if notice.is_file():
                named = re.findall(
                    r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text("utf-8")
                )
                return [notice, *(Path(name) for name in set(named) if Path(name).is_file())]
    if listed := [Path(line) for line in query("rpm", "-qf", "--licensefiles", real)]:
        return [path for path in listed if path.is_file()]
    for prefix in real.parents:
        for record in prefix.glob("conda-meta/*.json"):
            package = json.loads(record.read_text("utf-8"))
            if str(real.relative_to(prefix)) in package.get("files", ()):
                folder = Path(package.get("extracted_package_dir", prefix), "info", "licenses")
                return [path for path in folder.rglob("*") if path.is_file()]
    patterns = (f"share/{kind}/*{short_name(file)}*/LICEN[CS]E*" for kind in ("doc", "licenses"))
    return [
        path for pattern in patterns for prefix in real.parents for path in prefix.glob(pattern)
    ]


def short_name(file: Path) -> str:
    """ "dnnl" for libdnnl.so.2, and "hwy" for hwy/highway.h."""
    return (
        file.name.removeprefix("lib").partition(".")[0] if ".so" in file.name else file.parent.name
    )


def copy_notices(files: list[Path], folder: Path) -> None:
    for file in files:
        target = folder / short_name(file)
        target.mkdir(parents=True, exist_ok=True)
        for notice in notices_of(file):
            shutil.copyfile(notice, target / notice.name)
        if not any(target.iterdir()):
            print(f"warning: no licence was found for {file}: add it before you pass the wheel on")

    nanobind = importlib.metadata.distribution("nanobind")
    for entry in nanobind.files or ():
        text = None
        if entry.name == "LICENSE":
            name, text = "nanobind", entry.read_text()
        elif entry.name == "robin_map.h":  # Part of nanobind. Its first comment is its licence.
            name, text = "robin_map", entry.read_text().partition("*/")[0]
        if text is not None:
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / "LICENSE").write_text(text, "utf-8")


def copy_libraries(libraries: dict[str, Path], extension: Path, folder: Path) -> None:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    patchelf = shutil.which("patchelf", path=search)
    if patchelf is None:
        sys.exit("patchelf was not found: pip install patchelf")

    names = {}
    for name, source in libraries.items():
        digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
        names[name] = name if OPENMP.match(name) else name.replace(".so", f"-{digest}.so", 1)

    def relink(file: Path, search_path: str) -> None:
        needed = [
            name for name in output_of(patchelf, "--print-needed", file).split() if name in names
        ]
        for name in needed:
            if names[name] != name:
                output_of(patchelf, "--replace-needed", name, names[name], file)
        if needed:
            output_of(patchelf, "--set-rpath", search_path, file)

    folder.mkdir(exist_ok=True)
    for name, source in libraries.items():
        copy = folder / names[name]
        shutil.copyfile(source, copy)
        copy.chmod(0o755)
        if names[name] != name:
            output_of(patchelf, "--set-soname", names[name], copy)
        relink(copy, "$ORIGIN")
    relink(extension, f"$ORIGIN/{folder.name}")


def main() -> None:
    built, package, *headers = map(Path, sys.argv[1:])
    libraries = libraries_of(built)
    copy_libraries(libraries, package / built.name, package / "lib")
    copy_notices([*libraries.values(), *headers], package / "licenses")


if __name__ == "__main__":
    main()
