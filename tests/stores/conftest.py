from contextlib import ExitStack, closing

import pytest

from evenhand_service.keeper import ConfigKeeper
from evenhand_service.settings import Settings
from evenhand_service.stores import open_store


@pytest.fixture
def start_keeper(tmp_path):
    """Starts a node's keeper. The same name again is that node restarted."""
    with ExitStack() as stack:

        def start(name="node", **options):
            settings = Settings(data_dir=tmp_path / name, **options)
            return ConfigKeeper(settings, stack.enter_context(closing(open_store(settings))))

        yield start
