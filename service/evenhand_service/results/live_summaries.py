"""A phase's live summary: the sum of the documents that the consumers have published for each partition."""

from collections.abc import Collection
from typing import NamedTuple

import orjson

from evenhand.versions.model import Phase
from evenhand_analysis.aggregates.summary import Summary
from evenhand_service.state import summary_documents
from evenhand_service.state.partition_status import DOCUMENT, Status
from evenhand_service.state.stores import Store

Published = list[dict[str, bytes]]
"""Each partition's status, and its documents on one phase."""


class LiveSummary(NamedTuple):
    summary: Summary
    statuses: list[Status | None]
    """None for a partition that has no documents on the phase."""
    lacking: set[str]
    """The measures that some partition has yet to compute. Their sums must not be read."""


def read_published(store: Store, partitions: int, phase: Phase) -> Published:
    return store.documents(partitions, [DOCUMENT, *_names(phase)])


def statuses_in(published: Published) -> list[Status | None]:
    return [Status.model_validate_json(own[DOCUMENT]) if DOCUMENT in own else None for own in published]


def add_up(published: Published, phase: Phase, keys: Collection[str]) -> LiveSummary:
    summary, statuses, lacking = Summary(), list[Status | None](), set[str]()
    for own, status in zip(published, statuses_in(published), strict=True):
        loaded = [_load(own[name], keys) if name in own else None for name in _names(phase)]
        if status is None or None in loaded:
            statuses.append(None)
            continue
        statuses.append(_as_configured(status, phase))
        for part, absent in filter(None, loaded):
            summary, lacking = summary + part, lacking | absent
    return LiveSummary(summary, statuses, lacking)


def _load(document: bytes, keys: Collection[str]) -> tuple[Summary, set[str]] | None:
    """With the keys that it lacks. None if another release wrote it."""
    if summary := summary_documents.load(document, keys):
        return summary, set()
    if summary := summary_documents.load(document, ()):
        return summary, set(keys).difference(orjson.loads(document)["metrics"])
    return None


def _names(phase: Phase) -> list[str]:
    return [summary_documents.counts_name(phase), summary_documents.quantiles_name(phase)]


def _as_configured(found: Status, phase: Phase) -> Status:
    """A summary is current only up to the first change of the phase, or its end, that it has not applied."""
    missed_ms = [change.time_ms for change in phase.changes if change.version > found.version]
    if found.as_of_ms is None or not missed_ms:
        return found
    return found.model_copy(update={"as_of_ms": min(found.as_of_ms, *missed_ms)})
