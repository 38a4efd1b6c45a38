"""Designs with known truth.

A design is a function design(n, random, **options). It returns the keywords of `fit` as a dict,
plus "truth": the true parameters at its rows, as {parameter: values}, as a function of the
parameter's name, or as bare values for a method with one parameter. A `*_hat` is the true
nuisance. A design that takes `testing` is told when its rows are to serve as test points.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.studies.designs import awkward, families, generators, paper, quasi_experiments
from grf_pipeline.studies.designs.planted import planted

_FUNCTIONS: list[Any] = [*paper.DESIGNS, *families.DESIGNS, *awkward.DESIGNS, planted]
_FUNCTIONS += quasi_experiments.DESIGNS
DESIGNS: dict[str, Callable[..., paper.Draw]] = {design.__name__: design for design in _FUNCTIONS}
DESIGNS |= {name: functools.partial(generators.generate, name) for name in generators.SHAPES}


def truths(draw: Mapping[str, Any], parameters: list[str], rows: int) -> dict[str, Floats]:
    """The true values of those parameters that the design knows."""
    truth = draw["truth"]
    if isinstance(truth, Mapping) or callable(truth):
        given = {name: truth(name) if callable(truth) else truth.get(name) for name in parameters}
    else:
        given = {parameters[0]: truth} if len(parameters) == 1 else {}
    known = {name: value for name, value in given.items() if value is not None}
    if not known:
        raise InputError(f"The design gives no truth for any of the parameters {parameters}.")
    return {name: np.full(rows, value, float) for name, value in known.items()}
