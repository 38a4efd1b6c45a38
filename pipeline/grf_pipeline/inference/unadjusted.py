"""What ignoring the covariates gives: the difference in means, least squares or 2SLS."""

from collections.abc import Iterator

import numpy as np

from grf_pipeline.backends.base import Threads
from grf_pipeline.inference.effects import Effects
from grf_pipeline.inference.instruments import Instrument
from grf_pipeline.inference.results import Row, row
from grf_pipeline.moments.base import Moment
from grf_pipeline.tables.sample import Sample
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.uniform import UniformWeighting


def unadjusted(sample: Sample, moment: Moment, effects: Effects) -> Iterator[Row]:
    """A row for each of the effects. `sample` is uncentred, and has the averages' weights."""
    population, contrasts = effects.population, effects.contrasts
    if "instrument" in sample.roles:
        for k, contrast in enumerate(contrasts):
            yield Instrument.of(sample, k).two_stage(population, "2sls", contrast.name)
        return
    everyone, anywhere = UniformWeighting(sample, small_sample=True), Queries(rows=np.zeros(1, int))
    found = everyone.solve(moment.equations(sample), anywhere, True, Threads(1), "")
    assert found.std_error is not None
    outcomes = sample.roles["outcome"].values.T.repeat(
        len(contrasts) // len(sample.names("outcome")), 0
    )
    for c, y, estimate, error in zip(
        contrasts, outcomes, found.estimate[0], found.std_error[0], strict=True
    ):
        if c.arms is None:
            yield row("least_squares", c.name, estimate, error, population.degrees)
            continue
        shares = np.array([population.average(member) for member in c.arms.member])
        baseline, other = c.arms.member[:, population.rows] / shares[:, None]
        residual = y[population.rows] - population.average(y)
        judged = population.judge(estimate, error**2, other - baseline, residual)
        yield row("difference_in_means", c.name, *judged)
