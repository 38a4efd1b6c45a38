"""Imports point one way: flows → pipeline → kernels."""

import ast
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


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("layer", BANNED)
def test_no_layer_imports_one_above_it(layer):
    found = {name for path in (ROOT / layer).rglob("*.py") for name in imported(path)}
    assert "numpy" in found
    assert not found & BANNED[layer]
