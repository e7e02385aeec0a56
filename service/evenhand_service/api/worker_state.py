"""One worker process's state (config, journal, store and counters), and its background tasks."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from evenhand_service.api import counters as cells
from evenhand_service.api.access import Access
from evenhand_service.api.counters import Counters
from evenhand_service.api.current_snapshot import REFRESH_S, CurrentSnapshot
from evenhand_service.api.recorder import Recorder
from evenhand_service.people import audit, credentials
from evenhand_service.people.tokens import Tokens
from evenhand_service.pipeline.journal.erasure_agent import POLL_S, ErasureAgent
from evenhand_service.pipeline.journal.writer import Journal
from evenhand_service.results.reports import Results
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import PeriodicTask
from evenhand_service.state.bandit_weights import KnownWeights
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import StoreUnavailable, open_store

if TYPE_CHECKING:
    from evenhand_service.pipeline.kafka.shipper import Shipper

log = logging.getLogger(__name__)


class WorkerState:
    """Nothing here waits for Redis or Kafka, so a worker starts and serves while they are down."""

    def __init__(self, settings: Settings, counters: Counters) -> None:
        self.settings = settings
        self.counters = counters
        self.store = open_store(settings)
        self.credentials = credentials.Credentials(settings, self.store)
        self.audit = audit.AuditLog(settings, self.store)
        self.tokens = Tokens(self.credentials, self.audit)
        self.access = Access(settings, self.credentials)
        self.config_sync = ConfigSync(settings, self.store)
        self.current = CurrentSnapshot(self.config_sync, KnownWeights(settings, self.store))
        self.results = Results(self.store, self.config_sync.partitions)
        self.journal = Journal(settings)
        self.recorder = Recorder(self.journal, counters)
        self.erasure_agent = ErasureAgent(settings, self.store)
        self.arriving_bytes = 0
        """The memory held by large request bodies that are still arriving."""
        self._shipper: Shipper | None = None
        self._shipped_before = counters.own[cells.RECORDS_SHIPPED]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        jobs = [self.journal.run, self._update_gauges_forever, self._recheck_callers_forever]
        if self.settings.cluster:
            from evenhand_service.pipeline.kafka.shipper import Shipper

            self._shipper = Shipper(self.settings, self.journal, self.config_sync.partitions)
            jobs.append(self._shipper.run)
        refresher = PeriodicTask("Refreshing the config", REFRESH_S, self.current.refresh)
        erasures = PeriodicTask("Following erasures", POLL_S, self.erasure_agent.step)
        copiers = [
            PeriodicTask("Following tokens", credentials.POLL_S, partial(_quietly, self.credentials.poll)),
            PeriodicTask("Copying the audit log", audit.POLL_S, partial(_quietly, self.audit.poll)),
        ]
        tasks = [asyncio.create_task(keep_running(job)) for job in jobs]
        with closing(self.store), closing(self.erasure_agent), closing(self.journal):
            try:
                yield
                if self._shipper is not None:
                    # The other half of the drain went to requests in flight.
                    await self._shipper.drain(self.settings.drain_s / 2)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
                erasures.stop()
                for each in (refresher, *copiers):
                    each.stop(REFRESH_S)

    def update_gauges(self) -> None:
        own, snapshot = self.counters.own, self.current.snapshot
        own[cells.CONFIG_VERSION] = snapshot.version.version if snapshot else 0
        own[cells.CONFIG_CONFIRMED_AT_S] = time.time() - self.config_sync.age_s
        own[cells.JOURNAL_BACKLOG_BYTES] = self.journal.backlog_bytes
        if self._shipper is not None:
            own[cells.RECORDS_SHIPPED] = self._shipped_before + self._shipper.shipped

    async def _update_gauges_forever(self) -> None:
        while True:
            self.update_gauges()
            self.counters.own[cells.HEARTBEATS] += 1
            await asyncio.sleep(REFRESH_S)

    async def _recheck_callers_forever(self) -> None:
        while True:
            self.access.expire_heads()
            await asyncio.sleep(credentials.POLL_S)


def _quietly(poll: Callable[[], None]) -> None:
    """The config's refresher already logs an unavailable store."""
    with suppress(StoreUnavailable):
        poll()


async def keep_running(job: Callable[[], Awaitable[None]], pause_s: float = 1.0) -> None:
    """Restarts a background task that fails. Without it, the worker would still look healthy."""
    while True:
        try:
            return await job()
        except Exception:
            log.exception("%s died, and will be started again", job.__qualname__)
            await asyncio.sleep(pause_s)
