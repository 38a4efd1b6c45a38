"""The state of a Markov chain over y = Σ basis × part(x), where a part is trees plus curves.

A term is one input of the parts. A row's code for it is the row's place among the term's knots.
Arrays over rows are padded to whole vectors, with rows of no weight.
"""

from typing import Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Floats, Singles, Uint64s

KNOTS = 16
SIZE = KNOTS + 1  # a curve's values: one at each knot, then one for blanks
STEPS = 15  # codes from one knot to the next
CODES = KNOTS * STEPS + 1  # the last is that of a blank
DEPTHS = 6
NODES = 2**DEPTHS  # node k has the children 2k and 2k + 1, and the root is 1
LEAF, ABSENT = -1, -2  # in place of a node's term


class Rows(NamedTuple):
    codes: Bytes  # (terms, n)
    residuals: Singles  # (n): in the units of the part that is being updated
    curvature: Singles  # (n): weight × basis²


class Cuts(NamedTuple):
    codes: Bytes  # (terms, CODES): where each term may be cut
    places: Bytes  # (terms, CODES): each of those codes' position in that list
    counts: Counts  # (terms)


class Trees(NamedTuple):
    labels: Bytes  # (trees, n): each row's leaf
    terms: Counts  # (trees, NODES)
    cuts: Counts  # (trees, NODES): higher codes go right
    values: Floats  # (trees, NODES)


class Curves(NamedTuple):
    """A term's curve is a combination of axes that are centred and orthonormal in the rows."""

    axes: Floats  # (terms, KNOTS, SIZE): zeros where the term has too few distinct values
    gram: Floats  # (terms, SIZE, SIZE)
    occam: Floats  # (terms, priors): the log of each prior's Occam factor
    values: Floats  # (terms, SIZE)
    priors: Counts  # (terms): the one in force, or ABSENT


class Priors(NamedTuple):
    """The normal priors between which a curve chooses."""

    shrinkage: Floats  # (priors, KNOTS): the posterior mean along each axis, over least squares
    guess: Floats  # (priors): their chances before the data


SETTINGS = np.dtype(
    [
        ("first_tree", np.int64),
        ("trees", np.int64),
        ("terms", np.int64),  # how many it may read, from the first
        ("absence", np.float64),  # the prior odds against its first curve, less the terms
        ("scale", np.float64),  # the prior standard deviation of the sum of its trees
        ("usual_scale", np.float64),  # that of the scale's own half-normal prior,
        ("thrift", np.float64),  # which is divided by this power of the scale
        ("firmness", np.float64),  # how many nodes' worth of weight `splitting` starts with
        ("own_noise", np.float64),  # how much of its variance it measures; the level lends the rest
        ("inflation", np.float64),  # the mean over its terms
    ]
)


class Part(NamedTuple):
    """Kernels get all parts in one of these, each array with a further axis in front."""

    basis: Singles  # (n)
    curvature: Singles  # (n)
    inflation: Floats  # (terms): of the noise, by clusters and uneven variances
    fitted: Singles  # (n): its value
    from_trees: Singles  # (n): the sum of its trees
    splitting: Floats  # (2, DEPTHS): a node's chance of a split at each depth; and the first guess
    settings: Any  # a record of SETTINGS
    curves: Curves


class Sampler(NamedTuple):
    trees: Trees  # of all the parts
    cuts: Cuts
    priors: Priors
    stream: Uint64s
    level_noise: Floats  # (1): the first part's variance
    uses: Floats  # (terms), scratch: how many splits and curves of the part read each
    work: Floats  # (4, more than the priors), scratch
    before: Singles  # (3, n), scratch
    table: Singles  # (CODES), scratch
