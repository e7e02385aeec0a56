import pytest

from evenhand_service.history.engine import open_engine
from evenhand_service.runtime.settings import Settings


@pytest.fixture
def engine(tmp_path):
    with open_engine(Settings(), tmp_path) as opened:
        yield opened
