"""The consumer process: start-up, the periodic tasks beside its main loop, and shutdown."""

import logging
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from evenhand.errors import InvalidInput
from evenhand_service.pipeline.archive.config_archiver import ConfigArchiver
from evenhand_service.pipeline.archive.files import Archive
from evenhand_service.pipeline.consumer.feed import Feed
from evenhand_service.pipeline.consumer.history_child import supervising_history
from evenhand_service.pipeline.consumer.journal_feed import JournalFeed
from evenhand_service.pipeline.consumer.loop import Consumer
from evenhand_service.results.monitor import Monitor
from evenhand_service.runtime import logs, memory
from evenhand_service.runtime.disk import Claim, remove_abandoned
from evenhand_service.runtime.format_versions import NewerFormat
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.threads import PeriodicTask, RetryLog
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.loss_log import LossLog
from evenhand_service.state.partition_status import FLUSH_REQUEST
from evenhand_service.state.stores import Store, StoreUnavailable, open_store

log = logging.getLogger(__name__)

T = TypeVar("T")
ROUND_S = 0.25
LONGEST_ROUND_S = 0.8
RETURN_MEMORY_S = 5.0


class _Stopped(Exception):
    """A signal arrived during start-up."""


def run(settings: Settings) -> None:
    """Consume until SIGTERM or SIGINT. An error that retrying cannot cure is logged, and exits with 1."""
    logs.configure(settings)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda caught, _: signals.append(caught))
    parent = os.getppid()
    # Reading Kafka makes short-lived objects by the million.
    memory.collect_by_time(threshold=100_000)
    memory.keep_freed_memory(128 << 20)
    try:
        # An embedded consumer must not outlive its server, since the next server's needs its lock.
        consume(settings, lambda: bool(signals) or (not settings.cluster and os.getppid() != parent))
    except _Stopped:
        pass
    except (NewerFormat, InvalidInput, OSError) as error:
        log.error("The consumer cannot go on: %s", error)
        raise SystemExit(1) from None


def consume(settings: Settings, stopping: Callable[[], bool]) -> None:
    with ExitStack() as stack:
        archive = _retry("Opening the archive", lambda: Archive(settings), stopping)
        store = stack.enter_context(closing(open_store(settings)))
        config_sync = ConfigSync(settings, store)
        stack.callback(PeriodicTask("Refreshing the config", 0.25, config_sync.refresh).stop, 1.0)
        partitions = _retry("Reading the number of partitions", config_sync.partitions, stopping)
        _retry("Opening the archive", lambda: archive.pin(partitions), stopping)
        feed = stack.enter_context(closing(_open_feed(settings, partitions, stack, stopping)))
        scratch = stack.enter_context(_scratch(settings))
        checkpoints = settings.data_dir / "saves" / settings.namespace
        consumer = Consumer(archive, feed, store, partitions, scratch, checkpoints)
        stack.callback(consumer.close, max(1.0, settings.drain_s / 2))
        for task in _periodic_tasks(settings, store, config_sync, archive, consumer):
            stack.callback(task.stop, 1.0)
        stack.enter_context(supervising_history(settings, lambda: 0 in consumer.partitions, feed.owned))
        log.info("Consuming %d partitions from %s", partitions, settings.kafka or "the journal")
        while not stopping():
            started, busy_s = time.monotonic(), time.thread_time()
            if not consumer.step(config_sync.current):
                # Much of a round's cost is the same for few records as for many, so busy rounds are longer.
                round_s = min(max(ROUND_S, 10 * (time.thread_time() - busy_s)), LONGEST_ROUND_S)
                time.sleep(max(0.0, started + round_s - time.monotonic()))
        consumer.step(version := config_sync.current)
        if version is not None:
            consumer.publish_last(version, wait_s=1.0)


def _open_feed(settings: Settings, partitions: int, stack: ExitStack, stopping: Callable[[], bool]) -> Feed:
    if settings.cluster:
        from evenhand_service.pipeline.consumer.kafka_feed import KafkaFeed

        return KafkaFeed(settings, partitions)
    root = settings.journal_root

    def lock() -> Claim:
        root.mkdir(parents=True, exist_ok=True)
        if claim := Claim.attempt(root):
            return claim
        raise BlockingIOError(f"another consumer is reading {root}")

    stack.callback(_retry("Locking the journal", lock, stopping).release)
    loss_log = stack.enter_context(closing(LossLog(settings)))
    stack.enter_context(loss_log.publishing())
    return JournalFeed(settings, partitions, loss_log)


def _periodic_tasks(
    settings: Settings, store: Store, config_sync: ConfigSync, archive: Archive, consumer: Consumer
) -> Iterator[PeriodicTask]:
    def as_leader(step: Callable[[], None]) -> Callable[[], None]:
        """Only the consumer that owns partition 0 runs the step."""
        return lambda: step() if 0 in consumer.partitions else None

    def take_flush_request() -> None:
        # The monitor and the publisher already log an unavailable store.
        with suppress(StoreUnavailable):
            consumer.flush_request = store.note(*FLUSH_REQUEST)

    yield PeriodicTask("Judging results", 1.0, as_leader(Monitor(store, config_sync).step))
    if settings.webhook_url:
        from evenhand_service.results.notifications.halt_webhook import Webhook

        webhook = Webhook(settings.webhook_url, settings.webhook_secret, store)

        def announce_halts() -> None:
            if config_sync.current:
                webhook.catch_up(config_sync.current)

        yield PeriodicTask("Posting to the webhook", 1.0, as_leader(announce_halts))
    if settings.subscribers:
        from evenhand_service.results.notifications.outbox import Outbox

        def notify(outbox: Outbox) -> None:
            outbox.step(leading=0 in consumer.partitions)

        for subscriber in settings.subscribers:
            outbox = Outbox(subscriber, store, config_sync, archive.storage, settings.public_url)
            yield PeriodicTask(f"Notifying {subscriber.name}", 1.0, partial(notify, outbox))
    if settings.cluster:
        from evenhand_service.pipeline.consumer.topic_check import TopicCheck

        yield PeriodicTask("Checking the topic", 1.0, as_leader(TopicCheck(settings, store).step))
    yield PeriodicTask("Archiving the config", 1.0, ConfigArchiver(archive, config_sync).step)
    yield PeriodicTask("Watching for exports", ROUND_S, take_flush_request)
    yield PeriodicTask("Reading the manifest", ROUND_S, consumer.manifest_watch.step)
    yield PeriodicTask("Watching for new predictions", ROUND_S / 2, consumer.fits.watch)
    yield PeriodicTask("Returning freed memory", RETURN_MEMORY_S, memory.return_freed_memory)


@contextmanager
def _scratch(settings: Settings) -> Iterator[Path]:
    """A directory for the rollups' working files. Those of consumers that were killed are cleared."""
    parent = settings.data_dir / "scratch"
    remove_abandoned(parent)
    claim = Claim.fresh(parent, secrets.token_hex(8))
    try:
        yield claim.path
    finally:
        claim.remove()


def _retry(task: str, attempt: Callable[[], T], stopping: Callable[[], bool]) -> T:
    retry_log = RetryLog(task)
    while not stopping():
        try:
            return attempt()
        except (OSError, StoreUnavailable) as error:
            retry_log.failed(error)
            time.sleep(ROUND_S)
    raise _Stopped
