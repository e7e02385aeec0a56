"""The breakdowns that a phase's page offers."""

from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.segmenting import DATE, DAYS
from evenhand_service.results.breakdown_names import concurrent


def breakdown_choices(version: Version, phase: Phase) -> dict[str, dict[str, str]]:
    """Under each heading, the label of each value of `by`."""
    dimensions, metrics = version.config.dimensions, version.metrics_of(phase).values()
    filtered = [name for metric in metrics for term in metric.terms for rules in term.rules for name in rules]
    others = [each.experiment for each in concurrent(version, phase) if each.layer != phase.layer]
    return {
        "Time": {name: name.replace("_", " ") for name in (DATE, DAYS) if name not in dimensions},
        "Units, by their first exposure": {name: name for name in dimensions},
        "Units, by their arm in": {f"experiment:{name}": name for name in others},
        "Events, by their own": {(by := f"property:{name}"): by for name in (*dimensions, *filtered)},
    }
