"""Builds the reference of the C++, C and Python interfaces, and fails on an undocumented name.

Doxygen reads the headers, and pdoc the docstrings. A name is documented if one of its overloads
is. A class's comment covers its constructors, destructor and assignment. The comment of a C struct
or enum also covers the members that it shares with a C++ one that it links to. In Python, the
docstring of a class or module covers the variables that it names.
"""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, parse

import pdoc
import pdoc.doc
import pdoc.render

import flexattn

HERE = Path(__file__).resolve().parent
MODULES = ["flexattn", "flexattn.torch", "flexattn.transformers", "flexattn.vllm"]
INDEX = """<!doctype html>
<title>flexattn {version}</title>
<h1>flexattn {version}</h1>
<ul>
<li><a href="cpp/namespaceflexattn.html">C++</a>
<li>C: its <a href="cpp/c__api_8h.html">conventions</a>, and the
  <a href="cpp/files.html">headers</a> in flexattn/c
<li><a href="python/flexattn.html">Python</a>
</ul>
"""


def run_doxygen(include: Path, output: Path) -> list[Element]:
    """Returns each file, namespace, class and struct that it found."""
    settings = (HERE / "Doxyfile").read_text() + (
        f'INPUT = "{include}"\nSTRIP_FROM_PATH = "{include}"\nINCLUDE_PATH = "{include}"\n'
        f'OUTPUT_DIRECTORY = "{output}"\nPROJECT_NUMBER = {flexattn.__version__}\n'
    )
    if subprocess.run(["doxygen", "-"], input=settings, text=True, check=False).returncode:
        sys.exit("Doxygen failed")
    listed = parse(output / "xml/index.xml").getroot()
    files = (output / f"xml/{entry.get('refid')}.xml" for entry in listed)
    return [each for file in files for each in parse(file).getroot() if each.get("kind") != "dir"]


def comment(element: Element) -> list[Element]:
    return element.findall("briefdescription/*") + element.findall("detaileddescription/*")


def name_of(element: Element) -> str:
    return element.findtext("name") or element.findtext("compoundname") or ""


def members(element: Element) -> list[Element]:
    found = element.findall("sectiondef/memberdef") + element.findall("enumvalue")
    return [each for each in found if each.get("prot") == "public" and each.get("kind") != "friend"]


def undocumented_in_headers(compounds: list[Element]) -> Iterator[str]:
    enums = [each for scope in compounds for each in members(scope) if each.get("kind") == "enum"]
    scopes = {scope.get("id"): scope for scope in compounds + enums}
    for scope in scopes.values():
        links = [ref.get("refid") for part in comment(scope) for ref in part.iter("ref")]
        linked = [each for link in links if link in scopes for each in members(scopes[link])]
        shared = {name_of(each) for each in linked if comment(each)}
        suffixes = tuple(f"_{name}" for name in shared)
        own = name_of(scope).rpartition("::")[2]
        known = {name_of(each) for each in members(scope) if comment(each)}
        known |= {own, f"~{own}", "operator=", "struct_size"}  # c_api.h explains the last.
        if scope.get("kind") not in ("file", "enum") and own != "std" and not comment(scope):
            yield name_of(scope)
        for name in dict.fromkeys(map(name_of, members(scope))):
            is_field = own.startswith("flexattn_") and name in shared
            is_value = name.startswith("FLEXATTN_") and name.lower().endswith(suffixes)
            if not (name in known or is_field or is_value or name.startswith("@")):
                yield f"{name_of(scope)}: {name}"


def is_foreign(scope: pdoc.doc.Namespace, member: pdoc.doc.Doc) -> bool:
    """Whether another package, such as PyTorch, defines it for us or for a base class."""
    bases = [
        x for x in getattr(scope.obj, "__mro__", ()) if not x.__module__.startswith("flexattn")
    ]
    inherited = any(member.name in {*vars(x), *getattr(x, "__annotations__", ())} for x in bases)
    return inherited or not member.taken_from[0].startswith("flexattn")


def undocumented_in_python(scope: pdoc.doc.Namespace) -> Iterator[str]:
    submodules = scope.submodules if isinstance(scope, pdoc.doc.Module) else []
    for member in (*scope.members.values(), *submodules):
        if member.name.startswith("_") or is_foreign(scope, member):
            continue
        named = isinstance(member, pdoc.doc.Variable) and f"`{member.name}`" in scope.docstring
        # Dataclasses and nanobind put a signature there.
        lines = [x for x in member.docstring.splitlines() if not x.startswith(f"{member.name}(")]
        if not named and not any(lines):
            yield member.fullname
        if isinstance(member, pdoc.doc.Namespace):
            yield from undocumented_in_python(member)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--include", type=Path, default=HERE.parent / "include")
    options = parser.parse_args()
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)

    missing = list(undocumented_in_headers(run_doxygen(options.include.resolve(), output)))
    # pdoc cannot evaluate annotations whose names are imported only for type checkers.
    warnings.filterwarnings("ignore", module="pdoc")
    pdoc.render.configure(docformat="markdown", show_source=False)
    pdoc.pdoc(*MODULES, output_directory=output / "python")
    for module in MODULES:
        missing += undocumented_in_python(pdoc.doc.Module.from_name(module))
    if missing:
        sys.exit("These public names have no documentation:\n  " + "\n  ".join(missing))
    (output / "index.html").write_text(INDEX.format(version=flexattn.__version__))
    print(f"The reference is in {output}/index.html")


if __name__ == "__main__":
    main()
