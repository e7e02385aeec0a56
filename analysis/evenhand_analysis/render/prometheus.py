"""A report as labelled numbers, for Prometheus. What cannot be estimated has no sample."""

from collections.abc import Iterator
from typing import NamedTuple, get_args

from evenhand.versions.model import Phase
from evenhand_analysis.report.model import Check, Decision, Report

HELP = {
    "experiment_verdict": "1 for the current decision, 0 for the others.",
    "experiment_halted": "1 if the phase was halted.",
    "health_failed": "1 if the check fails.",
    "arm_units": "Units exposed to the arm.",
    "arm_exposures": "Exposures of the arm's units.",
    "arm_latency_ms": "Quantiles of the arm's latency events.",
    "metric_value": "The metric's value in the arm.",
    "metric_lift": "The metric's change relative to the control.",
    "metric_lift_low": "The lower end of the lift's sequential interval.",
    "metric_lift_high": "The upper end of the lift's sequential interval.",
    "guardrail_breached": "1 if the arm is beyond the guardrail's margin.",
    "preference": "In an interleaving, the treatment's share of credited clicks less the control's.",
    "preference_low": "The lower end of the preference's sequential interval.",
    "preference_high": "The upper end of the preference's sequential interval.",
    "preference_units": "Units that the treatment won, lost or tied.",
    "bandit_weight": "The arm's latest share of a bandit's requests, by the logged propensities.",
    "bandit_gain": "The rewarded requests that a bandit has gained over an even split.",
}


class Gauge(NamedTuple):
    name: str
    help: str
    labels: dict[str, str]
    value: float


_Samples = Iterator[tuple[str, dict[str, str], float | None]]


def gauges(report: Report) -> Iterator[Gauge]:
    return _labelled(report.experiment, report.phase, _samples(report))


def status_gauges(phase: Phase, decision: Decision, checks: dict[str, Check]) -> Iterator[Gauge]:
    """The gauges that can change without a new report."""
    return _labelled(phase.experiment, phase.phase, _status(decision, phase.status, checks))


def _labelled(experiment: str, number: int, samples: _Samples) -> Iterator[Gauge]:
    phase = {"experiment": experiment, "phase": str(number)}
    for name, labels, value in samples:
        if value is not None:
            yield Gauge(f"evenhand_{name}", HELP[name], phase | labels, float(value))


def _status(decided: Decision, status: str, checks: dict[str, Check]) -> _Samples:
    for decision in get_args(Decision):
        yield "experiment_verdict", {"decision": decision}, decision == decided
    yield "experiment_halted", {}, status == "halted"
    for name, check in checks.items():
        yield "health_failed", {"check": name}, check.status == "fail"


def _samples(report: Report) -> _Samples:
    yield from _status(report.verdict.decision, report.status, report.health)
    # Totals of only some partitions would graph as a drop that never happened.
    if report.health["partitions"].status == "fail" or "final_results" in report.health:
        return
    for name, arm in report.arms.items():
        yield "arm_units", {"arm": name}, arm.units
        yield "arm_exposures", {"arm": name}, arm.exposures
        for quantile, ms in (("0.5", arm.latency.p50), ("0.95", arm.latency.p95), ("0.99", arm.latency.p99)):
            yield "arm_latency_ms", {"arm": name, "quantile": quantile}, ms
    if merged := report.interleaving:
        low, high = merged.interval or (None, None)
        yield "preference", {}, merged.preference
        yield "preference_low", {}, low
        yield "preference_high", {}, high
        for outcome, units in (("won", merged.won), ("lost", merged.lost), ("tied", merged.tied)):
            yield "preference_units", {"outcome": outcome}, units
    if bandit := report.bandit:
        yield "bandit_gain", {}, bandit.gain.rewards if bandit.gain else None
        for name, weight in bandit.weights[-1].weights.items() if bandit.weights else ():
            yield "bandit_weight", {"arm": name}, 0 if bandit.arms[name].removed else weight
    for metric, result in report.metrics.items():
        for name, value in result.values.items():
            labels = {"arm": name, "metric": metric}
            yield "metric_value", labels, value
            if comparison := result.comparisons.get(name):
                low, high = comparison.lift_interval or (None, None)
                yield "metric_lift", labels, comparison.lift
                yield "metric_lift_low", labels, low
                yield "metric_lift_high", labels, high
                if comparison.guardrail and metric not in report.pending:
                    yield "guardrail_breached", labels, comparison.guardrail.status in ("fail", "halt")
