"""`evenhand ope` on 100 million Parquet rows, and compared with vw-estimators, on one core."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from estimators.bandits import gaussian, ips, snips

from evenhand_service.offline.ope import evaluate_policies
from loadtest.bench.command import evenhand
from loadtest.bench.rig import Bench, Row, WrongAnswer

ROWS = 100_000_000
UNITS = 5_000_000
PEER_ROWS = 5_000_000
GROUP_ROWS = 1_000_000
TRUTH = 0.3
"""Between two actions that pay 0.1 and 0.5, the target policy tosses a coin."""


def measure(bench: Bench) -> Iterator[Row]:
    yield compare_with_vw(bench)
    bench.say("ope: writing 100 million rows")
    log = write_log(bench.scratch / "log.parquet", ROWS)
    for name, options in (("", ()), (f", {UNITS:,} shuffled text units", ("--unit", "user"))):
        bench.say(f"ope: 100 million rows{name}")
        run = evenhand("ope", log, *options)
        estimate = run.report["estimates"]["dr"]
        if run.report["rows"] != ROWS or abs(estimate["value"] - TRUTH) > 4 * estimate["se"]:
            raise WrongAnswer(f"{run.report['rows']:,} rows gave {estimate}, and the truth is {TRUTH}")
        yield Row(
            f"`ope`, 100 million Parquet rows{name}",
            f"{run.seconds:.1f} s, {run.peak_bytes / 1e6:,.0f} MB",
            "60 s, 1 GB",
            run.seconds <= 60 and run.peak_bytes <= 1e9,
        )
    log.unlink()


def compare_with_vw(bench: Bench) -> Row:
    """Both read the same file. Evenhand also checks each row, and gives more estimates and intervals."""
    bench.say("ope: beside vw-estimators")
    log = write_log(bench.scratch / "peer.parquet", PEER_ROWS, ["propensity", "reward", "target_propensity"])
    ours_s, theirs_s = [], []
    for _ in range(bench.rounds):
        began = time.monotonic()
        estimates = evaluate_policies(log).estimates
        ours_s.append(time.monotonic() - began)
        began = time.monotonic()
        theirs = vw_estimates(log)
        theirs_s.append(time.monotonic() - began)
        ours = [estimates["ips"].value, estimates["snips"].value, *estimates["ips"].interval]
        if not all(math.isclose(a, b, rel_tol=1e-8) for a, b in zip(ours, theirs, strict=True)):
            raise WrongAnswer(f"Evenhand gave {ours}, and vw-estimators {theirs}")
    ours_rate, theirs_rate = (PEER_ROWS / median(times) / 1e6 for times in (ours_s, theirs_s))
    return Row(
        "Off-policy rows a second, against vw-estimators",
        f"{ours_rate:.1f} million against {theirs_rate:.2f}: {ours_rate / theirs_rate:.1f}x",
        "10x",
        ours_rate >= 10 * theirs_rate,
    )


def vw_estimates(log: Path) -> list[float]:
    estimators = ips.Estimator(), snips.Estimator(), gaussian.Interval()
    add_ips, add_snips, add_interval = (each.add_example for each in estimators)
    for batch in pq.ParquetFile(log).iter_batches():
        for logged, reward, target in zip(*(column.to_numpy().tolist() for column in batch), strict=True):
            add_ips(logged, reward, target)
            add_snips(logged, reward, target)
            add_interval(logged, reward, target)
    return [estimators[0].get(), estimators[1].get(), *estimators[2].get()]


def write_log(path: Path, rows: int, columns: list[str] | None = None) -> Path:
    rng = np.random.default_rng(0)
    users = pa.array([f"user-{number:011d}" for number in range(UNITS)] if columns is None else [""])

    def group() -> pa.Table:
        chance = rng.uniform(0.1, 0.9, GROUP_ROWS)
        second = rng.random(GROUP_ROWS) < chance
        pays, error = np.where(second, 0.5, 0.1), rng.normal(0, 0.02, GROUP_ROWS)
        table = pa.table(
            {
                "propensity": np.where(second, chance, 1 - chance),
                "reward": (rng.random(GROUP_ROWS) < pays).astype(float),
                "target_propensity": np.full(GROUP_ROWS, 0.5),
                "q_logged": pays + error,
                "q_target": TRUTH + error,
                "user": users.take(rng.integers(len(users), size=GROUP_ROWS)),
            }
        )
        return table.select(columns or table.column_names)

    with pq.ParquetWriter(path, group().schema) as writer:
        for _ in range(rows // GROUP_ROWS):
            writer.write_table(group())
    return path
