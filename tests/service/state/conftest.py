from contextlib import ExitStack, closing

import pytest

from evenhand_service.runtime.settings import Settings
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store


@pytest.fixture
def start_config_sync(tmp_path):
    """Starts a node's config sync. The same name again is that node restarted."""
    with ExitStack() as stack:

        def start(name="node", **options):
            settings = Settings(data_dir=tmp_path / name, **options)
            return ConfigSync(settings, stack.enter_context(closing(open_store(settings))))

        yield start
