"""The kernels read bottom up, and only compiler/ knows of Numba and LLVM."""

import ast
import graphlib
from pathlib import Path

import grf_kernels

ROOT = Path(grf_kernels.__file__).parent
LAYERS = ["arrays", "records", "compiler", "ranks", "encode", "grow", "alpha", "moments", "learn"]


def imported(path):
    """Whatever might be a module, by its full name."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): set(imported(path))
    for path in ROOT.rglob("*.py")
    if path.stem != "__init__"
}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def test_no_folder_imports_one_above_it():
    for module, names in IMPORTS.items():
        assert not {name for name in names & IMPORTS.keys() if layer(name) > layer(module)}, module


def test_files_import_each_other_in_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_only_the_compiler_folder_imports_numba_or_llvm():
    users = {
        LAYERS[layer(module)]
        for module, names in IMPORTS.items()
        if any(name.startswith(("numba", "llvmlite")) for name in names)
    }
    assert users == {"compiler"}
