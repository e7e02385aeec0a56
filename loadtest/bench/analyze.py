"""`evenhand analyze` compared with tea-tasting on 10 million rows, as whole processes on one core."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from loadtest.bench.command import evenhand
from loadtest.bench.rig import Bench, Row, WrongAnswer

ROWS = 10_000_000
METRICS = ("revenue", "orders", "orders/sessions")

# A lazy Polars frame is its fastest input here: an Arrow table takes several times as long.
_PEER = """
import json, sys
import polars, tea_tasting as tt
scan = polars.scan_parquet if sys.argv[1].endswith(".parquet") else polars.scan_csv
metrics = {
    "revenue": tt.Mean("revenue", "earlier"),
    "orders": tt.Mean("orders", "earlier"),
    "orders/sessions": tt.RatioOfMeans("orders", "sessions", "earlier"),
}
results = tt.Experiment(metrics, variant="arm").analyze(scan(sys.argv[1]), "control")
print(json.dumps({name: result.statistic for name, result in results.items()}))
"""


def measure(bench: Bench) -> Iterator[Row]:
    bench.say("analyze: writing 10 million rows")
    table = customers()
    for kind, write in (("Parquet", pq.write_table), ("CSV", pyarrow.csv.write_csv)):
        bench.say(f"analyze: {kind}")
        write(table, path := bench.scratch / f"customers.{kind.lower()}")
        # The first round only warms the caches.
        rounds = [time_both(path) for _ in range(1 + bench.rounds)][1:]
        ours_s, theirs_s = map(median, zip(*rounds, strict=True))
        yield Row(
            f"`analyze`, 10 million {kind} rows, three metrics with CUPED, against tea-tasting on Polars",
            f"{ours_s:.2f} s against {theirs_s:.2f}: {theirs_s / ours_s:.1f}x",
            "2x",
            theirs_s >= 2 * ours_s,
        )
        path.unlink()


def time_both(path: Path) -> tuple[float, float]:
    options = ["--arm=arm", "--control=control", "--covariate=earlier", *(f"--metric={m}" for m in METRICS)]
    ours = evenhand("analyze", path, *options)
    began = time.monotonic()
    peer = subprocess.run([sys.executable, "-c", _PEER, path], capture_output=True, text=True, timeout=600)
    theirs_s = time.monotonic() - began
    if peer.returncode:
        raise WrongAnswer(peer.stderr)
    for name, theirs in json.loads(peer.stdout).items():
        z = ours.report["metrics"][name]["comparisons"]["treatment"]["fixed_horizon"]["z"]
        if not math.isclose(z, theirs, rel_tol=1e-3, abs_tol=1e-3):
            raise WrongAnswer(f"For {name}, Evenhand's z is {z} and tea-tasting's {theirs}")
    return ours.seconds, theirs_s


def customers() -> pa.Table:
    rng = np.random.default_rng(0)
    treated, sessions, earlier = rng.integers(2, size=ROWS), 1 + rng.poisson(2, ROWS), rng.gamma(2, 5, ROWS)
    return pa.table(
        {
            "user": np.arange(ROWS),
            "arm": pa.array(["control", "treatment"]).take(treated),
            "sessions": sessions,
            "orders": rng.binomial(sessions, 0.25 + 0.002 * treated),
            "revenue": (earlier * rng.gamma(2, 0.5 + 0.002 * treated)).round(2),
            "earlier": earlier.round(2),
        }
    )
