"""Sends generated records to a server over HTTP, and remembers exactly what it acknowledged."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from evenhand_service.runtime.clock import now_ms
from loadtest.bench.heavy.events import Generator, Records
from loadtest.bench.rig import WrongAnswer

RATE = 2_300
"""Records a second, which is 200 million a day."""
TICK_S = 0.1
BATCH = 5_000
_FIELDS = ["type", "unit", "time", "value", "id", "request"]


class Traffic:
    def __init__(self, client: httpx.Client, generator: Generator, counts: np.ndarray) -> None:
        self._client, self._generator = client, generator
        self.counts = counts
        """By unit, the records that the server holds, apart from repeats."""
        self.sent = 0
        self._log: list[Records] = []
        self._silenced = np.zeros(len(counts), bool)
        self._until_ms = generator.end_ms
        self.paused = threading.Lock()
        """While it is held, no request is in flight. What falls due meanwhile is sent afterwards."""

    @contextmanager
    def flowing(self) -> Iterator[None]:
        """Each request carries what has fallen due since the last, so a slow server gets no less."""
        done, errors = threading.Event(), list[Exception]()
        self._until_ms = max(self._until_ms, now_ms())

        def flow() -> None:
            try:
                while not done.wait(TICK_S - time.monotonic() % TICK_S):
                    with self.paused:
                        while (due_ms := min(now_ms() - self._until_ms, 1000 * BATCH // RATE)) > 10:
                            self._send_next(due_ms, RATE * due_ms / 1000)
                            if due_ms < 1000 * BATCH // RATE:
                                break
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=flow)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            if errors:
                raise WrongAnswer(f"the traffic stopped: {errors[0]!r}") from errors[0]

    def burst(self, records: int) -> int:
        """Sends about this many at full speed, and returns the exact number."""
        before = self.sent
        for _ in range(max(1, records // BATCH)):
            self._until_ms = max(self._until_ms, now_ms())
            self._send_next(1, BATCH)
        return self.sent - before

    def forget(self, units: np.ndarray) -> int:
        """These units send no more, and no longer count. Returns the records that they had."""
        with self.paused:
            had = int(self.counts[units].sum())
            self._silenced[units], self.counts[units] = True, 0
        return had

    def write(self, path: Path) -> Path:
        """All that was sent, as an inbox file has it."""
        records = Records(*map(np.concatenate, zip(*self._log, strict=True)))
        pq.write_table(self._table(records), path)
        return path

    def _send_next(self, period_ms: int, count: float) -> None:
        records = self._generator.records(self._until_ms, self._until_ms + period_ms, count)
        records = records.take(~self._silenced[records.unit])
        self._until_ms += period_ms
        table = self._table(records)
        table = table.set_column(table.schema.get_field_index("time"), "time", pa.array(records.time_ms))
        requests = _rows(table.filter(records.type == 0), ["unit", "time", "id", "dimensions"])
        for request in requests:
            request["attributes"] = dict(each.split("=") for each in request.pop("dimensions"))
        events = _rows(table.filter(records.type != 0), _FIELDS)
        if requests and self._post("/v1/assign/batch", requests=requests).count(b"config_") != len(requests):
            raise WrongAnswer(f"a batch of {len(requests)} requests got another number of answers")
        if events and orjson.loads(self._post("/v1/events", events=events)) != {"accepted": len(events)}:
            raise WrongAnswer(f"a batch of {len(events)} events was not accepted whole")
        records.count_into(self.counts)
        self._log.append(records)
        self.sent += len(records.unit)

    def _table(self, records: Records) -> pa.Table:
        return self._generator.table(records, "live", np.arange(len(records.unit)))

    def _post(self, path: str, **body: object) -> bytes:
        reply = self._client.post(path, content=orjson.dumps(body))
        if not reply.is_success:
            raise WrongAnswer(f"{path} answered {reply.status_code}: {reply.text[:500]}")
        return reply.content


def _rows(table: pa.Table, names: list[str]) -> list[dict[str, Any]]:
    rows = table.select(names).to_pylist()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]
