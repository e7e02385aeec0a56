"""An embedded server whose processes have a memory limit, and may open no connection."""

import json
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.rig import is_whole
from tests.service.api.harness import CONFIG, KEY
from tests.support.children import children
from tests.support.evenhand import Server
from tests.support.waiting import eventually

MIB = 2**20
HEADROOM_BYTES = 512 * MIB


@contextmanager
def capped_server(data_dir, config=CONFIG, headroom_bytes=HEADROOM_BYTES):
    """Fails if any process died or logged a traceback, as one does that runs out of memory."""
    if not psutil.LINUX:
        pytest.skip("only Linux can limit a running process")
    server = Server(data_dir, api_key=KEY)
    server.env["PYTHONPATH"] = str(Path(__file__).with_name("hook"))
    with server:
        server.apply(config)
        settle(server)
        processes = [psutil.Process(server.pid), *children(server, "worker"), *children(server, "consumer")]
        for process in processes:
            # Libraries reserve address space that they never touch, so the cap starts from what is reserved.
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + headroom_bytes,) * 2)
        yield server
        assert "Traceback" not in server.log, server.log[-4000:]
        assert len(processes) == 3 and {*psutil.Process(server.pid).children()} == {*processes[1:]}


def settle(server, timeout_s=120):
    """Wait until the results hold all that has been acknowledged."""
    since_ms = now_ms()
    eventually(lambda: is_whole(server, since_ms), timeout_s=timeout_s, interval_s=0.2)


def send(server, path, **body):
    return server.client.post(path, content=json.dumps(body)).raise_for_status()


def results(server, experiment, **query):
    return server.admin.get(f"/v1/experiments/{experiment}/results", params=query).raise_for_status()
