"""Imports point one way: flows → pipeline → kernels, and down the library's layers."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BANNED = {
    "grf_kernels": {
        "grf_pipeline",
        "grf_flows",
        "prefect",
        "pandas",
        "pyarrow",
        "dask",
        "distributed",
    },
    "pipeline": {"grf_flows", "prefect"},
}


LIBRARY = ROOT / "pipeline/grf_pipeline"
LAYERS = [
    ["runtime"],
    ["report"],
    ["tables"],
    ["solvers"],
    ["moments"],
    ["weightings"],
    ["learners"],
    ["strategies"],
    ["inference"],
    ["model"],
    ["scoring"],
    ["estimators"],
    ["publish", "studies"],
]
SOURCES = {
    ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for top in (ROOT / "grf_kernels", LIBRARY, ROOT / "flows/grf_flows")
    for path in top.rglob("*.py")
}


def imported(path):
    """The modules that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in names)


@pytest.mark.parametrize("top", BANNED)
def test_no_top_package_imports_one_above_it(top):
    files = (ROOT / top).rglob("*.py")
    packages = {name.partition(".")[0] for path in files for name in imported(path)}
    assert "numpy" in packages
    assert not packages & BANNED[top]


@pytest.mark.parametrize("package", sorted(p.parent.name for p in LIBRARY.glob("*/__init__.py")))
def test_a_package_imports_only_from_lower_layers(package):
    height = next(index for index, layer in enumerate(LAYERS) if package in layer)
    allowed = {package, *(name for layer in LAYERS[:height] for name in layer)}
    for path in (LIBRARY / package).rglob("*.py"):
        parts = (f"{name}.".split(".") for name in imported(path))
        assert {used for top, used, *_ in parts if top == "grf_pipeline"} <= allowed, path


def test_the_docs_show_these_layers():
    table = (ROOT / "docs/architecture.md").read_text().split("| Package | Job |")[1]
    cells = re.findall(r"^\| (`.+?`) \|", table.partition("\n\n")[0], re.MULTILINE)
    assert [re.findall(r"\w+", cell) for cell in reversed(cells)] == LAYERS


def test_no_modules_import_each_other_in_a_cycle():
    uses = {module: set(imported(path)) & SOURCES.keys() for module, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(uses).static_order())) == len(SOURCES)


def test_no_state_travels_in_context_variables():
    assert not [module for module, path in SOURCES.items() if "contextvars" in imported(path)]
