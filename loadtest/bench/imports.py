"""`evenhand import` of four weeks of history from Parquet, on a team's first day, while serving."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from loadtest.bench.command import evenhand
from loadtest.bench.heavy.config import DIMENSIONS, running_name, schedule, write_history
from loadtest.bench.heavy.datasets import SMALL_EVENTS, Shape, four_weeks, kept
from loadtest.bench.heavy.deployment import WATCHED, Deployment, running, wait_for
from loadtest.bench.rig import Bench, Row, WrongAnswer
from tests.support.evenhand import ADMIN_TOKEN

COLUMNS = ["type", "unit", "time", "value", "id", "request"]


def measure(bench: Bench) -> Iterator[Row]:
    shape = four_weeks(min(bench.events, SMALL_EVENTS))
    directory, data_dir = bench.data / f"import-{shape.events}", bench.scratch / "first-day"
    facts = kept(directory, lambda directory: _write(shape, directory / "events.parquet"))
    bench.say("importing")
    settings, started_ms = Settings(data_dir=data_dir), now_ms()
    generator = replace(shape.generator(started_ms), layers=schedule(started_ms, started_ms, ended_phases=0))
    write_history(settings, generator.layers)
    with running(bench, Deployment(data_dir, generator, np.zeros(shape.units, np.int64))) as deployment:
        deployment.start()
        deployment.report_only_deciding_metrics(WATCHED)
        with deployment.traffic.flowing():
            url = deployment.server.url
            done = evenhand(
                "import", directory / "events.parquet", "--url", url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN
            )
        deployment.check_counts()
        # A large archive's regressions are fitted in the background.
        wait_for("the running experiments to use the imported history", lambda: _is_adjusted(deployment), 0.5)
    shutil.rmtree(data_dir)
    if (done.report["read"], done.report["new"]) != (facts["rows"], facts["different"]):
        raise WrongAnswer(f"the file has {facts}, and the import says {done.report}")
    rate = facts["rows"] / done.seconds
    title = f"Import of {facts['rows']:,} events from Parquet, until results include them"
    yield Row(title, f"{rate:,.0f} events/s", "1,000,000", rate >= 1e6)


def _is_adjusted(deployment: Deployment) -> bool:
    ctr = deployment.report(running_name(WATCHED))["metrics"]["ctr"]
    return bool(ctr["comparisons"]["treatment"]["cuped"])


def _write(shape: Shape, path: Path) -> dict[str, Any]:
    generator, rows, different = shape.generator(now_ms()), 0, 0
    with ExitStack() as stack:
        writer = None
        for records in shape.slices(generator):
            full = generator.table(records, "", np.arange(len(records.unit)))
            table = full.select(COLUMNS)
            for number, name in enumerate(DIMENSIONS):
                texts = pc.list_element(full["dimensions"], number)
                table = table.append_column(
                    f"dimension:{name}", pc.utf8_slice_codeunits(texts, len(name) + 1)
                )
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, compression="zstd"))
            writer.write_table(table, row_group_size=131_072)
            rows, different = rows + len(table), different + int((~records.repeat).sum())
    return {"rows": rows, "different": different}
