"""`grf study` beside a loop over grf, and what scheduling costs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from designs import draw, write_pair
from jobs import HERE, parser, run_grf, timed

from grf_flows.config import read_study_config
from grf_pipeline.runtime.context import Context

CAUSAL = """designs = ["table1"]
replications = 200
test_points = 1000
grid = {n = [2000], p = [10]}
methods.paper = {model = {moment = "causal"}, forest = {adaptive = false}}
output.path = "out"
"""
SMALL = HERE.parent / "conf/studies/least_squares.toml"


def study(config, out):
    command = [sys.executable, "-m", "grf_flows", "study", config, "--direct"]
    seconds = timed(
        subprocess.run, [*command, f"--set=output.path={out}"], check=True, capture_output=True
    )
    return seconds, json.loads((out / "manifest.json").read_text())["seconds"]["replicate"]


def throughput(folder, rscript):
    (folder / "study.toml").write_text(CAUSAL)
    files = [
        write_pair(draw("table1", 2000, {}, 0, index), folder / f"{index}.csv")
        for index in range(8)
    ]
    ours = 60 * 200 / study(folder / "study.toml", folder / "out")[0]
    theirs = 60 * len(files) / run_grf(rscript, "causal", 2000, files)[0]
    print(
        f"Replications per minute: {ours:.0f}, start-up included; grf {theirs:.1f}; "
        f"{ours / theirs:.1f} times"
    )


def scheduling(folder):
    """The floor is two bare loops at once, each over half of the replications."""
    loops = [
        subprocess.Popen(
            [sys.executable, __file__, "--half", folder / name], stdout=subprocess.PIPE
        )
        for name in "ab"
    ]
    floor = max(float(loop.communicate()[0]) for loop in loops)
    found = study(SMALL, folder / "small")[1]
    print(
        f"5,000 small replications: {found:.2f} s on Dask, {floor:.2f} s in bare loops; "
        f"{found / floor - 1:+.0%}"
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--half", help="internal: time one bare loop into this folder")
    chosen = options.parse_args()
    if chosen.half:
        config = read_study_config(Path(SMALL), ["replications=313", f"output.path={chosen.half}"])
        print(timed(config.open().compute, Context()))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            throughput(Path(scratch), chosen.rscript)
            scheduling(Path(scratch))
