"""A Dask cluster of real processes on loopback, and a run whose every process is measured.

As a script, it runs run.toml with the given settings, and prints each stage as it gets under way.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from distributed import Client
from jobs import simulate

LOOPBACK = "127.0.0.1"
PRIVATE = "--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"


def warm_up():
    from grf_pipeline import CausalForest

    table = simulate("causal", 2000, 3, 0)[0]
    forest = CausalForest(n_estimators=60, max_growing_rows=200, n_jobs=1)
    forest.fit(table.filter(regex="^x"), table.y, treatment=table.w).average_effect()


class Cluster(ExitStack):
    """Its workers have loaded their kernels, and start again if they are killed."""

    def __init__(self, workers, memory):
        super().__init__()
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        self.address, self.count = f"tcp://{LOOPBACK}:{port}", workers
        self.home = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.scheduler = self._start("scheduler", "--port", port)
        options = "--nthreads", 1, "--nworkers", workers, "--memory-limit", memory
        self._start("worker", self.address, *options, "--local-directory", self.home)
        self.client = self.enter_context(Client(self.address, timeout=60, set_as_default=False))
        self.client.wait_for_workers(workers)
        self.client.run(warm_up)

    def _start(self, *words):
        command = [sys.executable, "-m", "dask", *map(str, words), *PRIVATE]
        process = psutil.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)
        self.callback(lambda: [own.kill() for own in (*process.children(True), process)])
        return process

    def workers(self):
        """All of them, once any that was killed is back."""
        pids = {}
        while len(pids) < self.count:
            time.sleep(0.1)
            pids = self.client.run(os.getpid, on_error="ignore")
        return list(map(psutil.Process, pids.values()))

    def kill_a_worker(self):
        """Each in turn."""
        min(self.workers(), key=psutil.Process.create_time).kill()

    def traffic(self):
        """The tasks so far, and the bytes that workers have fetched from each other."""
        tasks = self.client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        moved = self.client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
        return tasks, sum(moved.values())


def private_bytes(process):
    with suppress(OSError):
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


@dataclass
class Watched:
    """By role. The workers' memory is that of the fullest, and their time that of all."""

    ROLES = "client", "scheduler", "workers"
    memory: Counter = field(default_factory=Counter)
    processor: Counter = field(default_factory=Counter)
    stages: Counter = field(default_factory=Counter)  # seconds, by label
    seconds: float = 0.0
    tasks: int = 0
    moved: int = 0

    def _follow(self, process, on_stage):
        stage, since = "Starting", time.perf_counter()
        for line in process.stdout:
            self.stages[stage] += (now := time.perf_counter()) - since
            stage, since = line.strip(), now
            if on_stage and stage not in self.stages:
                on_stage(stage, process)
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"\n")
        self.stages[stage] += time.perf_counter() - since

    @classmethod
    def run(cls, folder, cluster, *settings, on_stage=None):
        """`on_stage(label, client)` may kill processes, which spoils the measures."""
        shutil.rmtree(folder / "out", ignore_errors=True)
        watched, workers, started = cls(), cluster.workers(), time.perf_counter()
        command = [sys.executable, __file__, f"dask.address={cluster.address}", *settings]
        client = psutil.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        roles = {client: "client", cluster.scheduler: "scheduler"} | dict.fromkeys(
            workers, "workers"
        )
        before, used = {own: sum(own.cpu_times()[:2]) for own in roles}, {}
        follower = threading.Thread(target=watched._follow, args=(client, on_stage))
        follower.start()
        while follower.is_alive():
            for process, role in roles.items():
                watched.memory[role] = max(watched.memory[role], private_bytes(process))
                with suppress(psutil.NoSuchProcess):
                    used[process] = sum(process.cpu_times()[:2]) - before[process]
            time.sleep(0.1)
        watched.seconds = time.perf_counter() - started
        for process, seconds in used.items():
            watched.processor[roles[process]] += seconds
        if client.wait() and not on_stage:
            raise SystemExit("The run failed.")
        if not on_stage:
            assert set(cluster.workers()) == set(workers), "a worker ran out of memory"
            watched.tasks, watched.moved = cluster.traffic()
        return watched


if __name__ == "__main__":
    from grf_flows.run import prepare

    def announce(label, done, total):
        if total and not done:
            input(label.partition(",")[0] + "\n")  # waits, so that a kill falls in this stage

    prepare("run.toml", sys.argv[1:]).execute(announce)
