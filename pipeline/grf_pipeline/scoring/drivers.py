"""What drives a model's estimates, from the Shapley contributions of some training rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from grf_pipeline.inference.results import Table
from grf_pipeline.scoring.compact import why_not_compact
from grf_pipeline.scoring.scorer import WholeScorer

ROWS, TREES = 200, 256  # a picture needs no more
MOST_COVARIATES, MOST_PARAMETERS, PANELS = 50, 8, 4


@dataclass(frozen=True, repr=False)
class Drivers(Table):
    """The table has each covariate's mean absolute contribution to each parameter."""

    panels: list[tuple[pd.Series, pd.Series]]  # of the largest: its values, and its contributions


def find_drivers(scorer: WholeScorer) -> Drivers | None:
    """None, if that would be slow or there is nothing to show."""
    covariates, parameters = scorer.covariates, scorer.facts.parameters
    too_wide = len(covariates.names) > MOST_COVARIATES or len(parameters) > MOST_PARAMETERS
    if too_wide or not covariates.varies or why_not_compact(scorer.model):
        return None
    points = covariates.values(scorer.model.sample.spaced_rows(ROWS))
    found = scorer.explainer_of(TREES).in_tasks(points, scorer.context)[:, :, :-1]
    pairs = pd.MultiIndex.from_product(
        [parameters, covariates.names], names=["parameter", "covariate"]
    )
    sizes = pd.DataFrame(abs(found).reshape(len(points), -1)).mean().to_numpy()
    table = pairs.to_frame(index=False).assign(mean_absolute_contribution=sizes)
    order, panels = np.argsort(-sizes, kind="stable"), []
    for parameter, column in (divmod(int(own), len(covariates.names)) for own in order[:PANELS]):
        values = covariates.decoded(column, points[:, column]).rename(covariates.names[column])
        panels.append((values, pd.Series(found[:, parameter, column], name=parameters[parameter])))
    return Drivers(table.iloc[order].reset_index(drop=True), panels)
