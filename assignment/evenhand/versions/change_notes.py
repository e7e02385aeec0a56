"""Describes changes to layer defaults, owners, excluded units and retention, for the history and the plan."""

from collections.abc import Iterator

from evenhand.config.fields import canonical
from evenhand.config.model import Config, Params
from evenhand.formatting import printable, show

_LISTED_UNITS = 5


def clauses(old: Config, new: Config) -> Iterator[str]:
    """The clauses of a version's note. Every changed default is named, however many there are."""
    for name, layer in old.layers.items():
        defaults = new.layers[name].defaults if name in new.layers else {}
        for key, before, after in changed_values(layer.defaults, defaults):
            yield f"default {key} of layer {name} {before} → {after}"
        if name in new.layers and (owners := new.layers[name].owners) != layer.owners:
            yield f"owners of layer {name} {show(layer.owners)} → {show(owners)}"
    for units, verb in changed_exclusions(old, new):
        yield f"results {verb} {units}"
    if old.retention != new.retention:
        deleted = ", so older events are deleted" if shortens_retention(old, new) else ""
        yield f"retention {retention(old)} → {retention(new)}{deleted}"


def retention(config: Config) -> str:
    return config.retention or "for ever"


def shortens_retention(old: Config, new: Config) -> bool:
    before, after = old.retention_ms, new.retention_ms
    return after is not None and (before is None or after < before)


def changed_values(old: Params, new: Params) -> Iterator[tuple[str, str, str]]:
    """Each param that differs, with its old and new value."""
    for key in old | new:
        if key not in old or key not in new or canonical(old[key]) != canonical(new[key]):
            before, after = (show(each[key]) if key in each else "unset" for each in (old, new))
            yield printable(key), before, after


def changed_exclusions(old: Config, new: Config) -> Iterator[tuple[str, str]]:
    """The units that enter or leave `exclude_units`, and what results now do with them."""
    before, after = set(old.exclude_units), set(new.exclude_units)
    for units, verb in ((after - before, "now leave out"), (before - after, "again count")):
        if units:
            listed, more = sorted(units)[:_LISTED_UNITS], len(units) - _LISTED_UNITS
            yield ", ".join(map(show, listed)) + (f" and {more} more" if more > 0 else ""), verb
