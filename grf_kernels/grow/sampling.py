"""Who grows each tree and who fills its leaves.

A row's role in a tree is one byte: the three flags below, plus COPY for each time that a
bootstrap drew it again.
"""

from typing import NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes, Counts, Indices, Uint64s
from grf_kernels.compiler.jit import kernel, step
from grf_kernels.grow.streams import below, shuffle_front

FLAGS = 3
SAMPLED, GROWS, FILLS, COPY = (1 << bit for bit in range(FLAGS + 1))


class Plan(NamedTuple):
    """Sample sizes, counted in units: clusters if there are any, otherwise rows."""

    bag_size: int  # trees per little bag
    per_bag: int
    per_tree: int
    growing_share: float  # of a tree's distinct units; the rest fill the leaves
    honest: bool  # otherwise every unit does both
    replace: bool


@step
def _draw_with_replacement(stream: Uint64s, draws: int, pool: Indices, roles: Bytes) -> int:
    """Count repeats in `roles`, list the distinct units in `pool` and return their number."""
    distinct = 0
    for _ in range(draws):
        unit = below(stream, len(roles))
        if roles[unit] == 0:
            roles[unit] = SAMPLED
            pool[distinct] = unit
            distinct += 1
        elif roles[unit] < 256 - COPY:
            roles[unit] += COPY
    return distinct


@step
def _draw_tree(stream: Uint64s, plan: Plan, pool: Indices, roles: Bytes) -> None:
    roles.fill(0)  # here, as that also brings them into the cache
    drawn = plan.per_tree
    if plan.replace:
        drawn = _draw_with_replacement(stream, plan.per_tree, pool, roles)
        pool = pool[:drawn]
    growing = int(np.ceil(plan.growing_share * drawn - 1e-9))
    shuffle_front(stream, pool, growing if drawn == len(pool) else drawn)
    for position in range(drawn):
        half = GROWS if position < growing else FILLS
        roles[pool[position]] |= SAMPLED | (half if plan.honest else GROWS | FILLS)


@kernel
def draw_units(streams: Uint64s, plan: Plan, pool: Indices, roles: Bytes) -> None:
    """Fill `roles` (trees, units) from `streams` (bags, 1). `pool` (units) is scratch."""
    for bag in range(len(streams)):
        for unit in range(len(pool)):
            pool[unit] = unit
        if plan.per_bag < len(pool):
            shuffle_front(streams[bag], pool, plan.per_bag)
        for tree in range(bag * plan.bag_size, (bag + 1) * plan.bag_size):
            _draw_tree(streams[bag], plan, pool[: plan.per_bag], roles[tree])


@kernel
def thin_clusters(
    streams: Uint64s, starts: Indices, rows: Indices, quota: int, roles: Bytes
) -> None:
    """Keep `quota` random rows of each drawn cluster. The others stay in the bag but do nothing.

    Cluster g owns rows[starts[g]:starts[g + 1]]; `roles` is (trees, rows), `streams` (trees, 1).
    """
    for tree in range(len(roles)):
        for cluster in range(len(starts) - 1):
            members = rows[starts[cluster] : starts[cluster + 1]]
            wanted = quota
            if roles[tree, members[0]] == 0:
                continue
            for seen in range(len(members)):
                if below(streams[tree], len(members) - seen) < wanted:
                    wanted -= 1
                else:
                    roles[tree, members[seen]] = SAMPLED


@kernel
def count_roles(roles: Bytes, out: Counts) -> None:
    """out[:, tree] = how many rows grow it, and how many fill its leaves, with their copies."""
    for tree in range(len(roles)):
        growing = filling = np.uint32(0)
        for row in range(roles.shape[1]):
            role = roles[tree, row]
            growing = np.uint32(growing + (role & GROWS) // GROWS)
            filling = np.uint32(filling + (1 + role // COPY) * (role & FILLS > 0))
        out[0, tree], out[1, tree] = growing, filling
