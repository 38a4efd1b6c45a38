"""Write the simulated example data: python data/make_examples.py

A tutoring programme is offered at random. It raises the score by 1 point, by 3 more for pupils
whose prior score is below 50, and by up to 2 more the younger they are.
"""

from pathlib import Path

import numpy as np
import pandas as pd

ROWS = 3000
random = np.random.default_rng(0)
pupils = pd.DataFrame(
    {
        "pupil": np.arange(1, ROWS + 1),
        "school": random.integers(1, 101, ROWS),
        "age": random.integers(10, 19, ROWS),
        "prior_score": random.normal(55, 12, ROWS).round(1),
        "income": random.lognormal(10.5, 0.5, ROWS).round(-2),
        "urban": random.integers(0, 2, ROWS),
        "tutored": random.integers(0, 2, ROWS),
    }
)
effect = 1 + 3 * (pupils.prior_score < 50) + (18 - pupils.age) / 4
baseline = 20 + 0.6 * pupils.prior_score + random.normal(0, 1, 101)[pupils.school]
pupils["score"] = (baseline + effect * pupils.tutored + random.normal(0, 4, ROWS)).round(1)
pupils["income"] = pupils.income.mask(random.random(ROWS) < 0.05).astype("Int64")
pupils.to_csv(Path(__file__).with_name("tutoring.csv"), index=False)
