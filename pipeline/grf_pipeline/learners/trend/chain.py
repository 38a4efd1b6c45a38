"""Run one Markov chain: first without a fold of the rows, and then, if wanted, with them all."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import WIDTH, Bytes, Counts, Floats
from grf_kernels.learn.chain import sweep
from grf_kernels.learn.curves import add_grams
from grf_kernels.learn.evaluate import Basis, CurveList, NodeList
from grf_kernels.learn.state import (
    ABSENT,
    CODES,
    KNOTS,
    LEAF,
    NODES,
    SIZE,
    STEPS,
    Curves,
    Cuts,
    Part,
    Sampler,
    Trees,
)
from grf_pipeline.learners.trend import curve_priors
from grf_pipeline.learners.trend.draws import Draws, list_curves, sum_curves
from grf_pipeline.learners.trend.knobs import K
from grf_pipeline.learners.trend.regression import ARM, Regression
from grf_pipeline.learners.trend.terms import choose_knots, make_basis, to_codes
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.tables.covariates import task_spans

DRAWS = 20  # that a chain keeps from each of its two stages
INDICES = 2  # the sum of the level's curves, and that of the first effect's
MOST_TERMS = 250  # in a chain; the others are screened out
PROBED_ROWS = 5000


@dataclass(frozen=True, eq=False)
class Job(Shared):
    regression: Regression
    codes: Bytes  # (terms, n): first those that every part may read, then the level's own
    places: Floats  # (terms, KNOTS)
    shared: int  # how many terms every part may read
    folds: Bytes
    sweeps: int  # of the stage without the fold
    longest: float
    goes_on: bool  # whether the stage with all rows follows


class Result(NamedTuple):
    held_out: Draws
    unexplained: Floats  # of the fold's outcomes, by the held-out fit of E[y | x]
    presence: Floats  # how often each shared term had a curve or an index's share in an effect
    final: Draws | None


def _padded(values: Floats | Bytes, dtype: type) -> np.ndarray:
    """Whole vectors along the last axis."""
    padded = np.zeros((*values.shape[:-1], -(-values.shape[-1] // WIDTH) * WIDTH), dtype)
    padded[..., : values.shape[-1]] = values
    return padded


def _as_basis(codes: Bytes) -> Basis:
    cells = np.minimum(codes // STEPS, KNOTS - 1).astype(np.uint8)
    return Basis(cells, ((codes - cells * STEPS) / np.float32(STEPS)).astype(np.float32))


def _directions(codes: Bytes, curvature: Floats) -> Floats:
    """Each term's codes, centred."""
    return codes - np.einsum("ti,i->t", codes, curvature / (curvature.sum() or 1.0))[:, None]


def _screen(job: Job, outcome: int, weights: Floats) -> Counts:
    """The terms along which any part's scores slope or bend the most."""
    if len(job.codes) <= MOST_TERMS:
        return np.arange(len(job.codes))
    bases, y = job.regression.bases, job.regression.outcomes[:, outcome]
    scores = weights * bases * job.regression.pilot[:, outcome]
    scores[0] = weights * (y - np.average(y, weights=weights))
    scores /= np.linalg.norm(scores, axis=1, keepdims=True) + 1e-300
    strength = np.zeros(len(job.codes))
    for start, end in task_spans(*job.codes.shape):
        line = _directions(job.codes[start:end], weights)
        for shape in (line, _directions(line**2, weights)):
            pulls = np.einsum("ti,fi->tf", shape, scores) / (shape.std(axis=1)[:, None] + 1e-9)
            strength[start:end] = np.maximum(strength[start:end], abs(pulls).max(axis=1))
    return np.sort(np.argsort(-strength.round(6), kind="stable")[:MOST_TERMS])


class Chain:
    """Its terms are the shared ones, then the indices, then the level's own."""

    def __init__(self, job: Job, outcome: int, weights: Floats, seed: np.uint64) -> None:
        self.job, self.regression, self.rows = job, job.regression, len(weights)
        kept, y = _screen(job, outcome, weights), job.regression.outcomes[:, outcome]
        self.kept = kept[kept < job.shared]
        at, self.indices = len(self.kept), 1 if job.regression.is_mean else INDICES
        self.codes = _padded(np.insert(job.codes[kept], [at] * self.indices, 0, axis=0), np.uint8)
        self.places = np.insert(job.places[kept], [at] * self.indices, 0, axis=0)
        centred = y - np.average(y, weights=weights)
        self.unit = np.sqrt(np.average(centred**2, weights=weights)) or 1.0
        self.outcome, self.residuals = centred, _padded(centred / self.unit, np.float32)
        self.presence = np.zeros(job.shared)
        self.index_values = np.zeros((self.indices, job.shared, SIZE))
        self.index_knots = np.zeros((self.indices, KNOTS))
        self.parts = self._empty_parts(at + self.indices)
        self.sampler = self._new_sampler(seed, len(job.codes) - len(kept))
        self.weigh(weights)
        self.inflate(_padded(job.regression.pilot[:, outcome] / self.unit, np.float32))

    def _empty_parts(self, shared: int) -> Part:
        bases, sizes = _padded(self.regression.bases, np.float32), self.regression.sizes
        shape, trees = (len(bases), len(self.codes)), [size.trees for size in sizes]
        readable = [shape[1]] + [shared] * (len(bases) - 1)
        curves = Curves(
            axes=np.zeros((*shape, KNOTS, SIZE)),
            gram=np.zeros((*shape, SIZE, SIZE)),
            occam=np.zeros((*shape, len(curve_priors.make_priors(0.0).guess))),
            values=np.zeros((*shape, SIZE)),
            priors=np.full(shape, ABSENT),
        )
        return Part(
            basis=bases,
            curvature=np.zeros_like(bases),
            inflation=np.ones(shape),
            fitted=np.zeros_like(bases),
            from_trees=np.zeros_like(bases),
            scale=np.array([[size.scale / 4, size.scale, K["a"], K["review"], 1.0, size.spike, 2 + size.absence * shape[1], size.firm, 1.0, 1.0] for size in sizes]),
            splitting=np.array([[[size.root, *(size.deep / np.arange(2, 6)), 0]] * 2 for size in sizes]),
            sizes=np.column_stack([np.cumsum(trees) - trees, trees, readable]),
            curves=curves,
        )

    def _new_sampler(self, seed: np.uint64, screened_out: int) -> Sampler:
        count, (terms, rows) = self.parts.sizes[:, 1].sum(), self.codes.shape
        split_terms = np.full((count, NODES), ABSENT)
        split_terms[:, 1] = LEAF
        trees = Trees(
            np.ones((count, rows), np.uint8),
            split_terms,
            np.zeros((count, NODES), np.int64),
            np.zeros((count, NODES)),
        )
        cuts = Cuts(*np.zeros((2, terms, CODES), np.uint8), np.ones(terms, np.int64))
        priors = curve_priors.make_priors(2.0 + K["absence"] * terms + screened_out)
        scratch = np.zeros(terms), np.zeros((4, len(priors.guess) + 1))
        singles = np.zeros((3, rows), np.float32), np.zeros(CODES, np.float32)
        sampler = Sampler(trees, cuts, priors, np.array([seed]), np.ones(1), *scratch, *singles)
        for term in range(terms):
            self._list_cuts(term, cuts)
        return sampler

    def _list_cuts(self, term: int, cuts: Cuts) -> None:
        if len(codes := np.flatnonzero(np.bincount(self.codes[term, : self.rows]))[:-1]):
            cuts.codes[term, : len(codes)], cuts.counts[term] = codes, len(codes)
            cuts.places[term, codes] = np.arange(len(codes))

    def _prepare_curves(self, terms: slice) -> None:
        curves, indices = self.parts.curves, slice(len(self.kept), len(self.kept) + self.indices)
        for curvature, rows, axes, gram, occam in zip(self.parts.curvature, self.effective, *curves[:3], strict=True):
            gram[terms] = 0
            add_grams(self.codes[terms], curvature, np.empty(CODES), gram[terms])
            axes[terms] = curve_priors.make_axes(self.places[terms], gram[terms], curves.gram[0, terms], rows)
            axes[indices, curve_priors.LINE] = 0  # that would only count its curves twice
            occam[terms] = curve_priors.occam_factors(axes[terms])

    def weigh(self, weights: Floats) -> None:
        self.weights = _padded(weights, np.float32)
        self.parts.curvature[:] = self.weights * self.parts.basis**2
        curvature = self.parts.curvature.astype(float)
        self.effective = curvature.sum(axis=1) ** 2 / ((curvature**2).sum(axis=1) + 1e-300)
        self.parts.scale[1:, 8] = self.effective[1:] / (self.effective[1:] + 50)
        self._prepare_curves(slice(None))

    def inflate(self, residuals: np.ndarray) -> None:
        """Measure by how much clusters and uneven variances raise the noise along each term."""
        cluster = self.regression.cluster
        if cluster is None and not K["infl"]:
            return
        for basis, curvature, inflation in zip(*self.parts[:3], strict=True):
            scores = (self.weights * basis * residuals)[: self.rows].astype(float)
            curvature = curvature[: self.rows].astype(float)
            usual = np.einsum("i,i->", scores, scores) / (curvature.sum() or 1.0)
            for start, end in task_spans(*self.codes.shape):
                lines = _directions(self.codes[start:end, : self.rows], curvature)
                sums = lines * scores
                if cluster is not None:
                    sums = np.array([np.bincount(cluster, own) for own in sums])
                expected = usual * np.einsum("ti,ti,i->t", lines, lines, curvature)
                found = np.einsum("tg,tg->t", sums, sums)
                inflation[start:end] = np.maximum(found / (expected + 1e-30), 1.0)
        self.parts.scale[:, 4] = self.parts.inflation.mean(axis=1)

    def run(self, sweeps: int) -> None:
        sweep((self.codes, self.residuals), self.parts, self.sampler, sweeps)

    def add_index(self, part: int, sweeps: int) -> None:
        """The mean sum of a part's curves becomes a term, which may be bent or cut."""
        at, curves = len(self.kept), self.parts.curves
        values, present = np.zeros((at, SIZE)), np.zeros(at)
        for _ in range(20):
            self.run(max(1, sweeps // 20))
            values += curves.values[part, :at] / 20
            present += (curves.priors[part, :at] != ABSENT) / 20
        size = np.einsum("ta,tab,tb->", values, curves.gram[part, :at], values)
        noise = np.mean(self.residuals[self.weights > 0] ** 2) * self.parts.scale[part, 4]
        if (present > 0.5).sum() < 2 or size < K["strong"] * noise * present.sum() or not K["index"]:
            return
        inputs = sum_curves(_as_basis(self.codes[:at]), list_curves(values[None]), 1)
        knots, term = choose_knots(inputs[:, : self.rows]), at + part
        self.index_values[part, self.kept], self.index_knots[part] = values, knots
        self.codes[term] = to_codes(make_basis(inputs, knots))
        self.places[term] = curve_priors.unit_places(knots)
        self.sampler.cuts.codes[term, 0] = CODES - 1
        if K['cutindex']:
            self._list_cuts(term, self.sampler.cuts)
        curves.priors[:, term] = ABSENT
        self._prepare_curves(slice(term, term + 1))

    def _snapshot(self, draw: int) -> tuple[CurveList, NodeList]:
        """The parts that the coefficients read, with the terms numbered as in `Draws`."""
        first, trees = int(not self.regression.is_mean), self.sampler.trees
        numbers = np.append(self.kept, self.job.shared + np.arange(self.indices))
        sizes = self.parts.sizes[first:]
        slots = np.arange(draw * len(sizes), (draw + 1) * len(sizes), dtype=np.uint32)
        own = list_curves(self.parts.curves.values[first:])
        curves = CurveList(slots[own.slots], numbers[own.terms].astype(np.uint32), own.values)
        tree, node = np.nonzero(trees.terms[sizes[0, 0] :] != ABSENT)
        slots, at = np.repeat(slots, sizes[:, 1])[tree], (tree + sizes[0, 0], node)
        is_leaf = trees.terms[at] == LEAF
        values = np.where(is_leaf, trees.values[at], trees.cuts[at]).astype(np.float32)
        terms = np.where(is_leaf, LEAF, numbers[trees.terms[at]])
        return curves, NodeList(slots, node.astype(np.uint8), terms, values)

    def sample(self, sweeps: int) -> tuple[Draws, Floats]:
        """Draws from so many sweeps, and what their fit of E[y | x] leaves of the outcomes."""
        snapshots, fitted, regression = [], np.zeros(self.parts.fitted.shape), self.regression
        self.presence[:] = 0
        for draw in range(DRAWS):
            self.run(max(1, sweeps // DRAWS))
            snapshots.append(self._snapshot(draw))
            fitted += self.parts.fitted
            self.presence[self.kept] += (self.parts.curves.priors[int(not regression.is_mean) :, : len(self.kept)] != ABSENT).any(axis=0) / DRAWS
        curves, trees = (map(np.concatenate, zip(*own, strict=True)) for own in zip(*snapshots, strict=True))
        readout = self.unit * regression.readout[:, int(not regression.is_mean) :]
        draws = Draws(
            list_curves(self.index_values),
            self.index_knots,
            CurveList(*curves),
            NodeList(*trees),
            readout,
            np.zeros((DRAWS, len(readout))),
            list_curves(np.zeros((0, 0, SIZE))),
        )
        rows = np.flatnonzero(regression.leverage)
        rows = rows[:: -(-len(rows) // PROBED_ROWS)]
        values = draws.each(_as_basis(self.job.codes[: self.job.shared].take(rows, axis=1)))[0]
        levels = np.average(values, axis=2, weights=regression.leverage[rows])
        explained = np.einsum("fi,fi->i", regression.expected, fitted[:, : self.rows])
        return replace(draws, levels=levels), self.outcome - self.unit / DRAWS * explained


def run_chain(task: tuple[int, int, np.uint64], job: Job) -> Result:
    """`task` is the outcome, the fold and the seed."""
    (outcome, fold, seed), weights = task, job.regression.weights
    held_out = job.folds == fold
    chain = Chain(job, outcome, weights * ~held_out, seed)
    P, s = chain.parts, job.sweeps
    sizes, scale, splitting = P.sizes.copy(), P.scale.copy(), P.splitting.copy()
    P.sizes[:, 1], P.sizes[1:, 2] = 0, 0
    P.splitting[:, :, 0], P.scale[:, 7], P.scale[:, 5] = 0.9, 1e9, K["hot"]
    chain.run(10)
    chain.add_index(0, s // 40)
    chain.run(10)
    P.sizes[0] = sizes[0]
    chain.run(s // 20)
    if len(sizes) > 1:
        effects = np.array([size is not ARM for size in job.regression.sizes])
        P.sizes[effects, 2] = sizes[effects, 2]
        chain.run(10)
        chain.add_index(1, s // 20)
        chain.run(10)
    chain.inflate(chain.residuals)
    P.sizes[:] = sizes
    chain.run(first := int(s * K["anneal"]))
    centred = P.from_trees - np.average(P.from_trees, 1, P.curvature + 1e-30)[:, None]
    strength = (P.curvature * centred**2).sum() / chain.sampler.level_noise[0]
    s = int(s * np.clip(np.sqrt(strength / K["long"]), 1, job.longest))
    chain.run(int(s * K["anneal"]) - first)
    P.splitting[:, 1], P.scale[:, [5, 7]] = splitting[:, 1], scale[:, [5, 7]]
    chain.run(int(s * (0.45 - K["anneal"])))
    draws, residuals = chain.sample(s // 2)
    if not job.goes_on:
        return Result(draws, residuals[held_out], chain.presence, None)
    chain.weigh(weights)
    chain.run(s // 8)
    final = chain.sample(s // 2)[0]
    return Result(draws, residuals[held_out], chain.presence, final)
