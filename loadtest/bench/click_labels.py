"""The whole of `evenhand offline labels` on 10 million impressions of an A/B test, on one core."""

from collections.abc import Iterator
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from loadtest.bench.command import evenhand
from loadtest.bench.rig import Bench, Row, WrongAnswer

SEARCHES, QUERIES, DAYS, SHOWN = 1_000_000, 50_000, 14, 10
CURVE = 1 / np.arange(1, SHOWN + 1)


def click_log(searches: int = SEARCHES) -> pa.Table:
    """Queries follow Zipf's law, and the second ranker has a fifth of the traffic."""
    rng = np.random.default_rng(0)
    quality = rng.normal(size=(QUERIES, 2 * SHOWN))
    rankings = np.argsort(-quality - rng.normal(size=(2, *quality.shape)))[..., :SHOWN]
    popularity = 1 / np.arange(1, QUERIES + 1)
    query = np.repeat(rng.choice(QUERIES, searches, p=popularity / popularity.sum()), SHOWN)
    ranker = np.repeat(rng.random(searches) < 0.2, SHOWN).astype(int)
    place = np.tile(np.arange(SHOWN), searches)
    item = rankings[ranker, query, place]
    columns = {
        "query": pa.array(f"search words {number}" for number in range(QUERIES)).take(query),
        "item": 1_000_000 + query * 2 * SHOWN + item,
        "position": place + 1,
        "clicked": (rng.random(len(item)) < CURVE[place] * 0.6 / (1 + np.exp(1 - quality[query, item]))) * 1,
        "ranker": pa.array(["control", "treatment"]).take(ranker),
        "time": 1_800_000_000 + np.arange(len(item)) // SHOWN * (DAYS * 86_400) // searches,
    }
    return pa.table(columns)


def measure(bench: Bench) -> Iterator[Row]:
    log = click_log()
    for name, write in (("Parquet", pq.write_table), ("CSV", pyarrow.csv.write_csv)):
        bench.say(f"click_labels: {name}")
        write(log, path := bench.scratch / f"clicks.{name.lower()}")
        arguments = "offline", "labels", path, "-o", bench.scratch / "clicks.qrels"
        runs = [evenhand(*arguments) for _ in range(bench.rounds)]
        curve = [each["examination"] for each in runs[0].report["bias"]]
        if len(curve) != SHOWN or not np.allclose(curve, CURVE, rtol=0.1):
            raise WrongAnswer(f"the curve is {curve}, and should be {CURVE}")
        seconds, peak = median(run.seconds for run in runs), max(run.peak_bytes for run in runs)
        result = f"{seconds:.1f} s, {peak / 1e6:,.0f} MB"
        yield Row(f"`offline labels`, {len(log):,} impressions in {name}", result, "", None)
        path.unlink()
