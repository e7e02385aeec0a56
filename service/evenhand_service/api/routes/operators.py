"""Probes, Prometheus and status."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric

from evenhand_service.api.dependencies import ADMIN, Service, headers_of
from evenhand_service.api.prometheus import (
    consumer_metrics,
    halt_times,
    node_metrics,
    result_metrics,
    topic_weaknesses,
    worker_statuses,
)
from evenhand_service.api.schemas import NodeStatus, Probe
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.pipeline.kafka.durability import WEAKNESSES
from evenhand_service.results.overview import result_gauges
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import StoreUnavailable

router = APIRouter(tags=["Operations"])


@router.get("/healthz")
async def alive() -> Probe:
    """The worker answers."""
    return Probe(status="alive")


@router.get("/readyz")
async def ready(runtime: Service) -> Probe:
    """The worker has a config. Redis and Kafka may be down, since it serves without them."""
    runtime.live.require()
    return Probe(status="ready")


@router.get("/metrics", response_class=PlainTextResponse)
async def scrape(runtime: Service, request: Request) -> Response:
    """All of this node's workers. Where there is an API key, per-arm results need the admin token."""
    runtime.update_gauges()
    collector = _Collector(runtime, runtime.access.may_scrape_results(headers_of(request)))
    return Response(await run_in_threadpool(generate_latest, collector), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status", dependencies=[ADMIN])
def get_status(runtime: Service) -> NodeStatus:
    """This node's config and backlog, and how far the consumers have got."""
    status = NodeStatus(
        mode="cluster" if runtime.settings.cluster else "embedded",
        workers=worker_statuses(runtime.counters),
        journal_backlog_bytes=runtime.journal.backlog_bytes,
        journal_quota_bytes=runtime.settings.journal_quota_bytes,
    )
    try:
        status.consumers = runtime.results.coverage(now_ms())
    except StoreUnavailable as error:
        status.store_error = str(error)
    return status


@dataclass
class _Collector:
    runtime: WorkerState
    with_results: bool

    def collect(self) -> Iterator[Metric]:
        runtime = self.runtime
        yield from node_metrics(runtime.counters, runtime.settings.journal_quota_bytes)
        snapshot = runtime.live.snapshot if self.with_results else None
        if snapshot:
            yield halt_times(snapshot.version)
        # The node's own series matter most when the store is down.
        with suppress(StoreUnavailable):
            yield from consumer_metrics(coverage := runtime.results.coverage(now_ms()))
            if weaknesses := runtime.store.note(*WEAKNESSES):
                yield topic_weaknesses(int(weaknesses))
            if snapshot:
                yield from result_metrics(result_gauges(runtime.store, snapshot.version, coverage))
