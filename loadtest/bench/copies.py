"""`export`, `backup` and `restore` of a serving installation, as whole processes."""

import shutil
from collections.abc import Iterator

import duckdb
import numpy as np

from loadtest.bench.command import evenhand
from loadtest.bench.heavy.config import running_name
from loadtest.bench.heavy.datasets import four_weeks
from loadtest.bench.heavy.deployment import Deployment, running
from loadtest.bench.heavy.settling import serving, settled
from loadtest.bench.rig import Bench, Row, WrongAnswer
from tests.support.evenhand import ADMIN_TOKEN


def measure(bench: Bench) -> Iterator[Row]:
    dataset = settled(bench, four_weeks(bench.events))
    backup, restored = bench.scratch / "backup", bench.scratch / "restored"
    with serving(bench, dataset) as deployment:
        yield from _exports(bench, deployment)
        options = "--url", deployment.server.url, "--data-dir", deployment.data_dir
        for title in ("Backup", "The same backup again"):
            done = evenhand("backup", backup, *options, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN)
            yield Row(
                f"{title}, copying {done.report['copied_bytes'] / 1e6:,.0f} MB", f"{done.seconds:.1f} s"
            )
    yield Row("Restore", f"{evenhand('restore', backup, '--data-dir', restored).seconds:.1f} s")
    with running(bench, Deployment(restored, dataset.generator, dataset.counts())) as deployment:
        yield Row("From starting the restored server to complete results", f"{deployment.start():.1f} s")
        deployment.check_counts()
    for directory in (backup, restored):
        shutil.rmtree(directory)


def _exports(bench: Bench, deployment: Deployment) -> Iterator[Row]:
    counts, experiment = deployment.traffic.counts, running_name(0)
    for title, arguments, name, due in (
        ("every event to Parquet", (), "events.parquet", int(counts.sum())),
        ("an experiment's events to CSV", (experiment,), "events.csv", int(counts.sum())),
        ("its units to Parquet", (experiment, "--units"), "units.parquet", np.count_nonzero(counts)),
    ):
        path = bench.scratch / name
        done = evenhand("export", *arguments, "-o", path, "--data-dir", deployment.data_dir, as_json=False)
        [(rows,)] = duckdb.sql("select count(*) from query_table(?)", params=[str(path)]).fetchall()
        path.unlink()
        if rows != due:
            raise WrongAnswer(f"the export of {title} has {rows} rows, and {due} are due")
        yield Row(
            f"Export of {title}: {rows:,} rows", f"{done.seconds:.1f} s, {done.peak_bytes / 1e6:,.0f} MB"
        )
