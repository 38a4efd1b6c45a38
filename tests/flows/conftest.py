import shutil
import signal
from pathlib import Path

import pytest

from grf_flows.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the example configs and data, as the working folder."""
    for name in ("conf", "data"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def grf(project, capsys):
    """Run a command in this process without Prefect; keywords are --set pairs, with __ for dots."""

    def call(*arguments, **overrides):
        pairs = [f"--set={key.replace('__', '.')}={value}" for key, value in overrides.items()]
        status = main([*arguments, "--direct", *pairs])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    handler = signal.getsignal(signal.SIGTERM)
    yield call
    signal.signal(signal.SIGTERM, handler)
