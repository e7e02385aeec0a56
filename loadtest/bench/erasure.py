"""`evenhand erase` of 10,000 units while serving, and results meanwhile."""

import time
from collections.abc import Iterator

import duckdb
import numpy as np
import pyarrow as pa

from loadtest.bench.command import evenhand
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.events import uuids
from loadtest.bench.heavy.probes import probing
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer
from tests.support.evenhand import ADMIN_TOKEN

UNITS = 10_000


def measure(bench: Bench) -> Iterator[Row]:
    with serving(bench, settled(bench, four_weeks(bench.events))) as deployment:
        counts, listed = deployment.traffic.counts, bench.scratch / "erased.txt"
        # The busiest units stay, since the probes use one of them.
        known = np.flatnonzero((counts > 0) & (counts < counts.max() / 2))
        units = np.random.default_rng(0).choice(known, min(UNITS, len(known) // 2), replace=False)
        listed.write_text("\n".join(uuids(units).to_pylist()))
        with deployment.traffic.flowing():
            time.sleep(bench.seconds)
            had = deployment.traffic.forget(units)
            with probing(deployment) as delays:
                url = deployment.server.url
                done = evenhand("erase", "--from", listed, "--url", url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
        deployment.check_counts()
        deployment.server.stop()
        files = [str(path) for path in deployment.data_dir.glob("archive/**/*.parquet")]
        if (left := _records_of(uuids(units), files)) or done.report["records"] < had:
            raise WrongAnswer(
                f"the units had {had} records, {done.report['records']} went, and {left} remain"
            )
    title = f"Erasing {len(units):,} units, with {had:,} events"
    yield Row(title, f"{done.seconds:.1f} s", "120 s", done.seconds <= 120)
    yield from delays.rows("during that erasure")


def _records_of(ids: pa.Array, files: list[str]) -> int:
    with duckdb.connect() as connection:
        connection.execute("set enable_progress_bar = false")
        connection.register("erased", pa.table({"unit": ids}))
        source = "read_parquet(?, union_by_name = true, hive_partitioning = false)"
        query = f"select count(*) from {source} semi join erased using (unit)"
        return connection.execute(query, [files]).fetchall()[0][0]
