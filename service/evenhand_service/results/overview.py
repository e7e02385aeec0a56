"""The list of experiments and their gauges, from a stored digest of each report.

The monitor stores a running phase's, and its verdict is shown only while the consumers are keeping up.
The history process stores an ended phase's.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from evenhand.config.model import Entry, Experiment
from evenhand.versions.model import Phase, Ship, Version
from evenhand_analysis.aggregates.completeness import Completeness
from evenhand_analysis.formatting import instant
from evenhand_analysis.render import bandit_labels, labels
from evenhand_analysis.render.prometheus import Gauge, gauges, status_gauges
from evenhand_analysis.report import health_checks
from evenhand_analysis.report.model import Check, Decision, Outcome, RampProgress, Report, Verdict
from evenhand_analysis.report.monitor_state import without_unit_ids
from evenhand_analysis.report.verdict import overruling
from evenhand_service.results.ships import phases_with_ships
from evenhand_service.runtime.clock import now_ms
from evenhand_service.state.config_sync.version_chain import Revision
from evenhand_service.state.stores import Store

DIGESTS = "glances"
GAUGES = "gauges"
ENDED_DIGESTS = "ended-digests"
ENDED_GAUGES = "ended-gauges"
"""Kinds of note, by `Phase.key`. An ended phase's gauges are compressed, as there may be thousands."""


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
    ramp: RampProgress | None = None
    failed_checks: dict[str, str] | None = None
    """What each failed health check found. Null unless the data was complete."""


class Shipped(BaseModel):
    arm: str
    author: str
    time: datetime
    version: int


class Halted(BaseModel):
    author: str
    reason: str
    automatic: bool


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
    state: str = Field(description="`shipped` if an arm was shipped, and otherwise the same as `status`.")
    shipped: Shipped | None = None
    halted: Halted | None = None
    in_config: bool
    description: str
    hypothesis: str
    owner: str | None
    tags: list[str]
    metrics: list[str] = Field(description="The primary metric, the guardrails, and any that it lists.")
    conclusion: str
    earlier_conclusions: dict[int, str] = Field(description="By phase, where they differ from `conclusion`.")


class _Gauges(BaseModel):
    gauges: list[Gauge]


def store_digest(store: Store, version: Version, phase: Phase, report: Report) -> None:
    if version.latest_phases[phase.experiment].phase != phase.phase:
        return
    digest = ResultDigest(
        as_of=report.as_of,
        decision=report.verdict.decision,
        reason=report.verdict.reason,
        units=report.units,
        progress=labels.progress(report),
        headline=labels.decision(report),
        lead=_lead(report),
        ramp=report.ramp,
        failed_checks=_failed_checks(report) if report.complete else None,
    )
    samples = _Gauges(gauges=list(gauges(report))).model_dump_json().encode()
    if phase.ended_ms is None:
        store.put_note(DIGESTS, phase.key, digest.model_dump_json().encode())
        store.put_note(GAUGES, phase.key, samples)
        return
    if any(entry.name == phase.experiment for entry in version.config.entries()):
        store.put_note(ENDED_GAUGES, phase.key, zlib.compress(samples))
    store.put_note(ENDED_DIGESTS, phase.key, digest.model_dump_json().encode())
    for kind in (DIGESTS, GAUGES):
        store.drop_note(kind, phase.key)


def drop_unlisted_digests(store: Store, version: Version) -> None:
    """Only an experiment's latest phase is listed. A phase that `version` does not know may be newer."""
    earlier = {phase.key for phase in version.phases} - {each.key for each in version.latest_phases.values()}
    for kind in (DIGESTS, GAUGES, ENDED_DIGESTS, ENDED_GAUGES):
        for key in store.note_keys(kind) & earlier:
            store.drop_note(kind, key)


def remove_unit_ids_from_digests(store: Store) -> None:
    for key, note in store.notes(DIGESTS).items():
        if b"among them" in note:
            digest = ResultDigest.model_validate_json(note)
            digest.reason = without_unit_ids(digest.reason)
            store.put_note(DIGESTS, key, digest.model_dump_json().encode())


def list_experiments(
    store: Store, version: Version, completeness: Completeness, revisions: Iterable[Revision] = ()
) -> list[Listing]:
    """Those in the config, then those that ran and have been deleted from it."""
    digests, ended = store.notes(DIGESTS), store.notes(ENDED_DIGESTS)
    entries = {entry.name: entry for entry in version.config.entries()}
    listed = {name: _unstarted(entry) for name, entry in entries.items() if not version.phase(name)}
    latest, conclusions = dict[str, Phase](), defaultdict[str, dict[int, str]](dict)
    for phase in phases_with_ships(version, revisions):
        latest[phase.experiment] = phase
        if phase.definition.conclusion:
            conclusions[phase.experiment][phase.phase] = phase.definition.conclusion
    for name, phase in latest.items():
        digest: ResultDigest | None
        if phase.key in ended:
            digest = ResultDigest.model_validate_json(ended[phase.key])
        else:
            digest = _digest(digests[phase.key], phase, completeness) if phase.key in digests else None
        stated = entries[name].definition if name in entries else phase.definition
        ship, halt = phase.ship, phase.halt
        listed[name] = Listing(
            experiment=name,
            layer=phase.layer,
            status=phase.status,
            phase=phase.phase,
            traffic=phase.share,
            arms=[arm.name for arm in phase.definition.arms],
            started=instant(phase.started_ms),
            ended=None if phase.ended_ms is None else instant(phase.ended_ms),
            results=digest,
            state="shipped" if ship else phase.status,
            shipped=_shipped(ship) if ship else None,
            halted=halt and Halted(author=halt.author, reason=halt.reason, automatic=bool(halt.evidence)),
            in_config=name in entries,
            metrics=_metrics(phase.definition),
            earlier_conclusions={
                number: text for number, text in conclusions[name].items() if text != stated.conclusion
            },
            **_notes(stated),
        )
    return [listed[name] for name in (*entries, *(name for name in listed if name not in entries))]


def _shipped(ship: Ship) -> Shipped:
    return Shipped(arm=ship.arm, author=ship.author, time=instant(ship.time_ms), version=ship.version)


def _metrics(experiment: Experiment) -> list[str]:
    return list(dict.fromkeys((experiment.primary, *experiment.guardrails, *(experiment.metrics or ()))))


def _notes(experiment: Experiment) -> dict[str, Any]:
    return {
        name: getattr(experiment, name)
        for name in ("description", "hypothesis", "owner", "tags", "conclusion")
    }


def result_gauges(store: Store, version: Version, completeness: Completeness) -> list[Gauge]:
    """Of the latest phase of each experiment in the config, so that deleting one ends its series."""
    found = list[Gauge]()
    for phase in filter(None, (version.phase(entry.name) for entry in version.config.entries())):
        if phase.ended_ms is not None and (note := store.note(ENDED_GAUGES, phase.key)):
            found += _Gauges.model_validate_json(zlib.decompress(note)).gauges
        elif note := store.note(GAUGES, phase.key):
            found += _gauges(note, phase, completeness)
    return found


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
    awaited = [] if phase.ended_ms is None else [health_checks.final_results_pending(stand_in=False)]
    return overruling(phase, [*failed.values(), *awaited]), failed


def _failed_checks(report: Report) -> dict[str, str]:
    failed = {name: check for name, check in report.health.items() if check.status == "fail"}
    return {name: f"{check.title}: {check.detail}" for name, check in failed.items()}


def _lead(report: Report) -> Lead | None:
    if bandit := report.bandit:
        if not (leader := bandit.leader):
            return None
        outcome: Outcome = "better" if bandit.arms[leader].standing == "best" else "unclear"
        return Lead(
            metric=report.primary,
            arm=leader,
            outcome=outcome,
            summary=bandit_labels.rate(bandit.arms[leader]),
        )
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
        state=experiment.status,
        in_config=True,
        metrics=_metrics(experiment),
        earlier_conclusions={},
        **_notes(experiment),
    )
