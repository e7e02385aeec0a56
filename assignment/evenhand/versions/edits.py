"""Apply, halt and rollback: pure functions from one version to the next.

Each of the three returns the current version itself when it would change nothing, so it is safe to repeat.
"""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import JsonValue

from evenhand.bucketing import BUCKETS, bucket_count
from evenhand.config.fields import canonical
from evenhand.config.model import Config, Entry, Experiment
from evenhand.config.validation import check
from evenhand.errors import ErrorDetail, InvalidConfig, NotFound, UnsafeEdit
from evenhand.formatting import exact_percent, show, suggest
from evenhand.versions import change_notes, drift
from evenhand.versions.allocation import Allocation, size
from evenhand.versions.model import (
    EMPTY_VERSION,
    Action,
    Change,
    Halt,
    Pause,
    Phase,
    RampState,
    RemovedArm,
    Ship,
    Version,
)
from evenhand.versions.unsafe_edits import holds_out_more, unsafe_changes

PAUSED, RESUMED = "ramp paused", "ramp resumed"
"""How the summaries of those changes begin."""


def latest_phase(current: Version, experiment: str) -> Phase:
    if (latest := current.phase(experiment)) is None:
        hint = suggest(experiment, current.latest_phases)
        raise NotFound(f"No experiment named {show(experiment)} has started. {hint}")
    return latest


def apply(current: Version | None, config: Config, *, author: str, now_ms: int, note: str = "") -> Version:
    """Replaces the whole config. A user's file goes through `apply_file`, which merges it first.

    Raises `UnsafeEdit`, or `InvalidConfig` if the config is invalid in itself.
    """
    if (invalid := InvalidConfig(check(config))).details:
        raise invalid
    if current is not None and canonical(current.config) == canonical(config):
        return current
    edit = _Edit(current or EMPTY_VERSION, config, author, now_ms)
    errors = [*edit.update_running(), *edit.start(), *edit.allocate()]
    if errors:
        raise UnsafeEdit(errors)
    return edit.finish("apply", note)


def reapply(current: Version, *, author: str, now_ms: int) -> Version:
    """A new version with the same config."""
    return _Edit(current, current.config, author, now_ms).finish("apply", "")


def record_ship(
    current: Version, proposed: Version, experiment: str, arm: str, *, author: str, now_ms: int, note: str
) -> Version:
    """Marks the experiment as shipped in `proposed`, the version that sets its layer's defaults."""
    if proposed is current:
        if (earlier := current.shipped(experiment)) and earlier.arm == arm:
            return current
        proposed = _Edit(current, current.config, author, now_ms).finish("apply", note)
    ship = Ship(arm=arm, author=author, time_ms=proposed.time_ms, version=proposed.version)
    latest = latest_phase(proposed, experiment)
    phases = [each.model_copy(update={"ship": ship}) if each is latest else each for each in proposed.phases]
    return _with_phases(proposed, phases)


def _with_phases(version: Version, phases: list[Phase]) -> Version:
    # `model_copy` would also copy the cached properties, which hold the old phases.
    return Version(**{name: getattr(version, name) for name in Version.model_fields} | {"phases": phases})


def halt(
    current: Version,
    experiment: str,
    *,
    author: str,
    reason: str,
    evidence: JsonValue = None,
    phase: int | None = None,
    now_ms: int,
) -> Version:
    """Ends the running phase. Name the `phase` so that evidence against it cannot halt its successor."""
    latest = latest_phase(current, experiment)
    if latest.status != "running" or phase not in (None, latest.phase):
        return current
    edit = _Edit(current, current.config, author, now_ms)
    edit.end(latest, Halt(author=author, reason=reason, evidence=evidence))
    return edit.finish("halt", f"{experiment}: {reason}" if reason else experiment)


def pause_ramp(current: Version, experiment: str, *, author: str, reason: str, now_ms: int) -> Version:
    """The experiment goes on at its present traffic, and its guardrails can still halt it."""
    pause = Pause(author=author, reason=reason, time_ms=max(now_ms, current.time_ms))
    summary = f"{PAUSED}: {reason}" if reason else PAUSED
    return _with_pause(current, experiment, pause, summary, author, now_ms)


def resume_ramp(current: Version, experiment: str, *, author: str, now_ms: int) -> Version:
    return _with_pause(current, experiment, None, RESUMED, author, now_ms)


def _with_pause(
    current: Version, experiment: str, pause: Pause | None, summary: str, author: str, now_ms: int
) -> Version:
    phase = latest_phase(current, experiment)
    if phase.ramp is None:
        raise UnsafeEdit.of(
            f"{experiment} has no `ramp`, so its traffic changes only when someone raises it."
        )
    if phase.status != "running":
        raise UnsafeEdit.of(f"{experiment} is {phase.status}, so its ramp is over.")
    if phase.paused == bool(pause):
        return current
    edit = _Edit(current, current.config, author, now_ms)
    edit.record(phase, summary, ramp=phase.ramp.model_copy(update={"pause": pause}))
    return edit.finish("apply", "")


def remove_arm(
    current: Version,
    experiment: str,
    arm: str,
    *,
    author: str,
    reason: str,
    evidence: JsonValue = None,
    phase: int | None = None,
    now_ms: int,
) -> Version:
    """Stops a bandit drawing an arm for the rest of its phase. Removing the last one halts it.

    Like a halt, it is a fact about the phase and not part of the config, so no apply or rollback undoes it.
    """
    latest = latest_phase(current, experiment)
    if not latest.draws_per_request:
        raise UnsafeEdit.of(f"{experiment} is not a bandit, so it cannot lose one arm. Halt all of it.")
    if arm not in (arms := [each.name for each in latest.definition.arms]):
        raise InvalidConfig.of(f"{show(arm)} is not an arm of {experiment}. {suggest(arm, arms)}")
    if latest.status != "running" or phase not in (None, latest.phase) or arm in latest.removed_arms:
        return current
    if latest.open_arms == [arm]:
        return halt(current, experiment, author=author, reason=reason, evidence=evidence, now_ms=now_ms)
    edit = _Edit(current, current.config, author, now_ms)
    removed = RemovedArm(
        time_ms=edit.now_ms, version=current.version + 1, author=author, reason=reason, evidence=evidence
    )
    summary = f"arm {arm} removed" + f": {reason}" * bool(reason)
    edit.record(latest, summary, removed_arms=latest.removed_arms | {arm: removed})
    return edit.finish("halt", f"{experiment}: {summary}")


def rollback(current: Version, earlier: Version, *, author: str, now_ms: int) -> Version:
    """Restores the earlier config. It never fails: it starts nothing, and halts what cannot continue."""
    if canonical(current.config) == canonical(earlier.config):
        return current
    edit = _Edit(current, earlier.config, author, now_ms)
    for phase, entry in edit.running():
        if entry is None or entry.definition.status != "running":
            edit.end(phase)
        elif conflict := next(edit.conflicts(phase, entry), None):
            reason = f"rollback to version {earlier.version}: {conflict.field}: {conflict.message}"
            edit.end(phase, Halt(author=author, reason=reason))
        else:
            edit.update(phase, entry.definition)
    edit.release()
    for phase, _ in edit.running():
        if phase.layer and (shortage := edit.grow(phase.layer, phase)):
            reason = f"rollback to version {earlier.version}: {shortage.field}: {shortage.message}"
            edit.end(phase, Halt(author=author, reason=reason))
    version = edit.finish("rollback", f"to version {earlier.version}")
    ships = {phase.key: phase.ship for phase in earlier.phases if phase.ship}
    phases = [
        each if each.ship == (ship := ships.get(each.key)) else each.model_copy(update={"ship": ship})
        for each in version.phases
    ]
    return _with_phases(version, phases)


def _annotated(phase: Phase, experiment: Experiment) -> Phase:
    """An ended phase takes these fields from the config, so that they outlive its experiment's deletion."""
    notes = {name: getattr(experiment, name) for name in ("owner", "tags", "conclusion")}
    if experiment.status == "draft" or experiment.phase > phase.phase:
        # The config describes the next phase, so what it leaves out is not withdrawn from this one.
        notes = {name: value for name, value in notes.items() if value}
    if all(getattr(phase.definition, name) == value for name, value in notes.items()):
        return phase
    return phase.model_copy(update={"definition": phase.definition.model_copy(update=notes)})


class _Edit:
    """Builds the next version."""

    def __init__(self, current: Version, config: Config, author: str, now_ms: int) -> None:
        self.current, self.config, self.author = current, config, author
        # Nodes' clocks differ, and a phase must not end before it starts.
        self.now_ms = max(now_ms, current.time_ms)
        self.started: set[str] = set()
        self.entries = {entry.name: entry for entry in self.config.entries()}
        # Only running and new phases, since an edit can only annotate one that has ended.
        self.phases = {phase.key: phase for phase in self.current.running_phases}
        self.allocations = dict(self.current.allocations)

    def running(self) -> list[tuple[Phase, Entry | None]]:
        phases = self.phases.values()
        return [(phase, self.entries.get(phase.experiment)) for phase in phases if phase.status == "running"]

    def conflicts(self, phase: Phase, entry: Entry) -> Iterator[ErrorDetail]:
        if entry.definition.phase != phase.phase:
            yield ErrorDetail(
                (*entry.path, "phase"), f"going back to {entry.definition.phase} revives an old phase"
            )
        else:
            yield from unsafe_changes(phase, self.current.config, entry, self.config)

    def update_running(self) -> Iterator[ErrorDetail]:
        """Ends or updates each running phase."""
        for phase, entry in self.running():
            if entry is None or entry.definition.status == "stopped" or entry.definition.phase > phase.phase:
                self.end(phase)
                continue
            errors = list(self.conflicts(phase, entry))
            if entry.definition.status == "draft":
                errors.append(ErrorDetail((*entry.path, "status"), "going back to draft drops its units"))
            stop = "remove it" if phase.layer is None else "`status: stopped`"
            for error in errors:
                yield replace(
                    error,
                    message=f"{error.message} while phase {phase.phase} of {phase.experiment} is running. "
                    f"Undo that, or give {phase.experiment} `phase: {phase.phase + 1}` or {stop}.",
                )
            if not errors:
                self.update(phase, entry.definition)

    def start(self) -> Iterator[ErrorDetail]:
        """Starts each phase that is new."""
        already_listed = {
            (entry.name, entry.definition.phase)
            for entry in self.current.config.entries()
            if entry.definition.status == "running"
        }
        for name, entry in self.entries.items():
            number, latest = entry.definition.phase, self.current.phase(name)
            if entry.definition.status != "running":
                continue
            if latest is None or number > latest.phase:
                self.begin(entry)
                if entry.layer is None:
                    yield from self.check_new_holdout()
            # A file that still lists a halted phase as running is accepted, and the phase stays ended.
            elif latest.status != "running" and (name, number) not in already_listed:
                yield ErrorDetail(
                    (*entry.path, "phase"),
                    f"phase {latest.phase} of {name} has ended, so phase {number} cannot run. "
                    f"Set `phase: {latest.phase + 1}` to start afresh.",
                )

    def check_new_holdout(self) -> Iterator[ErrorDetail]:
        before = self.current.config.holdout if self.current.holdout else None
        after = self.config.holdout
        affected = [phase.experiment for phase, _ in self.running() if phase.experiment not in self.started]
        if after and affected and holds_out_more(before, after):
            yield ErrorDetail(
                ("holdout",),
                f"a new or larger holdout takes units out of running experiments: {show(affected)}. "
                "Raise the `phase` of each, or stop them, in the same apply.",
            )

    def release(self) -> None:
        """Frees buckets. A halted phase keeps its own until the config stops, moves or restarts it."""
        for layer in self.allocations | dict.fromkeys(self.config.layers):
            allocation = self.allocations.get(layer) or Allocation()
            allocation = allocation.without_reserves(
                [name for name in allocation.reserved if not self.keeps_reserve(name)]
            )
            self.allocations[layer] = allocation.keeping(
                name
                for name in allocation.held
                if (entry := self.entries.get(name))
                and (entry.layer, entry.definition.status) == (layer, "running")
                and name not in self.started
            )

    def keeps_reserve(self, name: str) -> bool:
        """A ramp that now ends lower gives up its reserve, so that the same edit can use the difference."""
        before = self.current.latest_phases[name]
        phase = self.phases.get(before.key)
        if phase is None or phase.status != "running":
            return False
        return phase.definition.final_traffic >= before.definition.final_traffic

    def allocate(self) -> Iterator[ErrorDetail]:
        self.release()
        running = {phase.experiment: phase for phase, _ in self.running()}
        for layer_name, layer in self.config.layers.items():
            for phase in filter(None, map(running.get, layer.experiments)):
                if phase.layer == layer_name and (shortage := self.grow(layer_name, phase)):
                    yield shortage

    def grow(self, layer: str, phase: Phase) -> ErrorDetail | None:
        """Gives a running phase the buckets for its traffic and its ramp, unless too few are free."""
        allocation, name, experiment = self.allocations[layer], phase.experiment, phase.definition
        held, final = bucket_count(experiment.traffic), bucket_count(experiment.final_traffic)
        free, taken = size(allocation.free), allocation.taken_by(name)
        if final <= taken + free:
            self.allocations[layer] = allocation.growing(name, held, final - held)
            return None
        running = {each.experiment for each, _ in self.running()}
        halted = [each for each in allocation.held if each not in running]
        ramping = [each for each in allocation.reserved if each != name]
        return ErrorDetail(
            (*self.entries[name].path, *(("ramp", "to") if final > held else ("traffic",))),
            f"{experiment.final_traffic:g} oversubscribes layer {layer}: "
            f"{exact_percent(free / BUCKETS)} is still free. "
            f"Use at most {(taken + free) / BUCKETS:g}, or stop another experiment."
            + (f" Halted ones keep their share until stopped: {show(halted)}." if halted else "")
            + (f" Ramps reserve their last step's share from the start: {show(ramping)}." if ramping else ""),
        )

    def begin(self, entry: Entry) -> None:
        experiment = entry.definition
        phase = Phase(
            experiment=entry.name,
            phase=experiment.phase,
            layer=entry.layer,
            unit_type=entry.unit_type,
            definition=experiment,
            started_ms=self.now_ms,
            overridden=tuple(sorted(experiment.overrides)),
        )
        self.started.add(entry.name)
        self.record(
            phase, f"started at {exact_percent(phase.share)}", ramp=self.ramp_state(phase, experiment)
        )

    def ramp_state(self, phase: Phase, definition: Experiment) -> RampState | None:
        """Each rise in traffic begins a step, whoever made it. No edit lifts a pause."""
        if definition.ramp is None:
            return None
        if phase.ramp is None:
            return RampState(first_traffic=definition.traffic, since_ms=self.now_ms)
        rose = bucket_count(definition.traffic) > bucket_count(phase.definition.traffic)
        return phase.ramp.model_copy(update={"since_ms": self.now_ms}) if rose else phase.ramp

    def update(self, phase: Phase, definition: Experiment) -> None:
        before = phase.definition
        if canonical(before) == canonical(definition):
            return
        edited = [name for name, value in definition if canonical(value) != canonical(getattr(before, name))]
        details = {
            "traffic": f"{exact_percent(before.traffic)} → {exact_percent(definition.traffic)}",
            "warmup": f"{before.warmup or 'none'} → {definition.warmup or 'none'}",
        }
        summary = ", ".join(f"{name} {details.get(name, 'edited')}" for name in edited)
        overridden = tuple(sorted({*phase.overridden, *definition.overrides}))
        ramp = self.ramp_state(phase, definition)
        self.record(phase, summary, definition=definition, overridden=overridden, ramp=ramp)

    def end(self, phase: Phase, halt: Halt | None = None) -> None:
        status = "halted" if halt else "stopped"
        summary = f"{status}: {halt.reason}" if halt and halt.reason else status
        metrics = self.current.metrics_of(phase)
        self.record(phase, summary, status=status, halt=halt, ended_ms=self.now_ms, final_metrics=metrics)
        if phase.layer in self.allocations:
            self.allocations[phase.layer] = self.allocations[phase.layer].without_reserves([phase.experiment])

    def record(self, phase: Phase, summary: str, **updates: object) -> None:
        change = Change(
            version=self.current.version + 1, time_ms=self.now_ms, author=self.author, summary=summary
        )
        self.phases[phase.key] = phase.model_copy(update={**updates, "changes": (*phase.changes, change)})

    def all_phases(self) -> list[Phase]:
        running, edited = self.current.running_phases, list(self.phases.values())
        replaced = {id(before): after for before, after in zip(running, edited, strict=False)}
        for name, entry in self.entries.items():
            if (latest := self.current.phase(name)) and name not in self.started:
                replaced[id(latest)] = _annotated(replaced.get(id(latest), latest), entry.definition)
        return [replaced.get(id(phase), phase) for phase in self.current.phases] + edited[len(running) :]

    def finish(self, action: Action, note: str) -> Version:
        number = self.current.version + 1
        touched = [phase for phase in self.phases.values() if phase.changes[-1].version == number]
        listed = [f"{phase.experiment} {phase.changes[-1].summary}" for phase in touched[:3]]
        if len(touched) > len(listed):
            listed.append(f"{len(touched) - len(listed)} more")
        clauses = [*([note] if note else listed), *change_notes.clauses(self.current.config, self.config)]
        version = Version(
            version=number,
            time_ms=self.now_ms,
            author=self.author,
            action=action,
            note="; ".join(clauses),
            config=self.config,
            phases=self.all_phases(),
            allocations=self.allocations,
        )
        if self.current.file is None:
            return version
        return version.model_copy(update={"file": drift.after_edit(self.current.file, self.current, version)})
