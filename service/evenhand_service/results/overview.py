"""The list of experiments and their gauges, from the digest that the monitor stores of each report.

A digest outlives the monitor, so its verdict is shown only while the consumers are keeping up.
"""

from datetime import datetime

from pydantic import BaseModel

from evenhand.config.model import Entry
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.formatting import instant
from evenhand_analysis.render import labels
from evenhand_analysis.render.prometheus import Gauge, gauges, status_gauges
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.model import Check, Decision, Outcome, Report, Verdict
from evenhand_analysis.report.verdict import overruling
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.stores import Store

DIGESTS = "glances"
GAUGES = "gauges"
"""Kinds of note, by `Phase.key`."""


class Lead(BaseModel):
    """The primary metric in the arm to ship, or else in the arm that is ahead."""

    metric: str
    arm: str
    outcome: Outcome
    summary: str
    withheld: bool = False


class ResultDigest(BaseModel):
    as_of: datetime | None
    decision: Decision
    reason: str
    units: int
    progress: float | None
    """Of the plan, in the arm that is furthest from completing it."""
    headline: str = ""
    """The decision, as a report words it."""
    lead: Lead | None = None


class Listing(BaseModel):
    experiment: str
    layer: str | None
    status: str
    phase: int
    traffic: float
    arms: list[str]
    started: datetime | None = None
    ended: datetime | None = None
    results: ResultDigest | None = None


class _Gauges(BaseModel):
    gauges: list[Gauge]


def store_digest(store: Store, phase: Phase, report: Report) -> None:
    digest = ResultDigest(
        as_of=report.as_of,
        decision=report.verdict.decision,
        reason=report.verdict.reason,
        units=sum(arm.units for arm in report.arms.values()),
        progress=labels.progress(report),
        headline=labels.decision(report),
        lead=_lead(report),
    )
    store.put_note(DIGESTS, phase.key, digest.model_dump_json().encode())
    store.put_note(GAUGES, phase.key, _Gauges(gauges=list(gauges(report))).model_dump_json().encode())


def list_experiments(store: Store, version: Version, completeness: Completeness) -> list[Listing]:
    """Those in the config, then those that ran and have been deleted from it."""
    digests = store.notes(DIGESTS)
    listed = {entry.name: _unstarted(entry) for entry in version.config.entries()}
    for name, phase in version.latest_phases.items():
        listed[name] = Listing(
            experiment=name,
            layer=phase.layer,
            status=phase.status,
            phase=phase.phase,
            traffic=phase.share,
            arms=[arm.name for arm in phase.definition.arms],
            started=instant(phase.started_ms),
            ended=None if phase.ended_ms is None else instant(phase.ended_ms),
            results=_digest(digests[phase.key], phase, completeness) if phase.key in digests else None,
        )
    return list(listed.values())


def result_gauges(store: Store, version: Version, completeness: Completeness) -> list[Gauge]:
    """Of the latest phase of each experiment in the config, so that deleting one ends its series."""
    stored = store.notes(GAUGES)
    phases = [version.phase(entry.name) for entry in version.config.entries()]
    recorded = [phase for phase in phases if phase and phase.key in stored]
    return [gauge for phase in recorded for gauge in _gauges(stored[phase.key], phase, completeness)]


def _digest(note: bytes, phase: Phase, completeness: Completeness) -> ResultDigest:
    digest, (verdict, _) = ResultDigest.model_validate_json(note), _overruled(phase, completeness)
    if verdict is None:
        return digest
    headline = verdict.decision.replace("_", " ").upper()
    return digest.model_copy(
        update={"decision": verdict.decision, "reason": verdict.reason, "headline": headline}
    )


def _gauges(note: bytes, phase: Phase, completeness: Completeness) -> list[Gauge]:
    recorded, (verdict, failed) = _Gauges.model_validate_json(note).gauges, _overruled(phase, completeness)
    if verdict is None:
        return recorded
    current = (*recorded, *status_gauges(phase, verdict.decision, failed))
    return list({(gauge.name, *gauge.labels.items()): gauge for gauge in current}.values())


def _overruled(phase: Phase, completeness: Completeness) -> tuple[Verdict | None, dict[str, Check]]:
    checks = health_checks.completeness_checks(completeness, 0, now_ms(), phase.ended_ms)
    failed = {name: check for name, check in checks.items() if check.status == "fail"}
    return overruling(phase, list(failed.values())), failed


def _lead(report: Report) -> Lead | None:
    primary = report.metrics[report.primary]
    sign = 1 if primary.better == "higher" else -1
    gains = {arm: sign * c.difference for arm, c in primary.comparisons.items() if c.difference is not None}
    if not gains:
        return None
    arm = report.verdict.arm or max(gains, key=gains.__getitem__)
    found = primary.comparisons[arm]
    shown = found.model_dump(include={"outcome", "summary"})
    return Lead(metric=report.primary, arm=arm, withheld=found.withheld is not None, **shown)


def _unstarted(entry: Entry) -> Listing:
    experiment = entry.definition
    return Listing(
        experiment=entry.name,
        layer=entry.layer,
        status=experiment.status,
        phase=experiment.phase,
        traffic=experiment.traffic,
        arms=[arm.name for arm in experiment.arms],
    )
