"""Merges two config histories that diverged because the store lost one of them.

The longer history is kept, so that version numbers only rise. One more version then carries over what matters
of the other: its phases stay readable, what it ended or removed stays so, a ramp that it paused stays paused,
and no unit changes arm.
"""

from collections.abc import Sequence

from evenhand.versions import change_notes
from evenhand.versions.model import Change, Halt, Phase, Version
from evenhand.versions.unsafe_edits import unsafe_changes
from evenhand_service.state.config_sync.version_chain import ChainedVersion

AUTHOR = "evenhand"
_LISTED = 10


def rank(one: ChainedVersion, other: ChainedVersion) -> tuple[ChainedVersion, ChainedVersion]:
    """The history to keep and the one to set aside. Every node reaches the same answer."""
    lost, kept = sorted((one, other), key=lambda tip: (len(tip.lineage), tip.version.time_ms, tip.digest))
    return kept, lost


def join(kept: Version, lost: Version, set_aside: Sequence[Version], *, now_ms: int) -> Version:
    """The version after `kept`. Its note reports the edits in `set_aside`, of which `lost` is the last."""
    number, now_ms = kept.version + 1, max(now_ms, kept.time_ms, lost.time_ms)
    phases = {phase.key: phase for phase in (*lost.phases, *kept.phases)}
    halted = []
    for key, phase in phases.items():
        other = lost.phase(phase.experiment, phase.phase)
        updates: dict[str, object] = {}
        if other:
            updates["overridden"] = tuple(sorted({*phase.overridden, *other.overridden}))
            updates["removed_arms"] = other.removed_arms | phase.removed_arms
        if other and other.ramp and other.ramp.pause and phase.ramp:
            updates["ramp"] = phase.ramp.model_copy(update={"pause": other.ramp.pause})
        if phase.status == "running" and (why := _why_it_ends(phase, kept, lost)):
            halted.append(key)
            reason = f"the config history diverged, and {why}"
            ended_ms = other and other.ended_ms
            source = kept if kept.phase(phase.experiment, phase.phase) else lost
            change = Change(version=number, time_ms=now_ms, author=AUTHOR, summary=f"halted: {reason}")
            updates |= {
                "status": "halted",
                "halt": (other and other.halt) or Halt(author=AUTHOR, reason=reason),
                "ended_ms": ended_ms if ended_ms and ended_ms >= phase.started_ms else now_ms,
                "final_metrics": source.metrics_of(phase),
                "changes": (*phase.changes, change),
            }
        phases[key] = phase.model_copy(update=updates)
    return Version(
        version=number,
        time_ms=now_ms,
        author=AUTHOR,
        action="rollback",
        note=_report(set_aside, halted, list(change_notes.clauses(lost.config, kept.config))),
        config=kept.config,
        phases=_in_order(list(phases.values())),
        allocations=kept.allocations,
        file=kept.file,
    )


def _why_it_ends(phase: Phase, kept: Version, lost: Version) -> str | None:
    name = phase.experiment
    if kept.phase(name, phase.phase) is None:
        return "it ran only in the versions set aside"
    if (latest := lost.phase(name)) and latest.phase > phase.phase:
        return f"the versions set aside had gone on to phase {latest.phase}"
    if (other := lost.phase(name, phase.phase)) is None:
        return None
    if other.status != "running":
        return f"the versions set aside had {other.status} it"
    if other.removed_arms.keys() >= set(phase.open_arms):
        return "the versions set aside had removed its other arms"
    entry = next(entry for entry in kept.config.entries() if entry.name == name)
    released = _buckets(lost, other) - _buckets(kept, phase)
    if released or any(unsafe_changes(other, lost.config, entry, kept.config)):
        return "carrying on would move units that the versions set aside had enrolled"
    return None


def _buckets(version: Version, phase: Phase) -> set[int]:
    ranges = version.buckets(phase.layer, phase.experiment) if phase.layer else ()
    return {bucket for start, end in ranges for bucket in range(start, end)}


def _in_order(phases: list[Phase]) -> list[Phase]:
    """By start, except that an experiment's highest phase must come last: that makes it the latest."""
    not_before_ms: dict[str, int] = {}
    places = {}
    for phase in sorted(phases, key=lambda phase: phase.phase):
        not_before_ms[phase.experiment] = max(phase.started_ms, not_before_ms.get(phase.experiment, 0))
        places[phase.key] = (not_before_ms[phase.experiment], phase.phase)
    return sorted(phases, key=lambda phase: places[phase.key])


def _report(set_aside: Sequence[Version], halted: Sequence[str], changed: Sequence[str]) -> str:
    edits = [f"{each.version} ({each.action} by {each.author}: {each.note})" for each in set_aside[-_LISTED:]]
    if len(set_aside) > _LISTED:
        edits.insert(0, f"{len(set_aside) - _LISTED} earlier ones")
    undone = f"Against those: {'; '.join(changed)}. " if changed else ""
    return (
        f"The store forgot versions and the history diverged. Set aside: {', '.join(edits)}. "
        f"Halted: {', '.join(halted) or 'nothing'}. {undone}Apply again whatever is still wanted."
    )
