"""Finds the arms that an exposure event enrols its units in, the same as if assign had logged it."""

from collections.abc import Mapping, Sequence

from evenhand.bucketing import bucket, holdout_salt
from evenhand.versions.model import Phase, Version

Labels = dict[str, list[str]]
"""Arm labels by unit type. Each unit type gets one record."""


def of_arms(version: Version, units: Mapping[str, str], arms: Sequence[str], time_ms: int) -> Labels:
    """Labels for a whole assignment. Its arms are trusted as sent, and the holdout's arm is computed."""
    found: Labels = {unit_type: [] for unit_type in units}
    for label in arms:
        found[version.phases_by_label[label].unit_type].append(label)
    # The exposure's own time selects the holdout, so a late delivery does not change the result.
    for holdout in version.holdouts:
        running = holdout.started_ms <= time_ms and (holdout.ended_ms is None or time_ms < holdout.ended_ms)
        if running and holdout.unit_type in units:
            own = found[holdout.unit_type]
            held, rest = (holdout.label(arm.name) for arm in holdout.definition.arms)
            if held not in own and rest not in own:
                drawn = bucket(holdout_salt(holdout.experiment) + units[holdout.unit_type])
                own.append(held if drawn < holdout.definition.arms[0].weight else rest)
    return found


def of_arm(version: Version, units: Mapping[str, str], phase: Phase, arm: str, time_ms: int) -> Labels:
    """Labels for an exposure to one experiment. Unit types that get no label are left out."""
    if phase.rankers:  # the preceding assignment logged the holdout
        return {phase.unit_type: [phase.label(arm)]}
    found = of_arms(version, units, [phase.label(arm)], time_ms)
    return {unit_type: labels for unit_type, labels in found.items() if labels}


def linked(labels: Labels, unit_type: str) -> list[str]:
    """The labels of the other unit types."""
    return [label for other, own in labels.items() if other != unit_type for label in own]
