"""Designs with known truth.

A design is a function design(n, random, **options). It returns the keywords of `fit` as a dict,
plus "truth": the true parameters at its rows, as {parameter: values}, as a function of the
parameter's name, or as bare values for a method with one parameter. A `*_hat` is the true
nuisance. A design that takes `testing` is told when its rows are to serve as test points.
"""

import functools
from collections.abc import Callable
from typing import Any

from grf_pipeline.studies.designs import awkward, families, generators, paper
from grf_pipeline.studies.designs.planted import planted

_FUNCTIONS: list[Callable[..., dict[str, Any]]] = [
    paper.table1,
    paper.iv_stress,
    paper.mean_shift,
    paper.scale_shift,
    paper.iv_confounded,
    paper.iv_splits,
    families.line,
    families.cubic,
    families.surface,
    families.classes,
    families.arms,
    families.two_instruments,
    families.slopes,
    families.binary,
    families.counts,
    families.lifetimes,
    families.treated_lifetimes,
    awkward.weak_compliance,
    awkward.one_sided_compliance,
    awkward.absent_compliance,
    awkward.good_overlap,
    awkward.poor_overlap,
    awkward.never_treated,
    awkward.sharp_rule,
    awkward.few_clusters,
    awkward.rare_outcome,
    awkward.heavy_tails,
    planted,
]
DESIGNS = {function.__name__: function for function in _FUNCTIONS} | {
    name: functools.partial(generators.generate, name) for name in generators.SHAPES
}
