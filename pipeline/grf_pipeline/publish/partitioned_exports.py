"""The files of a partitioned table's own rows. Tasks make them, a partition at a time."""

from pathlib import Path
from typing import Any

import pandas as pd

from grf_pipeline.model import estimates
from grf_pipeline.model.partitioned_answers import PartitionedAnswers, solution_of
from grf_pipeline.model.partitioned_effect_answers import PartitionedEffectAnswers
from grf_pipeline.publish.exports import Identities, Overview, RowTables, scores_table
from grf_pipeline.publish.joint_files import write_jointly
from grf_pipeline.tables.partitions import Partition

# `identities` is a layer of the table. It has the fields of each partition's `Identities`, and the
# position at which it starts.


def _estimates(partition: Partition, tables: RowTables) -> dict[str, pd.DataFrame]:
    return tables.of(solution_of(partition), Identities(*partition.arrays["identities"]))


def _overview(partition: Partition, tables: RowTables, rows: int) -> tuple[Overview, Any]:
    solution, overview = solution_of(partition), Overview(tables.parameters)
    overview.expect(rows, first=partition.arrays["start"])
    overview.add(tables.tabulate(solution))
    return overview, estimates.count_status(solution)


def _scores(partition: Partition, make: Any) -> dict[str, pd.DataFrame]:
    return {"scores": scores_table(make(partition), Identities(*partition.arrays["identities"]))}


def write_out_of_bag(
    answers: PartitionedAnswers, identities: list[Any], tables: RowTables, folder: Path
) -> tuple[Overview, Any]:
    """Gives the overview of the estimates, and the count of each status."""
    table, context = answers.solved.with_layer(identities), answers.context
    write_jointly(table, folder, context, _estimates, tables, label="Writing the estimates")
    parts, counts = zip(*table.map(context, _overview, tables, len(table)), strict=True)
    return Overview.join(parts), sum(counts)


def write_scores(answers: PartitionedEffectAnswers, identities: list[Any], folder: Path) -> None:
    table, make = answers.pooled.rows.table.with_layer(identities), answers.scores_table
    write_jointly(table, folder, answers.context, _scores, make, label="Writing the scores")
