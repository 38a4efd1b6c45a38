"""Write the simulated example data: python data/make_examples.py

A tutoring programme is offered at random. It raises the score by 1 point, by 3 more for pupils
whose prior score is below 50, and by up to 2 more the younger they are.

A shop tries an email and a coupon in two months. The email adds 4 to the spend of those who bought
in the last 90 days. The coupon adds 1, and 8 more in the north.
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


def campaign(first_id, rows=ROWS):
    """Some customers, and a trial among them."""
    customers = pd.DataFrame(
        {
            "customer": np.arange(first_id, first_id + rows),
            "region": random.choice(["north", "south", "west"], rows),
            "days_since_order": random.exponential(150, rows).astype(int),
            "orders": 1 + random.poisson(3, rows),
            "postage": random.choice([1.5, 2.5], rows),
        }
    )
    offer = random.choice(["none", "email", "coupon"], rows)
    spend = random.gamma(4, 3, rows) + 2 * customers.orders
    spend += (offer == "email") * 4 * (customers.days_since_order < 90)
    spend += (offer == "coupon") * (1 + 8 * (customers.region == "north"))
    return customers, customers.assign(offer=offer, spend=spend.round(2))


tables = {"january": campaign(1)[1], "february": campaign(10_001)[1]}
for name, table in (tables | {"customers": campaign(20_001, 1000)[0]}).items():
    table.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False)
