"""Servers that the whole session shares. A test that breaks a server starts one of its own."""

import os
import secrets
from zlib import crc32

import numpy as np
import pytest
from hypothesis import settings

from tests.support.kafka import KafkaCluster
from tests.support.redis import RedisServer
from tests.support.s3 import S3Server

# Tests reach only their own servers. The AWS library would otherwise look for a cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Nor may a developer's own settings point a test at a real cluster.
for name in [name for name in os.environ if name.startswith("EVENHAND_")]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# For a longer search by hand: `--hypothesis-profile long`.
settings.register_profile("long", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")

_LONG = ("tests/system", "tests/chaos", "tests/service/history", "tests/service/pipeline")
_SHORT = ("tests/analysis", "tests/assignment")


def pytest_collection_modifyitems(config, items):
    """Mixes the files that wait for servers with those that compute, which keeps the cores busy.

    The longest files start in the first half and short ones come last, so that none is left running alone.
    """

    def place(item):
        path = item.nodeid.partition("::")[0]
        return path.startswith(_SHORT), crc32(path.encode()) // (2 if path.startswith(_LONG) else 1)

    if hasattr(config, "workerinput"):
        items.sort(key=place)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def kafka_server(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("kafka")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def namespace():
    return f"test-{secrets.token_hex(6)}"


@pytest.fixture
def cluster(redis_server, kafka_server, namespace):
    """The settings that join a fresh namespace on the shared servers."""
    return {"redis": redis_server.url, "kafka": kafka_server.bootstrap, "namespace": namespace}


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def show(capsys):
    """Prints a measured figure, whether or not output is captured."""

    def show(line):
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return show
