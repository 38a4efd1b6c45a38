"""Single trees for people to read: as a table, and as rules."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from grf_kernels.records import EMPTY_LEAF, LEAF
from grf_pipeline.runtime.buffers import Buffers
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest.blocks import TreeBlock
from grf_pipeline.weightings.forest.covariates import level_spans
from grf_pipeline.weightings.forest.routing import find_leaves
from grf_pipeline.weightings.forest.weighting import ForestWeighting

COLUMNS = ["node", "depth", "covariate", "threshold", "levels", "missing"]
COLUMNS += ["left", "right", "leaf", "size"]
NO_LEAF = -1


def leaf_indices(forest: ForestWeighting, queries: Queries) -> Any:
    """(queries, trees): each query's leaf, counted from 0 within its tree, or NO_LEAF."""
    routed = find_leaves(queries, forest.sample.covariates, forest.frame, forest.blocks, Buffers())
    by_block = [
        np.where(leaves == EMPTY_LEAF, NO_LEAF, leaves - block.first_leaves()[:, None])
        for block, leaves in zip(forest.blocks, routed, strict=True)
    ]
    return np.vstack(by_block, dtype=np.int32).T


def _locate(forest: ForestWeighting, index: int) -> tuple[TreeBlock, int]:
    position = index
    for block in forest.blocks:
        if 0 <= position < len(block.arrays.roots):
            return block, position
        position -= len(block.arrays.roots)
    raise InputError(f"There is no tree {index}; they run to {forest.settings.n_estimators - 1}.")


def tree_table(forest: ForestWeighting, index: int) -> pd.DataFrame:
    """One row per node, parents first. A value goes left if it is at most the threshold.

    A category goes left if it is among the levels.
    """
    (block, position), covariates = _locate(forest, index), forest.sample.covariates
    arrays, spans = block.arrays, level_spans(covariates)
    first, nodes = block.first_leaves()[position], list[dict[str, Any]]()
    above_root: dict[str, Any] = {"depth": -1}
    pending = [(int(arrays.roots[position]), above_root, "")]
    while pending:
        code, parent, side = pending.pop()
        node: dict[str, Any] = {"node": len(nodes), "depth": parent["depth"] + 1}
        parent[side] = len(nodes)
        nodes.append(node)
        if code >= LEAF:
            leaf = code - LEAF
            node["leaf"] = NO_LEAF if leaf == EMPTY_LEAF else leaf - first
            node["size"] = arrays.leaf_starts[leaf + 1] - arrays.leaf_starts[leaf]
            continue
        packed, threshold, left, right = arrays.splits[code].tolist()
        column, shift = divmod(packed, 2)
        places = block.places[position, slice(*spans[column])]
        node |= describe_split(covariates, column, threshold + shift, bool(shift), places)
        pending += [(right, node, "right"), (left, node, "left")]
    whole_numbers = dict.fromkeys(["left", "right", "leaf", "size"], "Int64")
    return pd.DataFrame(nodes, columns=COLUMNS).astype(whole_numbers)


def describe_split(
    covariates: Covariates, column: int, rank: int, missing_right: bool, places: Any
) -> dict[str, Any]:
    """A split in the user's terms. `places` orders a category's codes, and is otherwise empty."""
    threshold, levels = np.nan, None
    if len(places):
        levels = tuple(itertools.compress(covariates.labels[column], places[1:] <= rank))
        missing_right = places[0] > rank
    elif rank:
        threshold = covariates.show(column, covariates.levels[column][rank - 1])
    name, side = covariates.names[column], "right" if missing_right else "left"
    return {"covariate": name, "threshold": threshold, "levels": levels, "missing": side}


def conditions(split: Mapping[str, Any]) -> tuple[str, str]:
    """The conditions, as text, for going left and right."""
    name, missing = split["covariate"], split["missing"]
    if isinstance(split["levels"], tuple):
        left, right = (f"{name} {sign} {sorted(split['levels'])}" for sign in ("in", "not in"))
    elif pd.isna(split["threshold"]):
        return f"{name} is missing", f"{name} is not missing"
    else:
        left, right = (f"{name} {sign} {split['threshold']}" for sign in ("<=", ">"))
    return left + " or missing" * (missing == "left"), right + " or missing" * (missing == "right")


def tree_rules(forest: ForestWeighting, index: int) -> str:
    lines, entry = [], dict[int, str]()
    for node in tree_table(forest, index).itertuples():
        if node.node in entry:
            lines.append("  " * (node.depth - 1) + f"if {entry[node.node]}:")
        if pd.isna(node.leaf):
            entry[node.left], entry[node.right] = conditions(node._asdict())
        else:
            lines.append("  " * node.depth + f"leaf {node.leaf} ({node.size} rows)")
    return "\n".join(lines)
