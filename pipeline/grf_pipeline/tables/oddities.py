"""What new rows hold that the training data did not. Counts add up over batches."""

from collections.abc import Iterator

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.cautions import Caution, Warn
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.kinds import UNSEEN


class Oddities:
    def __init__(self, covariates: Covariates) -> None:
        self._covariates = covariates
        self._blank, self._unseen = np.zeros((2, len(covariates.names)), np.int64)

    def add(self, points: Floats) -> "Oddities":
        categorical = self._covariates.categorical
        self._blank += np.isnan(points).sum(axis=0)
        if categorical:
            self._unseen[categorical] += (points[:, categorical] == UNSEEN).sum(axis=0)
        return self

    @property
    def unseen_levels(self) -> dict[str, int]:
        """Rows with a new level, by column."""
        names = self._covariates.names
        return {names[j]: int(self._unseen[j]) for j in np.flatnonzero(self._unseen)}

    def warnings(self) -> Iterator[Caution]:
        training = self._covariates
        for name, count in self.unseen_levels.items():
            yield (
                Caution(
                    "unseen_levels",
                    f"{name!r} has a level unseen in training in {count:,} query row(s). "
                    "It counts as blank.",
                )
            )
        for column in np.flatnonzero(self._blank):
            if training.ranks[column].all():
                is_category = training.is_category[column]
                stand_in = "an average level" if is_category else "its lowest value"
                yield (
                    Caution(
                        "new_blanks",
                        f"{training.names[column]!r} is blank in {self._blank[column]:,} query "
                        "row(s) but never in training. Those rows are treated as having "
                        f"{stand_in}.",
                    )
                )


def warn_of_oddities(covariates: Covariates, points: Floats, warn: Warn) -> None:
    """For rows that come all at once."""
    for caution in Oddities(covariates).add(points).warnings():
        warn(caution)
