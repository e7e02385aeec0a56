import pytest

from tests.service.api.harness import running_worker


@pytest.fixture(scope="module")
def _shared_worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker")) as worker:
        yield worker


@pytest.fixture
def worker(_shared_worker):
    """Shared, so its config must stay as it is. Its journal starts as read."""
    _shared_worker.new_records()
    return _shared_worker


@pytest.fixture
def own_worker(tmp_path):
    with running_worker(tmp_path) as worker:
        yield worker
