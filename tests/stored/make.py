"""Store a small model in the current format. Run it once per version, and never edit the result."""

from pathlib import Path

import numpy as np
import pandas as pd

from grf_pipeline import CausalForest
from grf_pipeline.disk.storage import FORMAT_VERSION

folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
folder.mkdir()
random = np.random.default_rng(0)
X = pd.DataFrame({"x": random.normal(size=200), "kind": random.choice(list("abc"), 200)})
X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 99, 200), "D")
treated = random.random(200) < 0.5
y = treated * (2 * X.x + (X.kind == "b")) + random.normal(size=200)
X["x"] = X.x.mask(X.index % 10 == 0)
design = {"cluster": X.index // 2, "sample_weight": random.uniform(1, 2, 200)}
forest = CausalForest(n_estimators=60, min_node_size=2).fit(X, y, treatment=treated, **design)
forest.save(folder / "model")
found = {"new_": forest.estimate(X), "oob_": forest.estimate()}
columns = [table[["estimate", "std_error"]].add_prefix(kind) for kind, table in found.items()]
pd.concat([X, *columns], axis=1)[:12].to_csv(folder / "expected.csv", index=False)
