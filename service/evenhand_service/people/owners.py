"""Whether a principal may make a config change, judged only by the versions before and after it."""

from collections.abc import Iterator

from evenhand.config.fields import canonical
from evenhand.config.model import Config, Layer
from evenhand.errors import ErrorDetail
from evenhand.versions import drift
from evenhand.versions.merge import differing, tree
from evenhand.versions.model import EMPTY_VERSION, Version
from evenhand_service.people.principal import Forbidden, Principal, lacking_role

_CHECKED_APART = {"layers", "metrics", "holdout", "retention"}
"""Every other top-level field, including any that is added later, affects all layers."""


def check_change(principal: Principal, before: Version | None, after: Version) -> None:
    if reasons := refusals(principal, before, after):
        raise Forbidden(" ".join(["Nothing was changed.", *reasons]))


def refusals(principal: Principal, before: Version | None, after: Version) -> list[str]:
    """The reasons for which the change is refused. There are none if it is allowed."""
    if reason := lacking_role(principal, "editor"):
        return [reason]
    before = before or EMPTY_VERSION
    if principal.has("admin") or after is before:
        return []
    if after.action == "halt" and canonical(before.config) == canonical(after.config):
        return []
    old, new = before.config, after.config
    foreign = {name: layer for name, layer in old.layers.items() if not _may_change(principal, layer)}
    touched = _touched_layers(before, after)
    reasons = [not_owned(principal, old, name) for name in foreign if name in touched]
    reasons += _new_owners(principal, old, new, foreign)
    reasons += _shared_metrics(old, new, foreign)
    if old.retention != new.retention:
        reasons.append("Only an admin may change `retention`, since it deletes events.")
    if foreign:
        name, layer = next(iter(foreign.items()))
        reasons += [
            f"`{field}` affects every layer, and {_belongs(name, layer)}. Ask an admin."
            for field in _shared_fields(old, new, foreign, touched)
        ]
    return reasons or list(_settled_for_others(before, after, foreign))


def not_owned(principal: Principal, config: Config, name: str) -> str:
    """Why an editor may not change this layer, or "" if it may."""
    if (layer := config.layers.get(name)) is None or _may_change(principal, layer):
        return ""
    return f"{principal.name} is not an owner: {_belongs(name, layer)}. Ask an owner or an admin."


def _may_change(principal: Principal, layer: Layer) -> bool:
    return principal.has("admin") or not layer.owners or principal.is_among(layer.owners)


def _belongs(name: str, layer: Layer) -> str:
    return f"layer {name} belongs to {', '.join(layer.owners)}"


def _touched_layers(before: Version, after: Version) -> set[str | None]:
    """None stands for the holdout."""
    old, new = before.config, after.config
    touched: set[str | None] = {
        name for name, layer in old.layers.items() if canonical(layer) != canonical(new.layers.get(name))
    }
    # A phase can start, end or be shipped while its layer's config stays the same.
    for name, phase in after.latest_phases.items():
        was = before.phase(name)
        # Like a halt, a pause is open to every editor. Resuming is not.
        resumed = was and was.paused and not phase.paused
        if not was or resumed or (was.key, was.status, was.ship) != (phase.key, phase.status, phase.ship):
            touched.add(phase.layer)
    # Results are found by name, so whoever reuses a deleted experiment's name takes over its page.
    homes = {entry.name: entry.layer for entry in old.entries()}
    for entry in new.entries():
        if entry.name not in homes and (past := before.phase(entry.name)):
            touched.add(past.layer)
    return touched


def _new_owners(principal: Principal, old: Config, new: Config, foreign: dict[str, Layer]) -> Iterator[str]:
    for name, layer in new.layers.items():
        if name not in old.layers:
            if not _may_change(principal, layer):
                yield f"The new layer {name} must have {principal.name} among its owners, or have none."
        elif layer.owners and not old.layers[name].owners:
            yield f"Layer {name} is open to every editor, so only an admin may give it owners."


def _shared_metrics(old: Config, new: Config, foreign: dict[str, Layer]) -> Iterator[str]:
    for entry in old.entries():
        if entry.layer in foreign or (entry.layer is None and foreign):
            whose = _belongs(entry.layer, foreign[entry.layer]) if entry.layer else "it spans every layer"
            for metric in dict.fromkeys((entry.definition.primary, *entry.definition.guardrails)):
                changed = canonical(old.metrics.get(metric)) != canonical(new.metrics.get(metric))
                if changed and entry.definition.status != "stopped":
                    yield f"{entry.name} decides on the metric {metric}, and {whose}. Define a new metric."


def _settled_for_others(before: Version, after: Version, foreign: dict[str, Layer]) -> Iterator[str]:
    """Once a file agrees with a change made outside it, the next file that lacks the change undoes it."""
    if not (before.file and after.file and before.file.outside_changes):
        return
    old, new = tree(drift.config_of(before.file, before)), tree(drift.config_of(after.file, after))
    for path in dict.fromkeys(path[:2] for path in differing(old, new)):
        is_shared = path[0] == "retention" or (foreign and path[0] not in _CHECKED_APART)
        if is_shared or (path[0] == "layers" and path[1] in foreign):
            yield (
                f"This file takes over a change to {ErrorDetail(path, '').field} that was made outside it, "
                "and that is not yours to make. Apply only your own layers, with --layer."
            )


def _shared_fields(
    old: Config, new: Config, foreign: dict[str, Layer], touched: set[str | None]
) -> Iterator[str]:
    for field in sorted(Config.model_fields.keys() - _CHECKED_APART):
        if canonical(getattr(old, field)) != canonical(getattr(new, field)):
            yield field
    # A ship pins its layer's old defaults in the holdout, so each param there goes with its layer.
    theirs = set[str]().union(*(layer.parameters for layer in foreign.values()))
    if None in touched or _holdout(old, theirs) != _holdout(new, theirs):
        yield "holdout"


def _holdout(config: Config, parameters: set[str]) -> bytes:
    """The holdout, with only these of its params."""
    if config.holdout is None:
        return b""
    params = {name: value for name, value in config.holdout.params.items() if name in parameters}
    return canonical(config.holdout.model_copy(update={"params": params}))
