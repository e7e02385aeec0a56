"""Reporting a topic that could lose acknowledged records: in the log, and in the store for Prometheus."""

import asyncio
import logging
import time

from evenhand_service.pipeline.kafka.durability import WEAKNESSES, default_replication, weaknesses
from evenhand_service.pipeline.kafka.topic import Durability, client_options, describe_durability, topic_name
from evenhand_service.runtime.settings import Settings
from evenhand_service.state.stores import Store

log = logging.getLogger(__name__)

CHECK_EVERY_S = 60.0


class TopicCheck:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._options = client_options(settings)
        self._due = 0.0
        self._last: Durability | None = None

    def step(self) -> None:
        """Does nothing until a check is due."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + CHECK_EVERY_S
        name = topic_name(self._settings)
        topic = asyncio.run(describe_durability(name, self._options))
        wanted = self._settings.kafka_replication or default_replication(topic.brokers)
        found = list(weaknesses(topic.replicas, wanted, topic.configs))
        if topic != self._last:
            self._last = topic
            if topic.configs is None:
                log.info("Only the replication of %s is checked: its configs need DescribeConfigs", name)
            for weakness in found:
                log.warning("The topic %s can lose acknowledged events: %s", name, weakness)
        self._store.put_note(*WEAKNESSES, b"%d" % len(found))
