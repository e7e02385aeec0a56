"""Create, edit, start, stop and delete an experiment, and define a metric, as pure edits of the config.

All go through `edits.apply`, so they are refused wherever the same change in a file would be, and they
stand until the file changes the same value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evenhand.config.fields import canonical
from evenhand.config.loading import check_limits, from_tree
from evenhand.config.model import DEFAULT_UNIT_TYPE, Config, Entry, Params
from evenhand.config.yaml_writer import concise
from evenhand.errors import ErrorDetail, InvalidConfig, NotFound, UnsafeEdit
from evenhand.formatting import show, suggest
from evenhand.versions import edits
from evenhand.versions.merge import merge
from evenhand.versions.model import EMPTY_VERSION, AppliedFile, Version

BEFORE_ANY_FILE = EMPTY_VERSION.model_copy(update={"file": AppliedFile()})
"""The base of a first edit that is not a file's. The first file is then merged with it."""


@dataclass(frozen=True)
class Placement:
    """An experiment's layer. The layer is created, with `unit_type`, if it does not exist."""

    layer: str
    unit_type: str = DEFAULT_UNIT_TYPE
    defaults: Params = field(default_factory=dict)
    """These are added to the layer's own."""


def find(current: Version, name: str) -> Entry:
    """The experiment as configured. One that ran and was then deleted is given as stopped."""
    entries = {entry.name: entry for entry in current.config.entries()}
    if name in entries:
        return entries[name]
    if (phase := current.phase(name)) is None:
        raise NotFound(f"No experiment is named {show(name)}. {suggest(name, entries)}")
    stopped = phase.definition.model_copy(update={"status": "stopped"})
    return Entry(name, phase.layer, phase.unit_type, stopped)


def next_phase(current: Version, name: str) -> int:
    """The number of the phase that starting the experiment would begin."""
    latest = current.phase(name)
    return max(find(current, name).definition.phase, latest.phase + 1 if latest else 1)


def create(
    current: Version,
    name: str,
    placement: Placement,
    definition: Mapping[str, Any],
    *,
    author: str,
    now_ms: int,
) -> Version:
    if current.phase(name) or any(entry.name == name for entry in current.config.entries()):
        message = f"there is already an experiment named {show(name)}. Choose another name."
        raise InvalidConfig([ErrorDetail(("layers", placement.layer, "experiments", name), message)])
    note = f"{name}: saved as a draft" if definition.get("status") == "draft" else ""
    config = _placed(current, name, placement, definition)
    _check_limits(current.config, config)
    return edits.apply(current, config, author=author, now_ms=now_ms, note=note)


def update(
    current: Version,
    name: str,
    changes: Mapping[str, Any],
    placement: Placement | None = None,
    *,
    author: str,
    now_ms: int,
) -> Version:
    """Sets these keys of the experiment, and keeps all others."""
    entry = find(current, name)
    layer = _layer_of(entry)
    definition = {**entry.definition.model_dump(), **changes}
    config = _placed(current, name, placement or Placement(layer, entry.unit_type), definition)
    if changes != {"status": "stopped"}:
        _check_limits(current.config, config)
    # A phase that starts, changes or ends names itself in the history.
    latest = current.phase(name)
    touches_a_phase = changes.get("status") == "running" or (latest and latest.status == "running")
    verb = "stopped" if changes.get("status") == "stopped" else "edited"
    verb = "conclusion recorded" if list(changes) == ["conclusion"] else verb
    note = "" if touches_a_phase else f"{name}: {verb}"
    return edits.apply(current, config, author=author, now_ms=now_ms, note=note)


def starting(current: Version, name: str) -> dict[str, Any]:
    """The changes that start a draft, or begin a new phase of an experiment that has run."""
    changes: dict[str, Any] = {"status": "running", "phase": next_phase(current, name)}
    latest, experiment = current.phase(name), find(current, name).definition
    # A ramp's steps were earned by the last phase's data, so it begins at the bottom again.
    if latest and latest.ramp and experiment.ramp and experiment.traffic == latest.definition.traffic:
        changes["traffic"] = latest.ramp.first_traffic
    # The last phase keeps its conclusion, which would be read as the new one's.
    if latest and experiment.conclusion == latest.definition.conclusion != "":
        changes["conclusion"] = ""
    return changes


def stop(current: Version, name: str, *, author: str, now_ms: int) -> Version:
    """Ends the phase if it runs, and frees its buckets, which a halt does not."""
    edits.latest_phase(current, name)
    if find(current, name).definition.status != "running":
        return current
    return update(current, name, {"status": "stopped"}, author=author, now_ms=now_ms)


def delete_draft(current: Version, name: str, *, author: str, now_ms: int) -> Version:
    layer = _layer_of(find(current, name))
    if current.phase(name):
        raise UnsafeEdit.of(f"{name} has run, so it is no longer a draft. Stop it instead.")
    file = current.config.model_dump()
    del file["layers"][layer]["experiments"][name]
    return edits.apply(current, from_tree(file), author=author, now_ms=now_ms, note=f"{name}: draft deleted")


def define_metric(
    current: Version, name: str, definition: Mapping[str, Any], *, author: str, now_ms: int
) -> Version:
    file = current.config.model_dump()
    note = f"metric {name} {'edited' if name in file['metrics'] else 'defined'}"
    file["metrics"][name] = definition
    _check_limits(current.config, config := from_tree(file))
    return edits.apply(current, config, author=author, now_ms=now_ms, note=note)


def replace_config(current: Version, opened: Version, config: Config, *, author: str, now_ms: int) -> Version:
    """Applies what `config` changes from `opened`, so that later versions' changes stay."""
    merged, conflicts = merge(opened.config, current.config, config)
    if conflicts:
        message = f"someone else has changed this since version {opened.version}. Open the config again."
        raise UnsafeEdit(ErrorDetail(path, message) for path in conflicts)
    _check_limits(current.config, merged)
    return edits.apply(current, merged, author=author, now_ms=now_ms)


def _check_limits(old: Config, new: Config) -> None:
    """Edits must not grow a config until no file can state it."""
    stated = canonical(concise(new))
    if len(stated) > len(canonical(concise(old))):
        check_limits(stated.decode())


def _layer_of(entry: Entry) -> str:
    if entry.layer is None:
        raise UnsafeEdit.of(f"{entry.name} is the holdout. An admin changes it on the Config page.")
    return entry.layer


def _placed(current: Version, name: str, placement: Placement, definition: Mapping[str, Any]) -> Config:
    file = current.config.model_dump()
    for layer_name, layer in file["layers"].items():
        if layer_name != placement.layer:
            layer["experiments"].pop(name, None)
    new = {"unit_type": placement.unit_type, "defaults": {}, "experiments": {}}
    layer = file["layers"].setdefault(placement.layer, new)
    layer["defaults"] |= placement.defaults
    layer["experiments"][name] = definition
    return from_tree(file)
