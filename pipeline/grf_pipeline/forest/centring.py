"""What comes before the main forest: the nuisances, and what they show of the design."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grf_pipeline.forest.growth import Grower
from grf_pipeline.forest.guards import Guards
from grf_pipeline.forest.nuisances import NuisanceForests, cross_fit
from grf_pipeline.forest.overlap import find_overlap, find_strata
from grf_pipeline.forest.settings import ForestSettings
from grf_pipeline.forest.strata import Strata
from grf_pipeline.moments.base import Moment


def centre(
    grower: Grower, moment: Moment, settings: ForestSettings, models: Mapping[str, Any]
) -> tuple[Grower, Guards | None]:
    """A grower on the centred sample; and for effects, the guards of their estimates.

    `settings` are those of the nuisance forests, and `models` take their place for some roles.
    """
    sample, seed, backend = grower.sample, grower.seed, grower.backend
    roles = [own for own in moment.centred if own in sample.roles and own not in sample.nuisances]
    strata = find_strata(sample, set(roles)) if moment.effects else Strata(sample)
    forests = NuisanceForests(seen := strata.hidden(), settings, seed, backend)
    fits = {
        role: cross_fit(models[role], seen, role, seed, backend)
        if role in models
        else forests.regress(sample.roles[role], role)
        for role in roles
    }
    sample = replace(sample, nuisances=sample.nuisances | fits)
    if not moment.effects:
        return forests.grower.on(sample), None
    overlap, sample = find_overlap(forests, sample, set(roles), strata)
    guards = Guards.learn(grower.on(sample), moment, overlap)
    return forests.grower.on(guards.sample), guards
