import pytest

from evenhand import Client
from tests.assignment.client.relay import Relay
from tests.assignment.client.world import CONFIG, DEFAULTS
from tests.service.api.harness import KEY, running_worker


@pytest.fixture(scope="package")
def _shared_worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


@pytest.fixture
def worker(_shared_worker, request, tmp_path):
    """Shared, unless the test asks for `editable` too. Its journal starts as read."""
    if "editable" in request.fixturenames:
        with running_worker(tmp_path / "own", config=CONFIG) as own:
            yield own
    else:
        _shared_worker.new_records()
        yield _shared_worker


@pytest.fixture
def editable():
    """Gives the test a worker of its own."""


@pytest.fixture
def relay(worker):
    with Relay(worker.port) as relay:
        yield relay


@pytest.fixture
def connect(relay):
    """Makes clients that reach the worker through the relay, and send events only when flushed."""
    clients = []

    def connect(kind=Client, *, ready=True, **options):
        patient = {"api_key": KEY, "deadline_s": 30, "flush_interval_s": 600, "poll_interval_s": 0.02}
        clients.append(client := kind(relay.url, defaults=DEFAULTS, **patient | options))
        assert not ready or client._wait_until_ready(30)
        return client

    yield connect
    for client in clients:
        client._close(0)
