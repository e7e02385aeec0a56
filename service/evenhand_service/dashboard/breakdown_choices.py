"""The breakdowns that a phase's page offers."""

from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.segmenting import DATE, DAYS


def breakdown_choices(version: Version, phase: Phase) -> dict[str, dict[str, str]]:
    """Under each heading, the label of each value of `by`."""
    dimensions, metrics = version.config.dimensions, version.metrics_of(phase).values()
    filtered = [name for metric in metrics for term in metric.terms for rules in term.rules for name in rules]
    concurrent = [
        other.experiment
        for other in version.latest_phases.values()
        if (other.layer != phase.layer and other.unit_type == phase.unit_type and not other.rankers)
        and (other.ended_ms is None or other.ended_ms > phase.started_ms)
        and (phase.ended_ms is None or phase.ended_ms > other.started_ms)
    ]
    return {
        "Time": {name: name.replace("_", " ") for name in (DATE, DAYS) if name not in dimensions},
        "Units, by their first exposure": {name: name for name in dimensions},
        "Units, by their arm in": {f"experiment:{name}": name for name in concurrent},
        "Events, by their own": {(by := f"property:{name}"): by for name in (*dimensions, *filtered)},
    }
