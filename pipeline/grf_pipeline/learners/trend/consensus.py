"""Tell a chain that is stuck in a poor explanation, by how far it lies from the other chains."""

import numpy as np

from grf_pipeline.learners.trend.chain import Job
from grf_pipeline.learners.trend.schedule import Result
from grf_pipeline.learners.trend.terms import from_codes

PROBED_ROWS = 1000
STRAY = 5.0  # times the typical chain's distance


class Consensus:
    """The median of one outcome's chains. `noise` is the variance of a constant's estimate."""

    def __init__(self, job: Job, results: list[Result], noise: float) -> None:
        step = -(-len(job.folds) // PROBED_ROWS)
        self._basis = from_codes(np.ascontiguousarray(job.codes[: job.shared, ::step]))
        self._median = np.median([own.held_out.mean(self._basis) for own in results], axis=0)
        self._limit = STRAY * (np.median(list(map(self.distance, results))) + noise)

    def distance(self, result: Result) -> float:
        return float((result.held_out.mean(self._basis) - self._median).var(axis=1).sum())

    def rejects(self, result: Result) -> bool:
        return bool(self.distance(result) > self._limit)
