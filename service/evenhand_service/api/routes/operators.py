"""Health probes, the Prometheus endpoint and the node's status."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric

from evenhand_service.api import prometheus
from evenhand_service.api.dependencies import ANYONE, VIEWER, Worker, headers_of
from evenhand_service.api.schemas import NodeStatus, Probe
from evenhand_service.api.worker_state import WorkerState
from evenhand_service.pipeline.kafka.durability import WEAKNESSES
from evenhand_service.results.overview import result_gauges
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.archive_status import is_maintained, read_archive_status
from evenhand_service.state.stores import StoreUnavailable

router = APIRouter(tags=["Operations"])


@router.get("/healthz", dependencies=[ANYONE])
async def alive() -> Probe:
    """The worker answers."""
    return Probe(status="alive")


@router.get("/readyz", dependencies=[ANYONE])
async def ready(worker: Worker) -> Probe:
    """The worker has a config. Redis and Kafka may be down, since it serves without them."""
    worker.current.require()
    return Probe(status="ready")


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[ANYONE])
async def scrape(worker: Worker, request: Request) -> Response:
    """All of this node's workers. Where there is an API key, per-arm results need a viewer's token."""
    worker.update_gauges()
    collector = _Collector(worker, await worker.access.may_scrape_results(headers_of(request)))
    return Response(await run_in_threadpool(generate_latest, collector), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status", dependencies=[VIEWER])
def get_status(worker: Worker) -> NodeStatus:
    """This node's config and backlog, and how far the consumers have got."""
    status = NodeStatus(
        mode="cluster" if worker.settings.cluster else "embedded",
        workers=prometheus.worker_statuses(worker.counters),
        journal_backlog_bytes=worker.journal.backlog_bytes,
        journal_quota_bytes=worker.settings.journal_quota_bytes,
    )
    try:
        status.consumers = worker.results.completeness(now_ms())
    except StoreUnavailable as error:
        status.store_error = str(error)
    return status


@dataclass
class _Collector:
    worker: WorkerState
    with_results: bool

    def collect(self) -> Iterator[Metric]:
        worker = self.worker
        yield from prometheus.node_metrics(worker.counters, worker.settings.journal_quota_bytes)
        snapshot = worker.current.snapshot if self.with_results else None
        if snapshot:
            yield prometheus.halt_times(snapshot.version)
        # The node's own series matter most when the store is down.
        with suppress(StoreUnavailable):
            yield from prometheus.consumer_metrics(coverage := worker.results.completeness(now_ms()))
            if weaknesses := worker.store.note(*WEAKNESSES):
                yield prometheus.topic_weaknesses(int(weaknesses))
            if archive := read_archive_status(worker.store):
                yield from prometheus.archive_metrics(archive, is_maintained(worker.store, now_ms()))
            if snapshot:
                yield from prometheus.result_metrics(result_gauges(worker.store, snapshot.version, coverage))
