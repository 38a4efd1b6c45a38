"""Real servers on loopback, for as long as a test needs them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
LOOPBACK = "127.0.0.1"


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def eventually(attempt, seconds=120):
    """Poll until `attempt` gives something true."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if found := attempt():
                return found
        except Exception:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Processes(ExitStack):
    """Each starts in an empty folder of its own, with its log there."""

    def __init__(self, folder, variables=None):
        super().__init__()
        self.folder, self.variables, self.count = folder, variables or {}, 0

    def start(self, *command, **variables):
        self.count += 1
        (home := self.folder / f"process{self.count}").mkdir()
        log = self.enter_context((home / "log").open("w"))
        environment = os.environ | self.variables | variables
        options = {"cwd": home, "env": environment, "stdout": log, "stderr": subprocess.STDOUT}
        process = psutil.Popen(list(map(str, command)), **options)
        self.callback(kill, process)
        return process
