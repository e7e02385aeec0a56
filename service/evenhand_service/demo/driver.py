"""Sends the simulated recommender's traffic to a server over HTTP, and waits for the reports."""

import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import httpx
import orjson
from rich.progress import Progress

from evenhand.durations import DAY_MS
from evenhand_analysis.formatting import instant
from evenhand_analysis.report.model import Report
from evenhand_service.demo.simulation import FADING, TRUTH, Visits, fading_events, two_periods
from evenhand_service.runtime.clock import now_ms

_BATCH = 2_000
_TIMEOUT_S = 120
_HISTORY_AGE_MS = 3 * DAY_MS


class Driver:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def run(self, progress: Progress) -> list[Report]:
        """Each experiment's report, once it has counted all the traffic."""
        before, during = two_periods()
        history = progress.add_task("History, three days ago", total=len(before))
        live = progress.add_task("Three experiments, now", total=len(during))
        past, names = list(fading_events(now_ms())), [*TRUTH, FADING]
        week = progress.add_task("A fourth, over six days", total=len(past))
        counting = progress.add_task("Counting", total=len(names))
        self._call("PUT", "/v1/config", b"layers: {ranking: {defaults: {model: gbdt}}}")
        for visits in before.batches(_BATCH):
            self._serve(visits, {"time": now_ms() - _HISTORY_AGE_MS})
            progress.advance(history, len(visits))
        self._call("PUT", "/v1/config", (files(__package__) / "experiments.yaml").read_bytes())
        for visits in during.batches(_BATCH):
            self._serve(visits, {})
            progress.advance(live, len(visits))
        for start in range(0, len(past), _BATCH):
            events = past[start : start + _BATCH]
            self._call("POST", "/v1/events", orjson.dumps({"events": events}))
            progress.advance(week, len(events))
        sent_ms = now_ms()
        for name in names:
            _wait_until(partial(self._is_settled, name, sent_ms))
            progress.advance(counting)
        return [self._report(name) for name in names]

    def _serve(self, visits: Visits, when: dict[str, int]) -> None:
        requests = [request | when for request in visits.requests()]
        answers = self._call("POST", "/v1/assign/batch", orjson.dumps({"requests": requests}))["results"]
        models = [answer["layers"]["ranking"]["params"]["model"] for answer in answers]
        events = [event | when for event in visits.outcomes(models)]
        self._call("POST", "/v1/events", orjson.dumps({"events": events}))

    def _is_settled(self, name: str, sent_ms: int) -> bool:
        report = self._report(name)
        times = [report.as_of, report.trend and report.trend.as_of, report.exploratory_as_of or report.as_of]
        counted = report.complete and not report.pending and all(t and t > instant(sent_ms) for t in times)
        # If the report calls for a halt, wait until the monitor has made it.
        return counted and not (report.halts and report.status == "running")

    def _report(self, name: str) -> Report:
        return Report.model_validate(self._call("GET", f"/v1/experiments/{name}/results"))

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        return orjson.loads(self._client.request(method, path, content=body).raise_for_status().content)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server has not caught up in {_TIMEOUT_S} s")
        time.sleep(0.1)
