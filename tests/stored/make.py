"""Store a small model in the current format. Run it once per version, and never edit the result."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from grf_pipeline import CausalForest, load
from grf_pipeline.estimators.base import specify
from grf_pipeline.model.schema import model_state
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.checkpoints import Checkpoints
from grf_pipeline.runtime.context import Context

folder = Path(__file__).with_name(f"format_{storage.FORMAT_VERSION}")
(folder / "model").mkdir(parents=True)
random = np.random.default_rng(0)
X = pd.DataFrame({"x": random.normal(size=200), "kind": random.choice(list("abc"), 200)})
X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 99, 200), "D")
treated = random.random(200) < 0.5
y = treated * (2 * X.x + (X.kind == "b")) + random.normal(size=200)
X["x"] = X.x.mask(X.index % 10 == 0)
design = {"cluster": X.index // 2, "sample_weight": random.uniform(1, 2, 200)}
storage.SMALLEST_PART = 10_000  # so that this small model has parts, as a large run's does
with tempfile.TemporaryDirectory() as kept:
    context, forest = (
        Context(checkpoints=Checkpoints(Path(kept))),
        CausalForest(n_estimators=60, min_node_size=2),
    )
    model = specify(forest).fit_tables(X, {"outcome": y, "treatment": treated, **design}, context)
    storage.write_state(folder / "model", model_state(model), link=True)
forest = load(folder / "model")
found = {"new_": forest.estimate(X), "oob_": forest.estimate()}
columns = [table[["estimate", "std_error"]].add_prefix(kind) for kind, table in found.items()]
pd.concat([X, *columns], axis=1)[:12].to_csv(folder / "expected.csv", index=False)
