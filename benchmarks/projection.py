"""python projection.py ARGUMENTS: run `grf`, and project the run to more cores from its tasks.

Each batch of tasks is replayed, in order, on that many idle cores. The client's own time between
batches is serial, and a batch cannot end before the client has stored its results. Each machine of
64 cores must also fetch the whole forest and its leaf means, and the run cannot end before the
model is written. Start-up is left out.
"""

import heapq
import sys
import time

from grf_flows.cli import main
from grf_flows.job import Job
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.backend import Backend
from grf_pipeline.runtime.spill import Bulky

BYTES_PER_SECOND = 25e9 / 8
batches, whole, saving = [], [], {}


def weight(value):
    if isinstance(value, tuple | list):
        return sum(map(weight, value))
    return (
        weight(list(vars(value).values()))
        if isinstance(value, Bulky)
        else getattr(value, "nbytes", 0)
    )


def watched_map(self, function, items, *common):
    batches.append(
        batch := {"name": function.__name__, "tasks": [], "bytes": 0, "client": 0.0, "wall": 0.0}
    )

    def timed(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        batch["tasks"].append(time.perf_counter() - started)
        batch["bytes"] += weight(result) * isinstance(result, Bulky)
        return result

    started, busy = time.perf_counter(), time.thread_time()
    for result in plain_map(self, timed, items, *common):
        batch["wall"], batch["client"] = time.perf_counter() - started, time.thread_time() - busy
        yield result


def timed_execute(self, *arguments):
    started = time.perf_counter()
    lines = plain_execute(self, *arguments)
    whole.extend([time.perf_counter() - started, time.perf_counter()])
    return lines


def timed_write(folder, state, **options):
    started, busy, first = time.perf_counter(), time.thread_time(), len(batches)
    plain_write(folder, state, **options)
    if folder.name == "model":
        saving.update(started=started, seconds=time.thread_time() - busy, first=first)


def wait_for_saving(cores):
    """The model is written beside the last stages, which may end sooner."""
    later = batches[saving["first"] :]
    beside = (
        whole[1] - saving["started"] + sum(seconds_on(cores, own) - own["wall"] for own in later)
    )
    return max(0, saving["seconds"] - beside)


def seconds_on(cores, batch):
    """Blocks of rows are cut to the number of workers; other tasks keep their size."""
    if batch["name"] == "_solve_block":
        return sum(batch["tasks"]) / cores
    free = [0.0] * cores
    for task in batch["tasks"]:
        heapq.heapreplace(free, free[0] + task)
    return max(*free, batch["client"], batch["bytes"] / BYTES_PER_SECOND * (cores > 1))


if __name__ == "__main__":
    plain_map, Backend.map = Backend.map, watched_map
    plain_write, storage.write_state = storage.write_state, timed_write
    plain_execute, Job.execute = Job.execute, timed_execute
    status = main(sys.argv[1:])
    serial = whole[0] - sum(batch["wall"] for batch in batches)
    times = {
        cores: serial + sum(seconds_on(cores, own) for own in batches) + wait_for_saving(cores)
        for cores in (1, 64, 512)
    }
    moved = sum(batch["bytes"] for batch in batches) / 1e9
    print(
        f"Serial: {serial:.1f} s of {times[1]:.0f}. Trees and leaf means: {moved:.1f} GB. "
        f"Saving: {saving['seconds']:.1f} s.",
        file=sys.stderr,
    )
    for cores in (64, 512):
        print(
            f"{cores} cores: {times[cores]:.0f} s, {times[1] / times[cores]:.0f} times faster",
            file=sys.stderr,
        )
    for own in batches:
        if (seconds := seconds_on(64, own)) > 0.1:
            print(
                f"  {own['name']} × {len(own['tasks'])}: {sum(own['tasks']):.0f} s; "
                f"on 64 cores {seconds:.1f} s; client {own['client']:.1f} s",
                file=sys.stderr,
            )
    sys.exit(status)
