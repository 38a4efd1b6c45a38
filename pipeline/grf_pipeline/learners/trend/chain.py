"""One Markov chain: its arrays, and the changes that are made to them between sweeps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Floats
from grf_kernels.learn.chain import sweep
from grf_kernels.learn.curves import add_grams
from grf_kernels.learn.state import (
    ABSENT,
    CODES,
    DEPTHS,
    KNOTS,
    LEAF,
    NODES,
    SETTINGS,
    SIZE,
    Curves,
    Cuts,
    Part,
    Sampler,
    Trees,
)
from grf_pipeline.learners.trend import curve_priors, directions
from grf_pipeline.learners.trend.draws import list_curves, sum_curves
from grf_pipeline.learners.trend.regression import Regression
from grf_pipeline.learners.trend.terms import choose_knots, from_codes, make_basis, to_codes
from grf_pipeline.runtime.backend import Shared

DEEPER_SPLITS = np.append(0.95 / np.arange(2, DEPTHS), 0)  # the first guess, below the root
FEW_ROWS = 50  # a part with so many takes half of its noise from the level's


@dataclass(frozen=True, eq=False)
class Job(Shared):
    regression: Regression
    codes: Bytes  # (terms, n): first those that every part may read, then the level's own
    places: Floats  # (terms, KNOTS): of the knots, from 0 to 1
    shared: int  # how many terms every part may read
    folds: Bytes
    sweeps: tuple[int, int]  # without the fold: as a rule, and at most
    goes_on: bool  # whether a stage with all rows follows


def _padded(values: Any, dtype: type) -> Any:
    """Whole vectors along the last axis."""
    padded = np.zeros((*values.shape[:-1], -(-values.shape[-1] // WIDTH) * WIDTH), dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def _empty_parts(regression: Regression, terms: int, screened_out: int) -> Part:
    """They are all 0, and may read no term and grow no tree yet."""
    bases, kinds = _padded(regression.bases, np.float32), regression.kinds
    shape, settings = (len(bases), terms), np.zeros(len(kinds), SETTINGS)
    settings["first_tree"][1:] = np.cumsum([kind.trees for kind in kinds[:-1]])
    settings["absence"] = [2 + screened_out + kind.sparsity * terms for kind in kinds]
    settings["usual_scale"] = [kind.usual_scale for kind in kinds]
    settings["scale"] = settings["usual_scale"] / 4
    curves = Curves(
        axes=np.zeros((*shape, KNOTS, SIZE)),
        gram=np.zeros((*shape, SIZE, SIZE)),
        occam=np.zeros((*shape, len(curve_priors.PRIORS.guess))),
        values=np.zeros((*shape, SIZE)),
        priors=np.full(shape, ABSENT),
    )
    return Part(
        basis=bases,
        curvature=np.zeros_like(bases),
        inflation=np.ones(shape),
        fitted=np.zeros_like(bases),
        from_trees=np.zeros_like(bases),
        splitting=np.tile(np.append(0.0, DEEPER_SPLITS), (len(kinds), 2, 1)),
        settings=settings,
        curves=curves,
    )


def _new_sampler(trees: int, terms: int, rows: int, seed: np.uint64) -> Sampler:
    nodes = np.full((trees, NODES), ABSENT)
    nodes[:, 1] = LEAF
    cuts = np.zeros((terms, CODES), np.uint8)
    return Sampler(
        Trees(np.ones((trees, rows), np.uint8), nodes, np.zeros_like(nodes), np.zeros(nodes.shape)),
        Cuts(cuts, places=np.zeros_like(cuts), counts=np.ones(terms, np.int64)),
        curve_priors.PRIORS,
        stream=np.array([seed]),
        level_noise=np.ones(1),
        uses=np.zeros(terms),
        work=np.zeros((4, len(curve_priors.PRIORS.guess) + 1)),
        before=np.zeros((3, rows), np.float32),
        table=np.zeros(CODES, np.float32),
    )


class Chain:
    """Its terms are the shared ones that it `kept`, then the shared indices, then the level's own.

    It works on the outcome in standard deviations, which are its `unit`.
    """

    def __init__(self, job: Job, outcome: int, weights: Floats, seed: np.uint64) -> None:
        self.job, self.regression, self.rows = job, job.regression, len(weights)
        kept = directions.screen(job.codes, job.regression, outcome, weights)
        self.kept = kept[kept < job.shared]
        self.index_values, self.index_knots = np.zeros((0, job.shared, SIZE)), np.zeros((0, KNOTS))
        self.codes, self.places = _padded(job.codes[kept], np.uint8), job.places[kept]
        self._is_index = np.zeros(len(kept), bool)
        y = job.regression.outcomes[:, outcome]
        self.outcome = y - np.average(y, weights=weights)
        self.unit = np.sqrt(np.average(self.outcome**2, weights=weights)) or 1.0
        self.residuals = _padded(self.outcome / self.unit, np.float32)
        self.parts = _empty_parts(job.regression, len(self.codes), len(job.codes) - len(kept))
        trees = sum(kind.trees for kind in job.regression.kinds)
        self.sampler = _new_sampler(trees, len(self.codes), len(self.residuals), seed)
        for term in range(len(self.codes)):
            self._list_cuts(term)
        self.weigh(weights)
        self.inflate(_padded(job.regression.pilot[:, outcome] / self.unit, np.float32))

    @property
    def indices(self) -> slice:
        return slice(len(self.kept), len(self.kept) + len(self.index_knots))

    def _list_cuts(self, term: int) -> None:
        cuts = self.sampler.cuts
        if len(codes := np.flatnonzero(np.bincount(self.codes[term, : self.rows]))[:-1]):
            cuts.codes[term, : len(codes)], cuts.counts[term] = codes, len(codes)
            cuts.places[term, codes] = np.arange(len(codes))

    def _prepare_curves(self, terms: slice) -> None:
        curves, places = self.parts.curves, self.places[terms]
        for part, (axes, gram, occam) in enumerate(zip(*curves[:3], strict=True)):
            gram[terms], rows = 0, self._effective_rows[part]
            add_grams(self.codes[terms], self.parts.curvature[part], np.empty(CODES), gram[terms])
            axes[terms] = curve_priors.make_axes(places, gram[terms], curves.gram[0, terms], rows)
            axes[self._is_index, curve_priors.LINE] = 0  # that would only count its curves twice
            occam[terms] = curve_priors.occam_factors(axes[terms])

    def weigh(self, weights: Floats) -> None:
        """Rows without weight are followed, but tell the chain nothing."""
        self._weights = _padded(weights, np.float32)
        self.parts.curvature[:] = self._weights * self.parts.basis**2
        curvature = self.parts.curvature.astype(float)
        self._effective_rows = curvature.sum(axis=1) ** 2 / ((curvature**2).sum(axis=1) + 1e-300)
        self.parts.settings["own_noise"] = self._effective_rows / (self._effective_rows + FEW_ROWS)
        self.parts.settings["own_noise"][0] = 1
        self._prepare_curves(slice(None))

    def inflate(self, residuals: Any) -> None:
        """Measure each term's noise from these residuals."""
        codes, cluster = self.codes[:, : self.rows], self.regression.cluster
        for basis, curvature, out in zip(*self.parts[:3], strict=True):
            scores, curvature = np.array([self._weights * basis * residuals, curvature], float)
            out[:] = directions.inflation(
                codes, scores[: self.rows], curvature[: self.rows], cluster
            )
        self.parts.settings["inflation"] = self.parts.inflation.mean(axis=1)

    def admit(self, part: int, with_trees: bool) -> None:
        """Until now the part has been only a constant."""
        settings = self.parts.settings
        settings["terms"][part] = self.indices.stop if part else len(self.codes)
        settings["trees"][part] = self.regression.kinds[part].trees * with_trees

    def set_tree_priors(self, thrift: Any, root_splits: Any, firmness: float) -> None:
        self.parts.settings["thrift"], self.parts.settings["firmness"] = thrift, firmness
        self.parts.splitting[:, :, 0] = np.reshape(root_splits, (-1, 1))

    def run(self, sweeps: float) -> None:
        sweep((self.codes, self.residuals), self.parts, self.sampler, max(1, int(sweeps)))

    def explained_by_trees(self) -> Floats:
        """The sum of squares of each part's trees, in units of the noise."""
        sums, curvature = self.parts.from_trees, self.parts.curvature.astype(float) + 1e-30
        centred = sums - np.average(sums, axis=1, weights=curvature)[:, None]
        return (curvature * centred**2).sum(axis=1) / self.sampler.level_noise[0]

    def scores(self, part: int) -> Floats:
        return (self._weights * self.parts.basis[part] * self.residuals)[: self.rows].astype(float)

    def misfit(self) -> float:
        """The residuals' sum of squares, over the sum of the weights."""
        return float(np.average(self.residuals.astype(float) ** 2, weights=self._weights))

    def _make_room(self, term: int) -> None:
        """For a new term at this position, which nothing reads yet."""

        def widened(values: Any, axis: int, new: float = 0) -> Any:
            return np.ascontiguousarray(np.insert(values, term, new, axis=axis))

        parts, sampler = self.parts, self.sampler
        *arrays, priors = parts.curves
        curves = Curves._make([*(widened(own, 1) for own in arrays), widened(priors, 1, ABSENT)])
        inflation = np.insert(parts.inflation, term, parts.settings["inflation"], axis=1)
        self.parts = parts._replace(curves=curves, inflation=np.ascontiguousarray(inflation))
        sampler.trees.terms[sampler.trees.terms >= term] += 1
        codes, places, counts = sampler.cuts
        cuts = Cuts(widened(codes, 0), widened(places, 0), widened(counts, 0, 1))
        self.sampler = sampler._replace(cuts=cuts, uses=widened(sampler.uses, 0))
        self.codes, self.places = widened(self.codes, 0), widened(self.places, 0)
        self._is_index = widened(self._is_index, 0, True)

    def add_index(self, values: Floats, shared: bool) -> None:
        """The sum of these curves (kept terms, SIZE) becomes a term, which may be bent or cut.

        Unless it is `shared`, it is the level's own.
        """
        inputs = sum_curves(from_codes(self.codes[: len(values)]), list_curves(values[None]), 1)
        knots, term = choose_knots(inputs[:, : self.rows]), self.indices.stop
        self._make_room(term)
        admitted = self.parts.settings["terms"][: None if shared else 1]
        admitted += admitted > 0
        if shared:
            self.index_knots = np.vstack([self.index_knots, knots])
            self.index_values = np.pad(self.index_values, [(0, 1), (0, 0), (0, 0)])
            self.index_values[-1, self.kept] = values
        self.codes[term] = to_codes(make_basis(inputs, knots))[0]
        self.places[term] = curve_priors.unit_places(knots)[0]
        self._list_cuts(term)
        self._prepare_curves(slice(term, term + 1))
