from contextlib import ExitStack, closing
from functools import partial

import pytest

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from evenhand_service.state.stores import redis as redis_store
from tests.support.redis import RedisServer


@pytest.fixture
def start_config_sync(tmp_path):
    """Starts a node's config sync. The same name again is that node restarted."""
    with ExitStack() as stack:

        def start(name="node", **options):
            settings = Settings(data_dir=tmp_path / name, **options)
            return ConfigSync(settings, stack.enter_context(closing(open_store(settings))))

        yield start


@pytest.fixture
def redis(tmp_path, monkeypatch):
    # Tests of the hold itself set it again, to last until they end it.
    monkeypatch.setattr(redis_store, "HOLD_S", 0)
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def node(start_config_sync, redis):
    return partial(start_config_sync, redis=redis.url, kafka="127.0.0.1:1")
