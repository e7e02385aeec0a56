"""A real worker in a thread of the test process, where tests can see its journal, and raw HTTP to it."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import parse_headers

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from evenhand_service.api import counters
from evenhand_service.api.fast_path import FastPath
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.pipeline.journal import frames
from evenhand_service.pipeline.journal.paths import segments
from evenhand_service.runtime.settings import Settings
from evenhand_service.serving.app import create_app
from evenhand_service.serving.worker import UVICORN_OPTIONS
from tests.support.waiting import eventually

KEY, TOKEN = "the-api-key", "the-admin-token"
CONFIG = """
dimensions: [country, premium]
metrics:
  revenue: {sum: purchase}
layers:
  ranking:
    defaults: {model: gbdt, depth: 3}
    experiments:
      two-tower:
        traffic: 1
        arms: [{name: control}, {name: treatment, params: {model: tower}}]
        overrides: {qa-1: treatment}
  layout:
    unit_type: device
    defaults: {columns: 2}
    experiments:
      grid:
        traffic: 1
        arms: [{name: narrow}, {name: wide, params: {columns: 4}}]
        targeting: {country: DE}
"""


class Worker:
    def __init__(self, runtime, server, port):
        self.runtime, self.server, self.port = runtime, server, port
        self.anonymous, self.client, self.admin = (
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers=bearer(secret),
                timeout=30,
                trust_env=False,
                verify=False,
            )
            for secret in (None, KEY, TOKEN)
        )
        self._read = {}

    def new_records(self):
        """What the journal has gained since the last call, with each record's hash."""
        found = []
        for path in segments(self.runtime.journal.directory):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                decoded = frames.decode(file.read())
            self._read[path] = self._read.get(path, 0) + decoded.used_bytes
            for frame in decoded.frames:
                for line, unit_hash in zip(
                    frame.text.split(b"\n"), memoryview(frame.hashes).cast("I"), strict=True
                ):
                    record = json.loads(line) | {"hash": unit_hash}
                    found.append({k: v for k, v in record.items() if k not in ("format", "source", "seq")})
        return found

    def post_events(self, *events):
        return self.client.post("/v1/events", json={"events": list(events)})

    @contextmanager
    def connect(self):
        with (
            socket.create_connection(("127.0.0.1", self.port), timeout=30) as sock,
            sock.makefile("rb") as stream,
        ):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield sock, stream


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"} if secret else {}


@contextmanager
def running_worker(data_dir, *, config=CONFIG, http=FastPath, options=None, **settings):
    data_dir.mkdir(exist_ok=True)
    settings = Settings(data_dir=data_dir, **{"api_key": KEY, "admin_token": TOKEN} | settings)
    with counters.allocate(data_dir, 1) as shared, socket.create_server(("127.0.0.1", 0)) as listener:
        runtime = WorkerState(settings, counters.Counters(shared.fileno()))
        options = UVICORN_OPTIONS | {"timeout_graceful_shutdown": 20} | (options or {})
        server = uvicorn.Server(uvicorn.Config(create_app(runtime), http=http, **options))
        worker = Worker(runtime, server, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started, interval_s=0.005)
            if config:
                worker.admin.put("/v1/config", content=config).raise_for_status()
            yield worker
        finally:
            for client in (worker.anonymous, worker.client, worker.admin):
                client.close()
            server.should_exit = True
            thread.join()


def raw_request(path, body, *extra, method="POST", key=KEY):
    lines = [f"{method} {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *extra]
    lines += [f"Authorization: Bearer {key}"] if key else []
    return "\r\n".join([*lines, "", ""]).encode() + body


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


def read_reply(stream):
    """The next final reply, or None if the server has closed the connection."""
    while line := stream.readline():
        status, headers = int(line.split()[1]), {k.lower(): v for k, v in parse_headers(stream).items()}
        if status != 100:
            return Reply(status, headers, stream.read(int(headers.get("content-length", 0))))
    return None


def scrape(client):
    """Each sample's value, by its name and then its label values in the order of their names."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def problem(reply, status):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), (
        reply.text
    )
    details = reply.json()
    assert details["status"] == status
    assert details["title"] and details["code"] and details["detail"]
    return details
