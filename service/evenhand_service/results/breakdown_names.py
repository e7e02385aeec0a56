"""What a report can be broken down by."""

from evenhand.config.kinds import kind_of
from evenhand.errors import InvalidInput, NotFound
from evenhand.formatting import show, suggest
from evenhand.protocol.properties import MAX_BYTES
from evenhand.versions.model import Phase, Version
from evenhand_analysis.aggregates.segmenting import By


def concurrent(version: Version, phase: Phase) -> list[Phase]:
    """The other experiments' phases that may have had some of this one's units at the same time."""
    if phase.layer is None:
        return []
    return [
        other
        for other in version.phases
        if (other.ended_ms is None or other.ended_ms > phase.started_ms)
        and (phase.ended_ms is None or other.started_ms < phase.ended_ms)
        and other.layer not in (None, phase.layer)
        and other.unit_type == phase.unit_type
        and kind_of(other.definition).uses_metrics
    ]


def other_phase(version: Version, phase: Phase, by: str) -> Phase | None:
    """The phase that `experiment:NAME` means, or None for any other breakdown.

    Raises `NotFound` or `InvalidInput` if there is no such breakdown.
    """
    parsed = By.parse(by, version.config.dimensions)
    if parsed is None:
        declared = show(list(version.config.dimensions))
        raise NotFound(
            f"{show(by)} is not a dimension. The config's `dimensions` are {declared}. "
            "Or use property:NAME, date, days_since_exposure or experiment:NAME."
        )
    if parsed.kind == "property" and (size := len(parsed.name.encode())) > MAX_BYTES:
        raise InvalidInput(f"A property's name has at most {MAX_BYTES} bytes, not {size:,}.")
    if parsed.kind != "experiment":
        return None
    if (name := parsed.name) not in version.latest_phases:
        raise NotFound(f"No experiment named {show(name)} has run. {suggest(name, version.latest_phases)}")
    if own := [each for each in concurrent(version, phase) if each.experiment == name]:
        return max(own, key=lambda each: each.phase)
    raise InvalidInput(
        f"{name} shares no units with this phase of {phase.experiment}. Name an A/B test that ran at the "
        "same time, in another layer and on the same unit type."
    )
