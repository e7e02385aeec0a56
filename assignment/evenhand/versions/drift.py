"""How the config has drifted from the file last applied: which values differ, and who changed each."""

from collections.abc import Mapping

from evenhand.config.model import Config
from evenhand.versions.merge import ValuePath, differing, merge, tree
from evenhand.versions.model import AppliedFile, OutsideChange, Version

_MAX_REVERTS = 100


def config_of(file: AppliedFile, version: Version) -> Config:
    return file.config or version.config


def by_path(file: AppliedFile) -> dict[ValuePath, OutsideChange]:
    return {change.path: change for change in file.outside_changes}


def origin(changes: Mapping[ValuePath, OutsideChange], path: ValuePath) -> OutsideChange | None:
    """The change to that value or to a map that holds it, or else the latest change within it."""
    for length in range(len(path), 0, -1):
        if change := changes.get(path[:length]):
            return change
    within = (change for change in changes.values() if change.path[: len(path)] == path)
    return max(within, key=lambda change: change.version, default=None)


def after_edit(file: AppliedFile, before: Version, after: Version) -> AppliedFile:
    """Updates the drift for `after`, a version whose changes were made outside the file."""
    if before.config is after.config:
        return file
    edited = {
        path: OutsideChange(path=path, version=after.version, author=after.author)
        for path in differing(tree(before.config), tree(after.config))
    }
    recorded = _record(config_of(file, before), file.stated_version, after, edited, by_path(file))
    remaining = by_path(recorded)
    reverts = {change.path: change for change in file.reverts if change.path not in edited} | {
        path: change for path, change in edited.items() if not origin(remaining, path)
    }
    return recorded.model_copy(update={"reverts": tuple(reverts.values())[-_MAX_REVERTS:]})


def after_apply(
    file: AppliedFile, applied: Config, stated_version: int | None, after: Version
) -> AppliedFile:
    """Updates the drift for `after`, a version that merged the file `applied`."""
    return _record(applied, stated_version, after, by_path(file))


def after_unrecorded_apply(file: AppliedFile, before: Version, after: Version) -> AppliedFile:
    """Like `after_apply`, for a file that was not stored. Only the changed values are attributed to it."""
    applied, _ = merge(before.config, config_of(file, before), after.config)
    return after_apply(file, applied, file.stated_version, after)


def _record(
    applied: Config, stated_version: int | None, version: Version, *known: Mapping[ValuePath, OutsideChange]
) -> AppliedFile:
    """Attributes each difference to the first of `known` that has a change for its path."""
    changes = []
    for path in differing(tree(applied), tree(version.config)):
        source = next(filter(None, (origin(each, path) for each in known)), None) or version
        changes.append(OutsideChange(path=path, version=source.version, author=source.author))
    return AppliedFile(
        config=applied if changes else None, stated_version=stated_version, outside_changes=tuple(changes)
    )
