"""The consumer as a process: what it opens, the chores beside its loop, and how it ends."""

import gc
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from evenhand_service import logs, tuning
from evenhand_service.archive.compaction import compact
from evenhand_service.archive.files import Archive
from evenhand_service.background import Complaints, Repeater
from evenhand_service.consumer.feed import Feed
from evenhand_service.consumer.journal_feed import JournalFeed
from evenhand_service.consumer.loop import Consumer
from evenhand_service.disk import Claim, claimable
from evenhand_service.formats import NewerFormat
from evenhand_service.journal.ledger import Ledger
from evenhand_service.journal.paths import journal_root
from evenhand_service.judge import Judge
from evenhand_service.keeper import ConfigKeeper
from evenhand_service.settings import Settings, SettingsError
from evenhand_service.status import FLUSH_REQUEST
from evenhand_service.stores import Store, StoreUnavailable, open_store
from evenhand_service.webhook import Webhook

log = logging.getLogger(__name__)

T = TypeVar("T")
ROUND_S = 0.25
LONGEST_ROUND_S = 0.8
COMPACT_S = 20.0


class _Stopped(Exception):
    """Told to stop before it had started."""


def run(settings: Settings) -> None:
    """Consume until SIGTERM or SIGINT. An error that retrying cannot cure is logged, and exits with 1."""
    logs.configure(settings)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda caught, _: signals.append(caught))
    parent = os.getppid()
    # Reading Kafka makes short-lived objects by the million, and each collection would walk every module.
    gc.freeze()
    gc.set_threshold(100_000)
    tuning.keep_freed_memory(128 << 20)
    try:
        # An embedded consumer must not outlive its server, since the next server's needs its lock.
        consume(settings, lambda: bool(signals) or (not settings.cluster and os.getppid() != parent))
    except _Stopped:
        pass
    except (NewerFormat, SettingsError, OSError) as error:
        log.error("The consumer cannot go on: %s", error)
        raise SystemExit(1) from None


def consume(settings: Settings, stopping: Callable[[], bool]) -> None:
    with ExitStack() as stack:
        archive = _insist("Opening the archive", lambda: Archive(settings), stopping)
        store = stack.enter_context(closing(open_store(settings)))
        keeper = ConfigKeeper(settings, store)
        stack.callback(Repeater("Refreshing the config", 0.25, keeper.refresh).stop, 1.0)
        partitions = _insist("Reading the number of partitions", keeper.partitions, stopping)
        _insist("Opening the archive", lambda: archive.pin(partitions), stopping)
        feed = stack.enter_context(closing(_open_feed(settings, partitions, stack, stopping)))
        scratch, saves = (
            stack.enter_context(_scratch(settings)),
            settings.data_dir / "saves" / settings.namespace,
        )
        consumer = Consumer(archive, feed, store, partitions, scratch, saves)
        stack.callback(consumer.close, max(1.0, settings.drain_s / 2))
        for chore in _chores(settings, store, keeper, archive, consumer):
            stack.callback(chore.stop, 1.0)
        log.info("Consuming %d partitions from %s", partitions, settings.kafka or "the journal")
        while not stopping():
            started, busy_s = time.monotonic(), time.thread_time()
            if not consumer.step(keeper.current):
                # Much of a round's cost is the same for few records as for many, so busy rounds are longer.
                round_s = min(max(ROUND_S, 10 * (time.thread_time() - busy_s)), LONGEST_ROUND_S)
                time.sleep(max(0.0, started + round_s - time.monotonic()))
        consumer.step(version := keeper.current)
        if version is not None:
            consumer.publish_last(version, wait_s=1.0)


def _open_feed(settings: Settings, partitions: int, stack: ExitStack, stopping: Callable[[], bool]) -> Feed:
    if settings.cluster:
        from evenhand_service.consumer.kafka_feed import KafkaFeed
        from evenhand_service.kafka.decoding import patch_fetcher

        patch_fetcher()
        return KafkaFeed(settings, partitions)
    root = journal_root(settings)

    def lock() -> Claim:
        root.mkdir(parents=True, exist_ok=True)
        if claim := Claim.attempt(root):
            return claim
        raise BlockingIOError(f"another consumer is reading {root}")

    stack.callback(_insist("Locking the journal", lock, stopping).release)
    ledger = stack.enter_context(closing(Ledger(settings)))
    stack.enter_context(ledger.publishing())
    return JournalFeed(settings, partitions, ledger)


def _chores(
    settings: Settings, store: Store, keeper: ConfigKeeper, archive: Archive, consumer: Consumer
) -> Iterator[Repeater]:
    judge = Judge(store, keeper)
    archived = None

    def judge_results() -> None:
        if 0 in consumer.partitions:
            judge.step()

    def archive_config() -> None:
        nonlocal archived
        if archived is None:
            _recover_config(archive, keeper)
        if (current := keeper.current) is not archived:
            archive.keep_versions(keeper.history())
            archived = current

    def take_flush_request() -> None:
        # The judge and the publisher already say when the store is away.
        with suppress(StoreUnavailable):
            consumer.flush_request = store.note(*FLUSH_REQUEST)

    def compact_archive() -> None:
        for number in list(consumer.partitions):
            compact(archive, number)

    yield Repeater("Judging results", 1.0, judge_results)
    if settings.webhook_url:
        webhook = Webhook(settings.webhook_url.get_secret_value(), store)

        def announce_halts() -> None:
            if 0 in consumer.partitions and keeper.current:
                webhook.catch_up(keeper.current)

        yield Repeater("Posting to the webhook", 1.0, announce_halts)
    if settings.cluster:
        from evenhand_service.consumer.topic_check import TopicCheck

        check = TopicCheck(settings, store)

        def check_topic() -> None:
            if 0 in consumer.partitions:
                check.step()

        yield Repeater("Checking the topic", 1.0, check_topic)
    yield Repeater("Archiving the config", 1.0, archive_config)
    yield Repeater("Watching for exports", ROUND_S, take_flush_request)
    yield Repeater("Compacting the archive", COMPACT_S, compact_archive)


def _recover_config(archive: Archive, keeper: ConfigKeeper) -> None:
    """Where the archive knows later versions than the store and every node."""
    if latest := archive.latest_version():
        current = keeper.refresh()
        if current is None or current.version < latest.version:
            log.warning("Restoring the config from the archive, at version %d", latest.version)
            keeper.recover(archive.history())


@contextmanager
def _scratch(settings: Settings) -> Iterator[Path]:
    """A directory for the rollups' working files. Those of consumers that were killed are cleared."""
    parent = settings.data_dir / "scratch"
    for claim in filter(None, map(Claim.attempt, claimable(parent))):
        claim.remove()
    claim = Claim.fresh(parent, secrets.token_hex(8))
    try:
        yield claim.path
    finally:
        claim.remove()


def _insist(task: str, attempt: Callable[[], T], stopping: Callable[[], bool]) -> T:
    complaints = Complaints(task)
    while not stopping():
        try:
            return attempt()
        except (OSError, StoreUnavailable) as error:
            complaints.failed(error)
            time.sleep(ROUND_S)
    raise _Stopped
