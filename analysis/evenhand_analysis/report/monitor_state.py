"""The monitor's state of a phase, kept between looks: alarms, changes of verdict, and a thinned timeline."""

import re
from datetime import datetime

from pydantic import Field, field_validator

from evenhand_analysis import formatting
from evenhand_analysis.report.model import Check, Figures, Part, Point, Report, VerdictChange

FORMAT = 1
LATCHED = ("srm", "triggered_srm", "trigger_balance", "coin", "propensities")
"""Sequential tests: one alarm stands, even if later data dilutes its evidence."""
MAX_POINTS = 120
MAX_DECISIONS = 20
_PLOTTED = {"difference", "se", "difference_interval", "lift", "lift_interval"}
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NAMED_UNITS = re.compile(rf", among them {_QUOTED}(?:(?:,| and|, and) {_QUOTED})*")


def without_unit_ids(text: str) -> str:
    """Earlier releases stored sentences that named outliers."""
    return _NAMED_UNITS.sub("", text)


class StepStart(Part):
    """Each arm's exposures at the first look in a ramp's step."""

    since: datetime
    exposures: dict[str, int]


class MonitorState(Part):
    format: int = FORMAT
    alarms: dict[str, Check] = Field(default_factory=dict)
    decisions: list[VerdictChange] = Field(default_factory=list)
    points: list[Point] = Field(default_factory=list)
    spacing_s: int = 1
    guardrail: str | None = None
    """The one that the points show, where guardrails alone decide. An edit can put another first."""
    step: StepStart | None = None

    @field_validator("format")
    @classmethod
    def _is_readable(cls, number: int) -> int:
        if number > FORMAT:
            raise ValueError(
                f"the monitor's state is stored in format {number}, newer than {FORMAT}. Upgrade Evenhand."
            )
        return number

    def without_unit_ids(self) -> "MonitorState":
        alarms = {
            name: each.model_copy(update={"detail": without_unit_ids(each.detail)})
            for name, each in self.alarms.items()
        }
        decisions = [
            each.model_copy(update={"reason": without_unit_ids(each.reason)}) for each in self.decisions
        ]
        return self.model_copy(update={"alarms": alarms, "decisions": decisions})


def restored(stored: MonitorState | None, remembered: MonitorState | None) -> MonitorState:
    """A store that was emptied has lost the state, and one that was rewound has lost the later alarms."""
    if stored and remembered:
        return stored.model_copy(update={"alarms": remembered.alarms | stored.alarms})
    return stored or remembered or MonitorState()


def update_monitor_state(monitor_state: MonitorState, report: Report) -> MonitorState:
    """Record a new report. The result equals `monitor_state` if there is nothing new to store."""
    if not report.complete or not (time := report.as_of):
        return monitor_state
    alarms = {
        name: check.model_copy(update={"detail": f"{check.detail} Found at {formatting.clock(time)}."})
        for name, check in report.health.items()
        if name in LATCHED and check.status == "fail"
    }
    units = {name: arm.units for name, arm in report.arms.items()}

    decisions = monitor_state.decisions
    if not decisions or decisions[-1].decision != report.verdict.decision:
        deciding = {
            name: each.comparisons for name, each in report.metrics.items() if each.role != "exploratory"
        }
        verdict = report.verdict
        change = VerdictChange(
            time=time, decision=verdict.decision, reason=verdict.reason, units=units, comparisons=deciding
        )
        # A verdict can flicker at a boundary. The first ones are kept, and the latest.
        decisions = [*decisions[: MAX_DECISIONS - 1], change]

    points, spacing_s = monitor_state.points, monitor_state.spacing_s
    guardrail = report.primary if report.goal == "no_harm" else None
    if guardrail != monitor_state.guardrail:
        points, spacing_s = [], 1
    exposures = {name: arm.exposures for name, arm in report.arms.items()}
    comparisons = report.metrics[report.primary].comparisons
    primary = {
        arm: Figures() if each.outcome == "too_early" else Figures(**each.model_dump(include=_PLOTTED))
        for arm, each in comparisons.items()
    }
    point = Point(time=time, units=units, exposures=exposures, primary=primary)
    if not points or _is_due(point, points[-1], spacing_s):
        points = [*points, point]
    if len(points) > MAX_POINTS:
        points, spacing_s = points[::2], 2 * spacing_s
    step = monitor_state.step
    if report.ramp and not (step and step.since == report.ramp.since):
        step = StepStart(since=report.ramp.since, exposures=exposures)
    return MonitorState(
        alarms=alarms | monitor_state.alarms,
        decisions=decisions,
        points=points,
        spacing_s=spacing_s,
        guardrail=guardrail,
        step=step,
    )


def _is_due(point: Point, last: Point, spacing_s: int) -> bool:
    changed = (point.exposures, point.primary) != (last.exposures, last.primary)
    return changed and (point.time - last.time).total_seconds() >= spacing_s
