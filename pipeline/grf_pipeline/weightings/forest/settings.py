"""The forest's parameters. Estimators, configs and saved models all use this one definition."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

from pydantic import Field

from grf_kernels.grow.packing import MOST_ROWS
from grf_kernels.grow.sampling import Plan
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.sample import Sample

MOST_TREES = 1_000_000
USUAL_TREES, FEWEST_FIRST_TREES = 2000, 200
SHORT_TABLE = 20_000  # rows; up to these an adaptive fit starts with all its trees
FEWEST_GROWING_ROWS = 50
ADAPTIVE_ROWS, PAPER_ROWS = 100_000, 1_000_000  # of a default core. A tree grows on a quarter
CELLS_PER_BLOCK = 26_000_000  # rows × covariates × trees: about a tenth of a second
SMALL_BLOCK = 1_300_000  # cells; in a smaller block, setting up would be most of the work
LARGE_TREE = 10_000_000  # cells; past this, small blocks are needed to keep many cores busy
MOST_ROWS_PER_BLOCK = 64_000_000  # rows × trees: bounds a task's memory and its 32-bit offsets
LARGEST_NUISANCE_FRACTION = 0.7  # leaves every row out of some of 50 trees, bar 2 in 10⁸
Tunable = Literal[
    "min_node_size",
    "sample_fraction",
    "mtry",
    "min_child_fraction",
    "honesty_fraction",
    "prune_leaves",
]
TUNABLE = get_args(Tunable)


@dataclass(kw_only=True, eq=False, repr=False)
class ForestSettings:
    """See docs/python.md for each parameter. None stands for a default that depends on others."""

    n_estimators: Annotated[int, Field(ge=1, le=MOST_TREES)] = USUAL_TREES
    sample_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    mtry: Annotated[int, Field(ge=1)] | None = None
    min_node_size: Annotated[int, Field(ge=1, lt=2**31)] = 5
    honesty: bool = True
    honesty_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.5
    prune_leaves: bool = True
    min_child_fraction: Annotated[float, Field(ge=0, le=0.25)] = 0.05
    imbalance_penalty: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    stabilize_splits: bool | None = None
    bag_size: Annotated[int, Field(ge=1, le=MOST_TREES)] | None = None
    equalize_cluster_weights: bool = False
    criterion: Literal["gradient", "exact"] = "gradient"
    sampling: Literal["subsample", "bootstrap"] = "subsample"
    max_growing_rows: Annotated[int, Field(ge=FEWEST_GROWING_ROWS)] | None = None
    nuisance_trees: Annotated[int, Field(ge=1, le=MOST_TREES)] | None = None
    adaptive: bool = False
    linear_correction: bool | Sequence[str] = False
    ridge: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    boost_steps: Annotated[int, Field(ge=0, le=100)] = 0
    tune: bool | Sequence[Tunable] = False


def default_mtry(columns: int) -> int:
    return min(math.ceil(math.sqrt(columns) + 20), columns)


def first_trees(rows: int) -> int:
    """How many trees an adaptive fit grows, by default, before it knows how many it needs."""
    return max(FEWEST_FIRST_TREES, int(USUAL_TREES * min(1, SHORT_TABLE / rows) ** 2))


def sorts_on_demand(columns: int, mtry: int) -> bool:
    """Sorting a column costs a node about as much as keeping three sorted, as measured."""
    return columns > 3.3 * mtry


def with_defaults(settings: ForestSettings, sample: Sample, stabilize: bool) -> ForestSettings:
    """Fill in what was left as None. `stabilize` is the moment's default for `stabilize_splits`."""
    bootstrap, columns = settings.sampling == "bootstrap", len(sample.covariates.names)
    bag_size, asked = settings.bag_size or (1 if bootstrap else 2), settings.stabilize_splits
    return replace(
        settings,
        n_estimators=math.ceil(settings.n_estimators / bag_size) * bag_size,
        sample_fraction=settings.sample_fraction or (1.0 if bootstrap else 0.5),
        mtry=settings.mtry or default_mtry(columns),
        stabilize_splits=stabilize if asked is None else asked,
        bag_size=bag_size,
    )


def resolve(settings: ForestSettings, sample: Sample, stabilize: bool) -> ForestSettings:
    """`with_defaults`, after refusing what cannot work on this sample."""
    resolved, columns = with_defaults(settings, sample, stabilize), len(sample.covariates.names)
    if columns == 0:
        raise InputError("A forest needs at least one covariate, and there are none.")
    if len(sample) > MOST_ROWS:
        raise InputError(f"A forest takes at most {MOST_ROWS:,} rows. Fit it on a sample.")
    if settings.mtry and settings.mtry > columns:
        raise InputError(f"mtry = {settings.mtry} exceeds the {columns} covariates. Lower it.")
    if settings.equalize_cluster_weights and sample.cluster is None:
        raise InputError("equalize_cluster_weights needs a cluster column. Name one.")
    if settings.equalize_cluster_weights and sample.sample_weight is not None:
        raise InputError("equalize_cluster_weights and sample_weight exclude each other. Drop one.")
    sampling_plan(resolved, sample)  # refuses too few units
    return resolved


def core_sizes(settings: ForestSettings) -> list[int]:
    """How many rows the trees draw from, so that each grows on at most `max_growing_rows`.

    By default there may be a second, larger size, for a moment whose leaves cannot be filled.
    """
    share = (settings.sample_fraction or 0.5) * settings.honesty_fraction
    if settings.max_growing_rows:
        return [int(settings.max_growing_rows / share)]
    sizes = [ADAPTIVE_ROWS] * settings.adaptive + [PAPER_ROWS]
    return [max(size, int(size / 4 / share)) for size in sizes]


def sampling_plan(settings: ForestSettings, sample: Sample) -> Plan:
    """Of G units a tree draws ⌊fG⌋ or, in a bag of H = ⌊G/2⌋, ⌈2fH⌉."""
    fraction, bag_size = settings.sample_fraction, settings.bag_size
    assert fraction and bag_size, "the settings must be resolved"
    units, bootstrap = int(sample.units.max()) + 1, settings.sampling == "bootstrap"
    if bag_size > 1 and (bootstrap or fraction > 0.5):
        too_large = f"sample_fraction = {fraction} (over 0.5)"
        cause = 'sampling = "bootstrap"' if bootstrap else too_large
        raise InputError(
            f"{cause} rules out the half-samples that bag_size = {bag_size} needs. "
            "Change it, or set bag_size = 1 and go without standard errors."
        )
    if bag_size > 1:
        per_bag, per_tree = units // 2, math.ceil(2 * fraction * (units // 2) - 1e-9)
    else:
        per_bag, per_tree = units, int(fraction * units + 1e-9)
    growing = math.ceil(settings.honesty_fraction * per_tree - 1e-9)
    if growing < 1 or (settings.honesty and growing == per_tree):
        kind = "rows" if sample.cluster is None else "clusters"
        raise InputError(
            f"Too few {kind}: each tree would get {per_tree} of the {units}, which leaves none to "
            "choose its splits or none to fill its leaves. Bring more data, or change "
            "sample_fraction or honesty_fraction."
        )
    share = settings.honesty_fraction if settings.honesty else 1.0
    return Plan(bag_size, per_bag, per_tree, share, settings.honesty, bootstrap)


def block_edges(settings: ForestSettings, sample: Sample, halve_last: bool = False) -> list[int]:
    """Where blocks of bags start and end. More trees only add blocks at the end.

    With `halve_last`, the last long blocks are cut in two, so that the workers finish together.
    """
    bag_size, columns = settings.bag_size or 1, len(sample.covariates.names)
    read = min(columns, 2 * (settings.mtry or columns))
    cells = math.ceil(len(sample) * read * min(1.0, 2 * (settings.sample_fraction or 1)))
    most = max(CELLS_PER_BLOCK // cells, 16 if cells < LARGE_TREE else 8)
    most = min(most, 128, MOST_ROWS_PER_BLOCK // len(sample))
    edges, bags = [0], settings.n_estimators // bag_size
    while edges[-1] < bags:
        trees = min(most, max(SMALL_BLOCK // cells, 16, edges[-1] * bag_size // 4))
        edges.append(min(bags, edges[-1] + max(1, trees // bag_size)))
    for start, end in itertools.pairwise(edges[-4:]):
        if halve_last and (end - start) * bag_size * cells > CELLS_PER_BLOCK:
            edges.append((start + end) // 2)
    return sorted(set(edges))


def unrefined(settings: ForestSettings) -> ForestSettings:
    """Without the linear correction, boosting or tuning. An adaptive fit stays adaptive."""
    return replace(settings, linear_correction=False, ridge=None, boost_steps=0, tune=False)


def nuisance_settings(settings: ForestSettings, trees: int) -> ForestSettings:
    """The settings of the regression forests that centre a column."""
    largest = 1.0 if settings.sampling == "bootstrap" else LARGEST_NUISANCE_FRACTION
    return replace(
        unrefined(settings),
        n_estimators=settings.nuisance_trees or max(50, trees),
        sample_fraction=min(settings.sample_fraction or 0.5, largest),
        min_node_size=5,
        honesty=True,
        honesty_fraction=0.5,
        bag_size=1,
        criterion="gradient",
    )
