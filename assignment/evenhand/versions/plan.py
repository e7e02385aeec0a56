"""The plan of a config change: a preview of its effect on traffic and settings."""

from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import Field

from evenhand.config.fields import Model, canonical
from evenhand.config.model import Config, Kind
from evenhand.formatting import exact_percent, show
from evenhand.versions import change_notes
from evenhand.versions.model import EMPTY_VERSION, Phase, Version


class PhasePlan(Model):
    experiment: str
    phase: int
    layer: str | None
    kind: Kind
    action: Literal["start", "update", "stop", "halt"]
    traffic_before: float
    traffic_after: float
    summary: str


class LayerPlan(Model):
    layer: str
    free_before: float
    free_after: float


class Plan(Model):
    current_version: int | None
    version: int
    changed: bool
    phases: list[PhasePlan]
    layers: list[LayerPlan]  # those whose buckets change hands
    settings: list[str]  # every other change, a sentence each
    warnings: list[str]
    standing: list[str] = Field(default_factory=list)  # changes made outside the file, which it leaves alone
    refusals: list[str] = Field(default_factory=list)  # why the editor who asked may not apply it


def plan(current: Version | None, proposed: Version) -> Plan:
    before = current or EMPTY_VERSION
    return Plan(
        current_version=current.version if current else None,
        version=proposed.version,
        changed=proposed.version != before.version,
        phases=[
            _phase(before, each) for each in proposed.phases if each.changes[-1].version > before.version
        ],
        layers=[
            LayerPlan(layer=name, free_before=before.free_share(name), free_after=proposed.free_share(name))
            for name in proposed.config.layers
            if before.allocations.get(name) != proposed.allocations[name]
        ],
        settings=list(_settings(before, proposed)),
        warnings=[*_deletions(before.config, proposed.config), *_warnings(proposed)],
    )


def _phase(before: Version, phase: Phase) -> PhasePlan:
    earlier = before.phase(phase.experiment, phase.phase)
    running = phase.status == "running"
    return PhasePlan(
        experiment=phase.experiment,
        phase=phase.phase,
        layer=phase.layer,
        kind=phase.definition.kind,
        action=("update" if earlier else "start") if running else ("halt" if phase.halt else "stop"),
        traffic_before=earlier.share if earlier else 0,
        traffic_after=phase.share if running else 0,
        summary=phase.changes[-1].summary,
    )


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for name in {**old, **new}:
        if name not in old:
            yield name, "is added"
        elif name not in new:
            yield name, "is removed"
        elif canonical(old[name]) != canonical(new[name]):
            yield name, "changes"


def _settings(before: Version, after: Version) -> Iterator[str]:
    old, new = before.config, after.config
    if old.dimensions != new.dimensions:
        yield f"Dimensions go from {show(old.dimensions)} to {show(new.dimensions)}."
    if old.retention != new.retention:
        was_kept, kept = change_notes.retention(old), change_notes.retention(new)
        longer = change_notes.shortens_retention(new, old)
        yield f"Retention goes from {was_kept} to {kept}." + " Deleted events do not come back." * longer
    for units, verb in change_notes.changed_exclusions(old, new):
        yield f"The results of every phase, past ones too, {verb} {units}."
    for name, verb in _differences(old.metrics, new.metrics):
        yield f"Metric {name} {verb}."
    if old.holdout and new.holdout:
        for key, value in new.holdout.params.items():
            if key not in old.holdout.params:
                yield f"Held-out units keep {key} at {show(value)}."
    for name, layer in (old.layers | new.layers).items():
        if name not in new.layers:
            yield f"Layer {name} is removed: requests that name it will be refused."
        elif name not in old.layers:
            yield f"Layer {name} is added, by {layer.unit_type}, with defaults {show(layer.defaults)}."
        else:
            was = old.layers[name]
            if was.unit_type != layer.unit_type:
                yield f"Layer {name} goes from randomising by {was.unit_type} to {layer.unit_type}."
            if was.owners != layer.owners:
                yield f"The owners of layer {name} go from {show(was.owners)} to {show(layer.owners)}."
            for key, first, second in change_notes.changed_values(was.defaults, layer.defaults):
                yield f"Default {key} of layer {name} goes from {first} to {second}."
    yield from describe_ramps(before, after)
    for name, verb in _differences(_definitions(old), _definitions(new)):
        phases = (version.phase(name) for version in (before, after))
        if not any(phase and phase.status == "running" for phase in phases):
            yield f"Experiment {name} {verb}, and is not running."


def describe_ramps(before: Version, after: Version) -> Iterator[str]:
    """What each new or edited ramp is going to do."""
    for phase in after.running_phases:
        experiment, earlier = phase.definition, before.phase(phase.experiment, phase.phase)
        if (ramp := experiment.ramp) is None or (earlier and earlier.definition.ramp == ramp):
            continue
        steps = ramp.steps_above(experiment.traffic)
        shares = " → ".join(map(exact_percent, [experiment.traffic, *steps]))
        ending = ", and then ships if the verdict is ship" if ramp.then else ""
        yield f"{phase.experiment} ramps by itself, {shares}, at least {ramp.every} a step{ending}."
        if not earlier and (skipped := [share for share in ramp.to if share not in steps]):
            yield (
                f"{phase.experiment} starts at {exact_percent(experiment.traffic)}, so it skips the ramp "
                f"up to {exact_percent(skipped[-1])}. Lower its `traffic` to take those steps."
            )


def _definitions(config: Config) -> dict[str, object]:
    return {entry.name: entry.definition for entry in config.entries()}


def _deletions(old: Config, new: Config) -> Iterator[str]:
    if change_notes.shortens_retention(old, new):
        yield (
            f"Events older than {new.retention} will be deleted from the archive, and this cannot be undone. "
            "Events that a phase still needs are kept, and ended phases keep their results."
        )


def _warnings(version: Version) -> Iterator[str]:
    for entry in version.config.entries():
        if entry.definition.status != "running":
            continue
        if (phase := version.latest_phases[entry.name]).status != "running":
            yield (
                f"{entry.name} stays {phase.status}, although the config says running. "
                f"Set `phase: {phase.phase + 1}` to start afresh."
            )
        elif entry.layer is not None:
            for arm in phase.removed_arms:
                yield f"{entry.name} no longer draws {arm}. Set `phase: {phase.phase + 1}` to start afresh."
            defaults = version.config.layers[entry.layer].defaults
            for name in entry.definition.parameters:
                if name not in defaults:
                    yield f"{entry.name} sets {show(name)}, which has no default in layer {entry.layer}."
            if entry.definition.ramp and not entry.definition.guardrails:
                yield f"{entry.name} ramps with no guardrails, so harm will not halt it."
