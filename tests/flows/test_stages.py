"""A stage needs only its settings and paths. The job's cache saves time, and changes nothing."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from grf_flows import predict, run
from grf_pipeline import load
from outputs import same_output

CONFIG, OUT = "conf/quickstart.toml", Path("runs/quickstart")
QUICK = ["forest.n_estimators=100", "forest.adaptive=false", "analysis.heterogeneity=false"]
CUSTOM = ["model={moment = 'mine.py:psi', parameters = ['half']}", "analysis={}"]
CUSTOM += ["data={path = '../data/tutoring.csv', outcome = 'score', covariates = ['age']}"]


def forgetful(stage):
    """The stage, begun with every earlier file on disk and nothing in memory."""

    def call(job, *arguments):
        for write in job.writing:
            write.result()
        job.cache.clear()
        path = stage(job, *arguments)
        assert path.exists()
        return path

    return call


@pytest.mark.parametrize(
    "overrides",
    [[], ["predict.path=../data/tutoring.csv"], CUSTOM],
    ids=["out of bag", "new rows", "custom moment"],
)
def test_a_run_works_from_paths_alone(project, monkeypatch, overrides):
    monkeypatch.setattr("grf_pipeline.publish.exports.ESTIMATES_PER_BLOCK", 700)
    monkeypatch.setattr("grf_pipeline.publish.exports.MOST_SAMPLED", 1000)
    Path("conf/mine.py").write_text("def psi(theta, obs):\n    return obs[0] - 2 * theta[0]\n")
    run.prepare(CONFIG, [*QUICK, *overrides, "output.path=../cached"]).execute()
    run.prepare(CONFIG, [*QUICK, *overrides]).execute(wrap=forgetful)
    same_output(OUT, "cached")


def test_a_prediction_works_from_paths_alone(project):
    run.prepare(CONFIG, QUICK).execute()
    predict.prepare(str(OUT), "data/tutoring.csv", "cached").execute()
    predict.prepare(str(OUT), "data/tutoring.csv", "scored").execute(wrap=forgetful)
    same_output("scored", "cached")


def test_the_sample_is_written_once_and_no_id_is_published_with_the_model(project, monkeypatch):
    monkeypatch.setattr("grf_pipeline.runtime.storage.SMALLEST_PART", 1)
    data = pd.read_csv("data/tutoring.csv")
    data.assign(pupil="pupil-" + data.pupil.astype(str)).to_csv("data/tutoring.csv", index=False)
    inodes = []

    def watched(stage):
        def call(job, *arguments):
            inodes.extend(file.stat().st_ino for file in job.work.glob("training/arrays.bin"))
            return stage(job, *arguments)

        return call

    run.prepare(CONFIG, [*QUICK, "analysis={}"]).execute(wrap=watched)
    assert inodes[0] in {part.stat().st_ino for part in OUT.glob("model/part*")}
    assert not any(b"pupil-" in file.read_bytes() for file in OUT.glob("model/*"))
    assert not list(OUT.rglob("*.arrow"))
    assert list(OUT.parent.iterdir()) == [OUT]
    assert len(load(OUT).predict()) == len(data)


EXAMPLES = """
import doctest
from grf_flows import flows

for flow in (flows.run, flows.predict, flows.evaluate, flows.study):
    example = doctest.DocTestParser().get_doctest(flow.fn.__doc__, {**vars(flows)}, "", None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example) == (0, 1)
"""


def test_the_examples_of_the_flows_run(project):
    """In a process of their own, so that Prefect's temporary server ends with them."""
    subprocess.run([sys.executable, "-c", EXAMPLES], check=True)
