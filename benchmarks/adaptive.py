"""The default, adaptive fit's error over grf's, paired on the same data."""

import itertools
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from designs import by_grf, draw, fit, heading, ratio, show, squared_error, write_pair
from jobs import HERE, parser

from grf_pipeline.studies.designs.generators import SHAPES

EFFECTS = {
    "step": lambda x: 2.0 * (x[0] > 0.3),
    "box": lambda x: 3.0 * (x[0] > 0) * (x[1] > -0.3),
    "staircase": lambda x: np.floor(x[0]).clip(-2, 1) + (x[1] > 0.5),
    "dense": lambda x: x.sum(axis=0) / np.sqrt(len(x)),
    "product": lambda x: x[0] * x[1],
    "wave": lambda x: np.sin(4 * x[0]),
    "constant": lambda x: 1 + 0 * x[0],
}


def shaped(n, random, effect, correlation=0.0):
    """A trial on ten equicorrelated normal covariates."""
    x = np.sqrt(correlation) * random.normal(size=n) + np.sqrt(1 - correlation) * random.normal(
        size=(10, n)
    )
    treated, truth = random.random(n) < 0.5, EFFECTS[effect](x)
    y = x[2] + (treated - 0.5) * truth + random.normal(size=n)
    return {"X": x.T, "y": y, "treatment": treated, "truth": truth}


def grid(**values):
    return [dict(zip(values, own, strict=True)) for own in itertools.product(*values.values())]


BOTH = (False, True)
CASES = [
    *(
        ("Table 1", "table1", n, options)
        for options in grid(setting=("heterogeneity", "confounding", "both"), p=(10, 20))
        for n in (800, 1600)
    ),
    *(
        ("Table 2", "iv_stress", 2000, options)
        for options in grid(
            additive=BOTH, confounded=BOTH, kappa=(2, 4), p=(10, 20), nuisance=(0, 3)
        )
    ),
    *(("generators", name, 2000, {"sigma_tau": 1.0}) for name in SHAPES),
    *(("weak effects", name, 2000, {}) for name in SHAPES if name not in ("aw1", "nw3")),
    *(("other shapes", shaped, 2000, {"effect": name}) for name in EFFECTS),
    *(
        ("other shapes", shaped, 2000, {"effect": name, "correlation": 0.6})
        for name in ("step", "dense")
    ),
]


def name_of(group, design, rows, settings):
    words = (f"{key}={value}" for key, value in settings.items())
    return " ".join([f"{group}:", getattr(design, "__name__", design), f"n={rows}", *words])


def by_econml(python, pairs):
    with tempfile.TemporaryDirectory() as folder:
        for pair in pairs:
            command = (
                python,
                HERE / "peers/forest_dml.py",
                write_pair(pair, Path(folder, "data.csv")),
            )
            yield np.array(subprocess.check_output(command).split(), float)


def peer_estimates(pairs, arguments):
    if arguments.peer == "econml":
        return by_econml(arguments.python, pairs)
    if arguments.peer == "plain":
        return (fit(train, adaptive=False).predict(test["X"]) for train, test in pairs)
    job = "instrumental" if "instrument" in pairs[0][0] else "causal"
    return (
        own.estimate
        for own in by_grf(arguments.rscript, job + "_tuned" * (arguments.peer == "tuned"), pairs)
    )


def compare(design, n, options, arguments):
    pairs = [
        draw(design, n, options, arguments.seed, index) for index in range(arguments.replications)
    ]
    ours = (fit(train).predict(test["X"]) for train, test in pairs)
    return [
        [
            squared_error(estimate, test["truth"])
            for estimate, (_, test) in zip(own, pairs, strict=True)
        ]
        for own in (ours, peer_estimates(pairs, arguments))
    ]


def geometric_mean(ratios):
    values, errors = np.array(ratios).T
    mean = np.exp(np.log(values).mean())
    return mean, mean * np.linalg.norm(errors / values) / len(values)


if __name__ == "__main__":
    parsing = parser(__doc__)
    parsing.add_argument("--replications", type=int, default=4)
    parsing.add_argument("--seed", type=int, default=2027)
    parsing.add_argument("--peer", choices=["grf", "tuned", "econml", "plain"], default="grf")
    chosen, ratios = parsing.parse_args(), defaultdict(list)
    heading("Design", "Our MSE", "Peer's MSE", "Ratio")
    for group, design, rows, settings in CASES:
        if re.search(chosen.only, name := name_of(group, design, rows, settings)):
            own, peer = compare(design, rows, settings, chosen)
            ratios[group].append(ratio(own, peer))
            show(name, np.mean(own), np.mean(peer), ratios[group][-1])
    if first := [
        own for group in ("Table 1", "Table 2", "generators") for own in ratios.get(group, [])
    ]:
        ratios["Tables 1 and 2, and generators"] = first
    heading("Group", "Designs", "Geometric mean", "Highest")
    for group, found in ratios.items():
        show(group, len(found), geometric_mean(found), max(found))
