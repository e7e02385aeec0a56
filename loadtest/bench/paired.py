"""The whole of `evenhand offline compare` on 100,000 pairs in a CSV file, on one core."""

from collections.abc import Iterator
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv

from loadtest.bench.command import evenhand
from loadtest.bench.rig import Bench, Row, WrongAnswer

PAIRS = 100_000


def measure(bench: Bench) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    control = rng.normal(size=PAIRS)
    treatment = control + rng.normal(0.01, 0.6, PAIRS)
    users = rng.integers(PAIRS * 5, size=PAIRS)
    cases = {
        "whole-number scores": (control.round(), treatment.round(), ()),
        "continuous scores": (control, treatment, ()),
        "continuous scores, some users repeating": (control, treatment, ("--unit", "user")),
    }
    for name, (old, new, options) in cases.items():
        bench.say(f"paired: {name}")
        path = bench.scratch / "pairs.csv"
        pyarrow.csv.write_csv(pa.table({"old": old, "new": new, "user": users}), path)
        arguments = ("offline", "compare", path, "--control", "old", "--treatment", "new", *options)
        runs = [evenhand(*arguments) for _ in range(bench.rounds)]
        report, seconds = runs[0].report, median(run.seconds for run in runs)
        low, high = report["metrics"]["score"]["interval"]
        normal_width = 2 * 1.96 * (new - old).std() / PAIRS**0.5
        if report["draws"] != 4000 or abs((high - low) / normal_width - 1) > 0.1:
            raise WrongAnswer(f"the interval is {high - low} wide, and should be about {normal_width}")
        yield Row(f"`offline compare`, 100,000 pairs, {name}", f"{seconds:.2f} s", "3 s", seconds <= 3)
