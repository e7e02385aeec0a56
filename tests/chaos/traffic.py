"""Clients that keep a record of all they send, and of what came back."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException

import orjson
import pyarrow as pa

from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.runtime.clock import now_ms

CLIENTS = 6
UNITS = 100_000
EVENT_TYPES = ("click", "click", "latency", "purchase")
TIMEOUT_S = 60
REQUESTS_A_CONNECTION = 20


class Record:
    """Events, in the archive's columns."""

    def __init__(self):
        self.count = 0
        self.added_at = time.monotonic()
        self._rows, self._batches = [], []
        self._lock = threading.Lock()

    def add(self, rows):
        with self._lock:
            self.count += len(rows)
            self.added_at = time.monotonic()
            self._rows += rows
            if len(self._rows) > 10_000:
                self._pack()

    def table(self):
        self._pack()
        return pa.Table.from_batches(self._batches)

    def _pack(self):
        self._batches.append(pa.RecordBatch.from_struct_array(pa.array(self._rows, pa.struct(SCHEMA))))
        self._rows = []


class Traffic:
    """Runs within `with`, at up to `rate` events a second. An exposure is an event too."""

    def __init__(self, nodes, seed, rate, *, repeated=0.03, units=UNITS):
        self.nodes, self.rate, self.repeated, self.units = nodes, rate, repeated, units
        self.acknowledged = Record()
        self.unanswered = Record()
        """Sent on a connection that then broke. The server may have taken these or not."""
        self.refused = Record()
        self.failures = []
        """Requests that failed although their node was not being attacked."""
        self.stopping = threading.Event()
        self._clients = [Client(self, number, random.Random(f"{seed}/{number}")) for number in range(CLIENTS)]

    def __enter__(self):
        self._pool = ThreadPoolExecutor(CLIENTS)
        self._running = [self._pool.submit(client.run) for client in self._clients]
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._pool.shutdown()
        for client in self._running:
            client.result()

    def progress_towards(self, events):
        """A function that goes from 0 now to 1 when this many have been acknowledged in all."""
        first = self.acknowledged.count

        def progress():
            assert time.monotonic() < self.acknowledged.added_at + 2 * TIMEOUT_S, "nothing is acknowledged"
            return 1 if first >= events else (self.acknowledged.count - first) / (events - first)

        return progress

    def wait_for(self, events):
        progress = self.progress_towards(events)
        while progress() < 1:
            time.sleep(0.05)


class Client:
    def __init__(self, traffic, number, rng):
        self._traffic, self._rng = traffic, rng
        self._ids = (f"{number}-{serial}" for serial in itertools.count())
        self._connection = None

    def run(self):
        due = time.monotonic()
        try:
            while not self._traffic.stopping.wait(max(0, due - time.monotonic())):
                # After a stall it catches up by a few seconds at most, so that the load stays bounded.
                due = max(due, time.monotonic() - 5) + self._visit() * CLIENTS / self._traffic.rate
        finally:
            self.disconnect()

    def _visit(self):
        """Assign some units, then send what they did. Returns how many events that made."""
        rng = self._rng
        size = rng.choice((1, 1, 1, 1, 10, 200))
        units = [f"u{number}" for number in rng.choices(range(self._traffic.units), k=size)]
        time_ms = now_ms()
        self._send("exposure", [{"unit": unit, "time": time_ms} for unit in units])
        count = rng.choice((1, 5 * size))
        kinds, actors = rng.choices(EVENT_TYPES, k=count), rng.choices(units, k=count)
        # Whole values, so that sums are exact in any order.
        events = [
            {"type": kind, "unit": unit, "time": time_ms, "value": rng.getrandbits(9)}
            for kind, unit in zip(kinds, actors, strict=True)
        ]
        self._send("event", events)
        return size + count

    def _send(self, kind, entries):
        """What has ids is sent until it is answered, and now and then once more."""
        if has_ids := self._rng.random() < 0.7:
            for entry, name in zip(entries, self._ids, strict=False):
                entry["id"] = name
        wanted = 2 if has_ids and self._rng.random() < self._traffic.repeated else 1
        while wanted and not self._traffic.stopping.is_set():
            record = self.attempt(kind, entries)
            if record is self._traffic.acknowledged:
                wanted -= 1
            elif record is self._traffic.refused or (record is self._traffic.unanswered and not has_ids):
                return
            else:
                time.sleep(0.05)

    def attempt(self, kind, entries):
        """Returns the record that the entries went into, or None if they never left."""
        traffic = self._traffic
        if kind == "event":
            path, body, rows = "/v1/events", {"events": entries}, entries
        else:
            single = len(entries) == 1
            path, body = ("/v1/assign", entries[0]) if single else ("/v1/assign/batch", {"requests": entries})
            rows = [entry | {"type": "exposure"} for entry in entries]
        record = None
        try:
            self._connect()
            record = traffic.unanswered
            self._connection.request("POST", path, orjson.dumps(body))
            response = self._connection.getresponse()
            reply = orjson.loads(response.read())
        except (OSError, HTTPException) as error:
            if self._node.calm_since(self._connected):
                traffic.failures.append(f"{path} on {self._node.data_dir.name}: {error!r}")
            self.disconnect()
        else:
            record = traffic.acknowledged if response.status < 300 else traffic.refused
            if record is traffic.acknowledged and kind == "exposure":
                for row, result in zip(rows, reply.get("results", [reply]), strict=True):
                    row["arms"] = _labels(result)
            elif record is traffic.refused and (kind, reply["code"]) != ("event", "journal_full"):
                traffic.failures.append(f"{path} on {self._node.data_dir.name}: {reply}")
            if response.will_close:
                self.disconnect()
        if record is not None:
            record.add(rows)
        return record

    def _connect(self):
        """Short-lived connections reach every worker, and keep the excuse for a broken one narrow."""
        if self._connection is None or not self._requests_left:
            self.disconnect()
            self._node = self._rng.choice(self._traffic.nodes)
            self._connected, self._requests_left = self._node.moment(), REQUESTS_A_CONNECTION
            self._connection = HTTPConnection("127.0.0.1", self._node.port, timeout=TIMEOUT_S)
            self._connection.connect()
        self._requests_left -= 1

    def disconnect(self):
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _labels(result):
    answers = result["layers"].values()
    return [f"{a['experiment']}:{a['phase']}:{a['arm']}" for a in answers if a["reason"] == "assigned"]
