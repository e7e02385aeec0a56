"""The logic that the blocking and asyncio clients share: everything except waiting for the server."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

import orjson

from evenhand.client import clock_offset, encoding
from evenhand.client.assignment import Assignment, Interleaved, LayerAssignment
from evenhand.client.http import Endpoint, Reply
from evenhand.client.process_state import EXIT_TIMEOUT_S, OPEN, Options, Threads
from evenhand.errors import InvalidMessage, NotFound, Unavailable
from evenhand.pages import serve_page, unmerged
from evenhand.protocol.interleave_request import INTERLEAVE_REQUEST, InterleaveRequest
from evenhand.protocol.messages import EVENT, Arrival, AssignRequest, epoch_ms
from evenhand.versions.model import EMPTY_VERSION

T = TypeVar("T")
Id = str | int

_EARLIEST_MS = 10**11
"""A smaller time is a mistake, such as seconds in place of milliseconds, and not an old event."""
_NO_CONFIG = "there is no config: none has arrived yet, or the client is closed"


@dataclass(frozen=True)
class Stats:
    """The client's counters in this process."""

    queued: int
    sent: int
    dropped: int
    fallbacks: int
    config_version: int | None
    """The version of the config snapshot, in local mode."""
    config_age_s: float | None
    """The time since the server last confirmed that snapshot."""


@dataclass(slots=True)
class PendingRequest(Generic[T]):
    """A request in flight. The server logs no exposure for it, so it is safe to abandon."""

    future: Future[Reply | Unavailable]
    read: Callable[[Any], T]
    fall_back: Callable[[object], T]

    def result(self, outcome: Reply | Unavailable | None) -> T:
        """Reads the reply, or falls back. An `outcome` of None means that the deadline expired."""
        if outcome is None:
            return self.fall_back("no answer came within deadline_s")
        if isinstance(outcome, Unavailable):
            return self.fall_back(outcome)
        if outcome.status != 200:
            return self.fall_back(outcome.error())
        try:
            return self.read(orjson.loads(outcome.body))
        except (ValueError, LookupError, TypeError, AttributeError):
            return self.fall_back("the answer is not Evenhand's: check the url")


class Core:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        defaults: Mapping[str, Any] | None = None,
        local: bool = False,
        deadline_s: float = 0.05,
        poll_interval_s: float = 1.0,
        flush_interval_s: float = 0.5,
        max_queue_bytes: int = 64 * 2**20,
    ) -> None:
        """Create one client for the life of the process. This does not wait for the server.

        `api_key` is `EVENHAND_API_KEY` unless given. `defaults` are served when Evenhand cannot decide,
        and for any parameter that it does not set. With `local`, decisions are made in this process.
        """
        endpoint = Endpoint(url, api_key or os.environ.get("EVENHAND_API_KEY"))
        self._options = Options(
            endpoint, local, deadline_s, poll_interval_s, flush_interval_s, max_queue_bytes
        )
        self._defaults = dict(defaults or {})
        self._by_process: dict[int, Threads] = {}
        self._latest: Threads | None = None
        self._closed = False
        self._threads()
        OPEN[self._threads] = self._close

    def track(
        self,
        type: str,
        unit: Id | None = None,
        *,
        units: Mapping[str, Id] | None = None,
        value: float | None = None,
        id: Id | None = None,
        time: datetime | int | None = None,
        request: Id | None = None,
        item: Id | None = None,
        propensity: float | None = None,
        properties: Mapping[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Queue an event, without waiting. An invalid one counts as dropped, and raises `InvalidMessage`.

        One that is merely too old is dropped without raising, as if the server had refused it.
        """
        threads = self._threads()
        event_queue, now_ms = threads.event_queue, clock_offset.now_ms()
        event = encoding.optional(
            unit=unit, units=units, value=value, request=request, item=item, propensity=propensity
        )
        event["type"] = type
        event["id"] = event_queue.new_id() if id is None else id
        event["time"] = now_ms if time is None else time
        if properties is not None:
            event["properties"] = properties
        if attributes is not None:
            event["attributes"] = attributes
        try:
            body = encoding.encode(event)
            parsed = EVENT.parse(body, Arrival(now_ms, EMPTY_VERSION))
        except InvalidMessage as invalid:
            event_queue.drop(invalid)
            if _is_only_too_old(event, now_ms):
                return
            raise
        if attributes and threads.poller:
            snapshot = threads.poller.snapshot
            dimensions = snapshot.version.config.dimensions if snapshot else ()
            body = encoding.encode(
                event | {"attributes": encoding.declared(dimensions, parsed["attributes"])}
            )
        event_queue.offer(encoding.compact(body))

    def expose(self, answer: Assignment | Interleaved) -> None:
        """Logs a result of `expose=False`, with the time of its decision. Duplicates count once."""
        if answer.exposure is not None:
            self._threads().event_queue.offer(answer.exposure)

    @property
    def stats(self) -> Stats:
        threads = self._threads()
        event_queue, poller = threads.event_queue, threads.poller
        snapshot, confirmed_at = (poller.snapshot, poller.confirmed_at) if poller else (None, None)
        return Stats(
            queued=len(event_queue),
            sent=event_queue.sent,
            dropped=event_queue.dropped.count,
            fallbacks=threads.fallbacks.count,
            config_version=snapshot.version.version if snapshot else None,
            config_age_s=None if confirmed_at is None else monotonic() - confirmed_at,
        )

    def _assign(
        self, request: AssignRequest, layers: Sequence[str] | None, expose: bool
    ) -> Assignment | PendingRequest[Assignment]:
        if layers is not None:
            layers = encoding.layer_names(layers)
        threads = self._threads()
        id = request.get("id") or threads.event_queue.new_id()
        if threads.poller is None:
            return self._assign_remotely(threads, request, id, layers, expose)
        if (snapshot := threads.poller.snapshot) is None or self._closed:
            return self._fall_back(id, _NO_CONFIG)
        attributes, version = request.get("attributes", {}), snapshot.version
        try:
            decisions = snapshot.decide(request["units"], attributes, layers, id)
        except NotFound as error:
            return self._fall_back(id, error)
        logged = encoding.declared(version.config.dimensions, attributes)
        params, labels = self._defaults.copy(), []
        for decision in decisions:
            params |= decision.params
            if decision.label:
                labels.append(decision.label)
        drawn = {x.label: x.propensity for x in decisions if x.propensity} if snapshot.bandits else None
        exposure = encoding.exposure(request, id, logged, labels, drawn)
        if expose:
            threads.event_queue.offer(exposure)
        return Assignment(params, decisions, version.version, exposure, None, id)

    def _assign_remotely(
        self, threads: Threads, request: AssignRequest, id: str, layers: Sequence[str] | None, expose: bool
    ) -> PendingRequest[Assignment]:
        def read(reply: Any) -> Assignment:
            answers = {name: LayerAssignment.of(answer) for name, answer in reply["layers"].items()}
            assigned = (each for each in answers.values() if each.reason == "assigned")
            labels = {f"{each.experiment}:{each.phase}:{each.arm}": each.propensity for each in assigned}
            drawn = {label: propensity for label, propensity in labels.items() if propensity}
            # Only the server knows which attributes are dimensions.
            exposure = encoding.exposure(request, id, request.get("attributes", {}), list(labels), drawn)
            params = {name: value for each in answers.values() for name, value in each.params.items()}
            if expose:
                threads.event_queue.offer(exposure)
            return Assignment(self._defaults | params, answers, reply["config_version"], exposure, id=id)

        body = encoding.optional(**request, expose=False, layers=layers) | {"id": id}
        body.pop("properties", None)
        future = threads.request_pool.post("/v1/assign", encoding.encode(body))
        return PendingRequest(future, read, partial(self._fall_back, id))

    def _fall_back(self, id: str, reason: object) -> Assignment:
        self._threads().fallbacks.add(reason)
        return Assignment(self._defaults, {}, fallback=str(reason), id=id)

    def _interleave(self, message: dict[str, Any], expose: bool) -> Interleaved | PendingRequest[Interleaved]:
        body, now_ms = encoding.encode(message | {"expose": False}), clock_offset.now_ms()
        request = INTERLEAVE_REQUEST.parse(body, Arrival(now_ms, EMPTY_VERSION))
        threads = self._threads()

        def finish(items: list[Any], arms: list[str | None], reason: str, event: Any) -> Interleaved:
            # The exposure uses this process's clock, because the page's clicks will.
            exposure = encoding.compact(encoding.encode(event | {"time": now_ms})) if event else None
            page = Interleaved(encoding.as_given(items, message["rankings"], request), arms, reason, exposure)
            if expose:
                self.expose(page)
            return page

        def read(reply: Any) -> Interleaved:
            items, arms = ([each[field] for each in reply["items"]] for field in ("item", "arm"))
            return finish(items, arms, reply["reason"], reply["exposure"])

        def fall_back(reason: object) -> Interleaved:
            threads.fallbacks.add(reason)
            items = encoding.as_given(_first_ranking(request), message["rankings"], request)
            return Interleaved(items, [None] * len(items), None, fallback=str(reason))

        if threads.poller is None:
            return PendingRequest(threads.request_pool.post("/v1/interleave", body), read, fall_back)
        if (snapshot := threads.poller.snapshot) is None or self._closed:
            return fall_back(_NO_CONFIG)
        try:
            served = serve_page(snapshot, request, now_ms)
        except InvalidMessage as error:
            return fall_back(error)
        return finish(served.page.items, served.page.arms, served.reason, served.exposure)

    def _wait_until_ready(self, timeout_s: float) -> bool:
        poller = self._threads().poller
        return poller is None or poller.ready.wait(timeout_s)

    def _close(self, timeout_s: float = EXIT_TIMEOUT_S) -> None:
        self._threads().close(timeout_s)
        self._closed = True
        OPEN.pop(self._threads, None)

    def _threads(self) -> Threads:
        """This process's threads. It checks the pid, because a C server can fork without Python's hooks."""
        if (threads := self._by_process.get(os.getpid())) is None:
            new = Threads(self._options, self._latest)
            threads = self._latest = self._by_process.setdefault(os.getpid(), new)
            self._by_process = {os.getpid(): threads}  # an ancestor's pid can be reused
            if self._closed:
                threads.close(0)
            elif threads is new:
                threads.start()
        return threads


def _is_only_too_old(event: dict[str, Any], now_ms: int) -> bool:
    with suppress(ValueError, OverflowError):
        body = encoding.encode(event)
        time_ms = int(epoch_ms(orjson.loads(body)["time"]))
        EVENT.parse(body, Arrival(time_ms, EMPTY_VERSION))
        return _EARLIEST_MS <= time_ms < now_ms
    return False


def _first_ranking(request: InterleaveRequest) -> list[Any]:
    rankings = request["rankings"]
    k = request.get("k") or max(map(len, rankings.values()), default=0)
    return unmerged(next(iter(rankings.values()), []), k, request.get("offset", 0)).items
