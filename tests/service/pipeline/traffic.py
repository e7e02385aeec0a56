"""Records to send down the pipeline, and ways to see what came out.

No record has an `id`, so nothing but the pipeline's own filter can hide a redelivery.
"""

import asyncio
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow.parquet as pq

from evenhand.config.loading import load_config
from evenhand.protocol.records import body, unit_hash
from evenhand.versions import edits
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.pipeline.kafka.shipper import Shipper
from evenhand_service.pipeline.kafka.topic import client_options, ensure_topic
from evenhand_service.results.reports import Results
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.state import summary_documents
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.partition_status import completeness, statuses
from evenhand_service.state.stores import open_store
from tests.support.evenhand import Consumer
from tests.support.process import Process
from tests.support.waiting import eventually

PARTITIONS = 4
# A quantile has no trend or covariates. With no other metric history asks for no flush, so a test knows what
# has been archived.
CONFIG = """
metrics:
  median: {quantile: 0.5, of: dwell}
layers:
  ranking:
    experiments:
      trial: {traffic: 1, primary: median, metrics: [], arms: [{name: control}, {name: treatment}]}
"""


def exposures(numbers):
    """One exposure for each number, as `Journal.append` takes them."""
    hashes, bodies = [], []
    for number in numbers:
        unit, arm = f"u{number % 500}", ("control", "treatment")[number % 2]
        details = {"item": str(number), "arms": [f"trial:1:{arm}"]}
        hashes.append(unit_hash(unit))
        bodies.append(body("exposure", "user", unit, now_ms(), details))
    return hashes, bodies


def write(journal, numbers, *, frame_records=50):
    for start in range(0, len(numbers), frame_records):
        journal.append(*exposures(numbers[start : start + frame_records]))


def run_against(settings, coroutine):
    """`asyncio.run`, but the loop lasts until its connections to Kafka have closed: TLS takes a while."""
    port = int(settings.kafka.rpartition(":")[2])

    def closed():
        return all(link.raddr.port != port for link in psutil.Process().net_connections() if link.raddr)

    async def run():
        try:
            await coroutine
        finally:
            await asyncio.to_thread(eventually, closed)

    asyncio.run(run())


def ensure(settings):
    run_against(settings, ensure_topic(settings, client_options(settings), PARTITIONS))
    return True


@asynccontextmanager
async def running(*coroutines):
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


class Site:
    """A namespace with a config: its journals, its store and its archive."""

    def __init__(self, directory, config=CONFIG, **options):
        self.directory = directory
        self.options = {
            "partitions": PARTITIONS,
            "archive": str(directory / "archive"),
            "kafka_session_s": 1.5,
        }
        self.options |= options
        self.settings = Settings(data_dir=directory / "node", **self.options)
        self.store = open_store(self.settings)
        self.config_sync = ConfigSync(self.settings, self.store)
        # The namespace is new, so there is no other node to wait for.
        with patch("evenhand_service.state.stores.redis.HOLD_S", 0):
            self.config_sync.partitions()
            self.version = self.config_sync.commit(
                lambda current: edits.apply(current, load_config(config), author="test", now_ms=now_ms())
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    def consumer(self, name="consumer", **options):
        if self.settings.cluster:
            return Consumer(self.directory / name, **self.options | options)
        # `evenhand serve` runs the embedded consumer, with workers that these tests do not want.
        code = "from evenhand_service.pipeline.consumer.process import Settings, run; run(Settings())"
        return Process(
            [sys.executable, "-c", code], self.directory / f"{name}.log", env=self.settings.environ()
        )

    def journal(self, numbers):
        """A writer that has gone, leaving these records."""
        with closing(Journal(self.settings)) as journal:
            write(journal, numbers)
        return journal

    @asynccontextmanager
    async def worker(self):
        with closing(Journal(self.settings)) as journal:
            shipper = Shipper(self.settings, journal, lambda: PARTITIONS)
            async with running(journal.run(), shipper.run()):
                yield journal, shipper

    def ship(self, numbers):
        async def ship():
            async with self.worker() as (journal, shipper):
                write(journal, numbers)
                assert await shipper.drain(60)

        run_against(self.settings, ship())

    def report(self):
        return Results(self.store, self.config_sync.partitions).report(self.version, "trial", now_ms=now_ms())

    def counted(self):
        """The exposures in whatever the partitions have published."""
        name = summary_documents.counts_name(self.version.phase("trial"))
        summaries = [
            summary_documents.load(found[name], [])
            for found in self.store.documents(PARTITIONS, [name])
            if found
        ]
        return sum(
            arm.events["exposure"].count
            for one in summaries
            for arm in one.exposed.arms.values()
            if arm.units
        )

    def completeness(self):
        return completeness(self.store, PARTITIONS, self.version.phase("trial"), now_ms())

    def statuses(self):
        return statuses(self.store, PARTITIONS)

    def settle(self):
        """Wait until every partition has stood at the end of its log since this call."""
        asked_ms = now_ms()
        eventually(lambda: all(status and (status.as_of_ms or 0) > asked_ms for status in self.statuses()))

    def expect(self, exposures, *, lost=0):
        eventually(lambda: self.counted() >= exposures and self.completeness().lost_events >= lost)
        self.settle()
        assert (self.counted(), self.completeness().lost_events) == (exposures, lost)

    def event_files(self):
        """The compacted files, and then those of the inbox that they do not hold."""
        archive, root = Archive(self.settings), Path(self.settings.archive, self.settings.namespace)
        inbox = sorted(file for number in range(PARTITIONS) for file in archive.files(number))
        manifest = archive.manifest()
        waiting = [file for file in inbox if file.end > manifest.compacted(file.partition).position]
        return [root / file.name for file in (*manifest.files, *waiting)]

    def archived(self):
        """The numbers in those files as any Parquet reader sees them, duplicates included."""
        while True:
            with suppress(FileNotFoundError):
                return sorted(number for path in self.event_files() for number in numbers_in(path))


def numbers_in(path):
    return [int(item) for item in pq.ParquetFile(path).read()["item"].to_pylist()]
