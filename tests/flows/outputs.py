"""Compare published folders."""

from pathlib import Path


def snapshot(folder):
    """Each file's bytes, other than a run's hidden checkpoints."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in files
        if not any(part.endswith(".work") for part in path.parts)
    }


def same_output(first, second, model=True):
    """Byte for byte. The manifest alone may differ: it has the times."""
    first, second = snapshot(first), snapshot(second)
    assert first.keys() == second.keys() >= {"estimates.parquet", "report.html"}
    compared = (name for name in first if model or not name.startswith("model/"))
    assert {name for name in compared if first[name] != second[name]} <= {"manifest.json"}
