"""Prometheus metrics: a node's counters, the consumers' progress and the experiments' results."""

import time
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from evenhand.versions.model import Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.render.prometheus import Gauge
from evenhand_service.api import counters as cells
from evenhand_service.api.counters import Counters
from evenhand_service.api.schemas import WorkerStatus
from evenhand_service.state.archive_status import ArchiveStatus

_COUNTERS = {
    "assignments": (cells.ASSIGNMENTS, "Assign requests answered, counting each in a batch."),
    "interleaved_pages": (cells.PAGES, "Interleave requests answered, merged or not."),
    "fast_path_requests": (cells.FAST_PATH_REQUESTS, "Requests answered on the fast path."),
    "events_accepted": (cells.EVENTS_ACCEPTED, "Events acknowledged."),
    "events_refused": (cells.EVENTS_REFUSED, "Events answered with 503 because the journal was full."),
    "events_dropped": (cells.EVENTS_DROPPED, "Events that callers say they lost."),
    "exposures_unlogged": (cells.EXPOSURES_UNLOGGED, "Exposures served while the journal was full."),
    "records_journalled": (cells.RECORDS_JOURNALLED, "Records written to the journal."),
    "records_shipped": (cells.RECORDS_SHIPPED, "Records acknowledged by Kafka."),
}


def node_metrics(counters: Counters, journal_quota_bytes: int) -> Iterator[Metric]:
    yield from _requests(counters)
    for name, (cell, description) in _COUNTERS.items():
        yield CounterMetricFamily(f"evenhand_{name}", description, counters.total(cell))
    restarts = CounterMetricFamily("evenhand_process_restarts", "Processes that died.", labels=["role"])
    restarts.add_metric(["worker"], counters.total(cells.WORKER_RESTARTS))
    restarts.add_metric(["consumer"], counters.total(cells.CONSUMER_RESTARTS))
    yield restarts
    yield from _workers(counters)
    yield GaugeMetricFamily("evenhand_journal_quota_bytes", "The journal's quota.", journal_quota_bytes)


def consumer_metrics(consumers: Completeness) -> Iterator[Metric]:
    yield GaugeMetricFamily("evenhand_consumer_lag_events", "Events on their way.", consumers.lag_events)
    yield GaugeMetricFamily(
        "evenhand_lost_events", "Events that can never be counted.", consumers.lost_events
    )
    missing = len(consumers.missing_partitions)
    yield GaugeMetricFamily("evenhand_missing_partitions", "Partitions with no summary.", missing)
    if consumers.as_of_ms is not None:
        age_s = max(0.0, time.time() - consumers.as_of_ms / 1000)
        yield GaugeMetricFamily("evenhand_results_age_seconds", "The stalest partition's age.", age_s)


def archive_metrics(status: ArchiveStatus, maintained: bool) -> Iterator[Metric]:
    gauges = {
        "events": (status.events, "Events in the compacted files."),
        "bytes": (status.size_bytes, "The size of the compacted files."),
        "uncompacted_bytes": (status.uncompacted_bytes, "The size of the inbox."),
        "damaged_files": (len(status.damaged_files), "Files that are missing or fail their checksum."),
        "maintained": (maintained and not status.errors, "1 while maintenance is running without errors."),
    }
    for name, (value, description) in gauges.items():
        yield GaugeMetricFamily(f"evenhand_archive_{name}", description, value)


def topic_weaknesses(count: int) -> Metric:
    description = "Settings by which the topic can lose acknowledged events."
    return GaugeMetricFamily("evenhand_topic_weaknesses", description, count)


def halt_times(version: Version) -> Metric:
    """Reads only the config, so an outage of the store or Prometheus cannot make an old halt look new."""
    times = GaugeMetricFamily(
        "evenhand_experiment_halted_timestamp_seconds",
        "When the experiment's latest phase was halted; 0 if it was not.",
        labels=["experiment", "phase"],
    )
    for entry in version.config.entries():
        if phase := version.phase(entry.name):
            halted_ms = phase.ended_ms if phase.status == "halted" else None
            times.add_metric([phase.experiment, str(phase.phase)], (halted_ms or 0) / 1000)
    return times


def result_metrics(gauges: Iterable[Gauge]) -> Iterable[Metric]:
    families: dict[str, Metric] = {}
    for gauge in gauges:
        if gauge.name not in families:
            families[gauge.name] = GaugeMetricFamily(gauge.name, gauge.help)
        families[gauge.name].add_sample(gauge.name, gauge.labels, gauge.value)
    return families.values()


def _requests(counters: Counters) -> Iterator[Metric]:
    requests = CounterMetricFamily("evenhand_http_requests", "Requests answered.", labels=["route", "status"])
    durations = HistogramMetricFamily(
        "evenhand_http_request_duration_seconds", "Time from a request to its reply.", labels=["route"]
    )
    bounds = [*map(str, cells.BOUNDS_S), "+Inf"]
    for route, block in cells.BLOCKS.items():
        for hundreds in range(2, 6):
            requests.add_metric([route, f"{hundreds}xx"], counters.total(block + hundreds))
        counts = accumulate(counters.total(block + cells.FIRST_BUCKET + n) for n in range(len(bounds)))
        buckets = list(zip(bounds, counts, strict=True))
        durations.add_metric([route], buckets, counters.total(block + cells.SECONDS))
    yield from (requests, durations)


def _workers(counters: Counters) -> Iterator[Metric]:
    version, age, backlog = (
        GaugeMetricFamily(f"evenhand_{name}", description, labels=["worker"])
        for name, description in (
            ("config_version", "The config version being served; 0 before the first."),
            ("config_age_seconds", "Time since the store last confirmed that version as the newest."),
            ("journal_backlog_bytes", "What the whole node's journal holds, as this worker measured it."),
        )
    )
    for status in worker_statuses(counters):
        labels = [str(status.worker)]
        version.add_metric(labels, status.config_version)
        age.add_metric(labels, status.config_age_s)
        backlog.add_metric(labels, counters.rows[status.worker][cells.JOURNAL_BACKLOG_BYTES])
    yield from (version, age, backlog)


def worker_statuses(counters: Counters) -> list[WorkerStatus]:
    """Lists the workers that have started. The age is computed here, so a frozen worker's keeps rising."""
    return [
        WorkerStatus(
            worker=worker,
            config_version=int(row[cells.CONFIG_VERSION]),
            config_age_s=max(0.0, time.time() - row[cells.CONFIG_CONFIRMED_AT_S]),
        )
        for worker, row in enumerate(counters.rows)
        if row[cells.CONFIG_CONFIRMED_AT_S]
    ]
