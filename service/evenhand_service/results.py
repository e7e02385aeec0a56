"""Reports, from the summaries that consumers have published."""

from collections.abc import Callable

from evenhand.config import Metric
from evenhand.problems import show, suggest
from evenhand.versions import Phase, Version
from evenhand_analysis.coverage import Coverage
from evenhand_analysis.findings import Findings
from evenhand_analysis.measures import warm_key
from evenhand_analysis.model import Report
from evenhand_analysis.report import build_report
from evenhand_analysis.summary import Summary
from evenhand_service import documents, status
from evenhand_service.journal.ledger import read_missing
from evenhand_service.stores import Store

FINDINGS = "findings"
"""The kind of note that holds a phase's `Findings`."""


def find_phase(version: Version, experiment: str, number: int | None) -> Phase:
    """Raises `LookupError` with a message for the user."""
    if phase := version.phase(experiment, number):
        return phase
    if numbers := [phase.phase for phase in version.phases if phase.experiment == experiment]:
        raise LookupError(f"{experiment} has no phase {number}. It has {show(numbers)}.")
    if any(entry.name == experiment for entry in version.config.entries()):
        raise LookupError(f"{experiment} has never run, so it has no results. Give it `status: running`.")
    raise LookupError(
        f"No experiment is named {show(experiment)}. {suggest(experiment, version.latest_phases)}"
    )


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
            raise LookupError(f"{show(by)} is not a dimension. The config's `dimensions` are {declared}.")
        published = self.published(found, by)
        return self.assemble(version, found, published, self.findings(found), now_ms, by)

    def coverage(self, now_ms: int) -> Coverage:
        """Of all phases together."""
        return status.coverage(self._store, self._partitions(), None, now_ms)

    def findings(self, phase: Phase) -> Findings | None:
        stored = self._store.note(FINDINGS, phase.key)
        return Findings.model_validate_json(stored) if stored else None

    def published(self, phase: Phase, by: str | None = None) -> list[dict[str, bytes]]:
        """Each partition's status, and its documents on the phase."""
        return self._store.documents(self._partitions(), [status.DOCUMENT, *_names(phase, by)])

    def assemble(
        self,
        version: Version,
        phase: Phase,
        published: list[dict[str, bytes]],
        findings: Findings | None,
        now_ms: int,
        by: str | None = None,
    ) -> Report:
        metrics = version.metrics_of(phase)
        summary, statuses = _add_up(published, _names(phase, by), _keys(phase, metrics))
        statuses = [each and _as_configured(each, phase) for each in statuses]
        coverage = status.assess(statuses, read_missing(self._store).values(), phase, now_ms)
        return build_report(phase, metrics, summary, coverage, now_ms=now_ms, by=by, findings=findings)


def _as_configured(found: status.Status, phase: Phase) -> status.Status:
    """Summaries hold only up to the first edit of the phase, its end too, that they have not taken up."""
    missed_ms = [change.time_ms for change in phase.changes if change.version > found.version]
    if found.as_of_ms is None or not missed_ms:
        return found
    return found.model_copy(update={"as_of_ms": min(found.as_of_ms, *missed_ms)})


def _keys(phase: Phase, metrics: dict[str, Metric]) -> list[str]:
    experiment = phase.definition
    guarded = (warm_key(metrics[name], experiment.warmup_ms) for name in experiment.guardrails)
    return [*(each.key for each in metrics.values()), *guarded]


def _names(phase: Phase, by: str | None) -> list[str]:
    breakdown = [documents.breakdown_name(phase, by)] if by else []
    return [documents.counts_name(phase), documents.quantiles_name(phase), *breakdown]


def _add_up(
    published: list[dict[str, bytes]], names: list[str], metric_keys: list[str]
) -> tuple[Summary, list[status.Status | None]]:
    """A partition whose documents do not fit the config has no status, and so counts as missing."""
    summary = Summary()
    statuses: list[status.Status | None] = []
    for own in published:
        parts = [part for name in names if name in own and (part := documents.load(own[name], metric_keys))]
        if len(parts) == len(names):
            statuses.append(status.Status.model_validate_json(own[status.DOCUMENT]))
            summary = sum(parts, summary)
        else:
            statuses.append(None)
    return summary, statuses
