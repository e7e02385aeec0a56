"""Reports, from the summaries that consumers have published."""

from collections.abc import Callable

from evenhand.config.metrics import Metric
from evenhand.errors import NotFound
from evenhand.formatting import show, suggest
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.aggregates.summary import Summary
from evenhand_analysis.aggregates.unit_variables import warm_key
from evenhand_analysis.report.build import build_report
from evenhand_analysis.report.model import Report
from evenhand_analysis.report.monitor_state import MonitorState
from evenhand_service.state import partition_status, summary_documents
from evenhand_service.state.loss_log import read_missing
from evenhand_service.state.stores import Store

MONITOR_STATE = "findings"
"""The kind of note that holds a phase's `MonitorState`."""


def find_phase(version: Version, experiment: str, number: int | None) -> Phase:
    """Raises `NotFound` with a message for the user."""
    if phase := version.phase(experiment, number):
        return phase
    if numbers := [phase.phase for phase in version.phases if phase.experiment == experiment]:
        raise NotFound(f"{experiment} has no phase {number}. It has {show(numbers)}.")
    if any(entry.name == experiment for entry in version.config.entries()):
        raise NotFound(f"{experiment} has never run, so it has no results. Give it `status: running`.")
    raise NotFound(f"No experiment is named {show(experiment)}. {suggest(experiment, version.latest_phases)}")


class Results:
    """Its methods read the store, so they block and may raise `StoreUnavailable`."""

    def __init__(self, store: Store, partitions: Callable[[], int]) -> None:
        self._store, self._partitions = store, partitions

    def report(
        self,
        version: Version,
        experiment: str,
        phase: int | None = None,
        by: str | None = None,
        *,
        now_ms: int,
    ) -> Report:
        found = find_phase(version, experiment, phase)
        if by is not None and by not in version.config.dimensions:
            declared = show(list(version.config.dimensions))
            raise NotFound(f"{show(by)} is not a dimension. The config's `dimensions` are {declared}.")
        published = self.published(found, by)
        return self.assemble(version, found, published, self.monitor_state(found), now_ms, by)

    def completeness(self, now_ms: int) -> Completeness:
        """The completeness of all phases together."""
        return partition_status.completeness(self._store, self._partitions(), None, now_ms)

    def monitor_state(self, phase: Phase) -> MonitorState | None:
        stored = self._store.note(MONITOR_STATE, phase.key)
        return MonitorState.model_validate_json(stored) if stored else None

    def published(self, phase: Phase, by: str | None = None) -> list[dict[str, bytes]]:
        """Each partition's status, and its documents on the phase."""
        return self._store.documents(self._partitions(), [partition_status.DOCUMENT, *_names(phase, by)])

    def assemble(
        self,
        version: Version,
        phase: Phase,
        published: list[dict[str, bytes]],
        monitor_state: MonitorState | None,
        now_ms: int,
        by: str | None = None,
    ) -> Report:
        metrics = version.metrics_of(phase)
        summary, statuses = _add_up(published, _names(phase, by), _keys(phase, metrics))
        statuses = [each and _as_configured(each, phase) for each in statuses]
        completeness = partition_status.assess(statuses, read_missing(self._store).values(), phase, now_ms)
        return build_report(
            phase, metrics, summary, completeness, now_ms=now_ms, by=by, monitor_state=monitor_state
        )


def _as_configured(found: partition_status.Status, phase: Phase) -> partition_status.Status:
    """A summary is current only up to the first change of the phase, or its end, that it has not applied."""
    missed_ms = [change.time_ms for change in phase.changes if change.version > found.version]
    if found.as_of_ms is None or not missed_ms:
        return found
    return found.model_copy(update={"as_of_ms": min(found.as_of_ms, *missed_ms)})


def _keys(phase: Phase, metrics: dict[str, Metric]) -> list[str]:
    experiment = phase.definition
    guarded = (warm_key(metrics[name], experiment.warmup_ms) for name in experiment.guardrails)
    return [*(each.key for each in metrics.values()), *guarded]


def _names(phase: Phase, by: str | None) -> list[str]:
    breakdown = [summary_documents.breakdown_name(phase, by)] if by else []
    return [summary_documents.counts_name(phase), summary_documents.quantiles_name(phase), *breakdown]


def _add_up(
    published: list[dict[str, bytes]], names: list[str], metric_keys: list[str]
) -> tuple[Summary, list[partition_status.Status | None]]:
    """A partition whose documents do not fit the config has no status, and so counts as missing."""
    summary = Summary()
    statuses: list[partition_status.Status | None] = []
    for own in published:
        loaded = (summary_documents.load(own[name], metric_keys) for name in names if name in own)
        parts = [part for part in loaded if part]
        if len(parts) == len(names):
            statuses.append(partition_status.Status.model_validate_json(own[partition_status.DOCUMENT]))
            summary = sum(parts, summary)
        else:
            statuses.append(None)
    return summary, statuses
