"""Applies a user's config by a three-way merge: only its changes from its base reach the current config.

The base of a file is the file last applied. The base of a copy, which states the `version` that it was
read from, is that version. Applying a copy is itself a change made outside the file.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from evenhand.config.loading import ConfigFile
from evenhand.config.model import Config
from evenhand.errors import ErrorDetail, InvalidConfig, UnsafeEdit
from evenhand.formatting import printable, show, suggest
from evenhand.versions import drift, edits
from evenhand.versions.merge import (
    ABSENT,
    ValuePath,
    differing,
    is_definition,
    merge,
    same,
    tree,
    value_at,
    with_layers,
)
from evenhand.versions.model import AppliedFile, OutsideChange, Version
from evenhand.versions.ramp_and_ship import SHIPPED

History = Callable[[int], Iterable[Version]]
"""Returns the versions from that number on, without any that have been lost."""

_LISTED = 3
_COPY_AGAIN = "Edit what `evenhand config show` prints now."


@dataclass(frozen=True)
class Applied:
    version: Version
    """This is the current version itself if nothing changes."""
    standing: list[str]
    """A sentence for each change made outside the file that remains in effect."""
    settled: list[str]
    """A sentence for each change made outside the file that the file now agrees with or replaces."""
    skipped: list[str] = field(default_factory=list)
    """A sentence for each edit of the file that lies outside the layers that were applied."""
    changed: bool = True
    """False if the config stays as it is, though a new version may record that the file now agrees."""


def apply_file(
    current: Version | None,
    file: ConfigFile,
    history: History,
    *,
    author: str,
    now_ms: int,
    may_be_copy: bool = True,
    layers: Collection[str] = (),
) -> Applied:
    """Raises `UnsafeEdit`, as for a value that both the file and another edit changed, or `InvalidConfig`.

    With `layers`, the rest of the file counts as being what was last applied.
    """
    for name in layers:
        if name not in file.config.layers:
            hint = suggest(name, file.config.layers)
            raise InvalidConfig.of(f"the file has no layer {show(name)}. {hint}")
    if current is None:
        config = with_layers(Config(), file.config, layers, ()) if layers else file.config
        first = edits.apply(None, config, author=author, now_ms=now_ms)
        recorded = first.model_copy(update={"file": AppliedFile(stated_version=file.version)})
        return Applied(recorded, [], [], _skipped(file.config, config))
    base, copied = merge_base(current, file if may_be_copy else ConfigFile(file.config), history, author)
    whole = file.config
    if layers:
        part = with_layers(drift.config_of(base, current), whole, layers, ())
        file = ConfigFile(part, base.stated_version)
    skipped = _skipped(whole, file.config)
    version = _merged(current, base, file.config, copied, author, now_ms)
    changed = version is not current
    if not changed and not copied and not same(drift.config_of(base, current), file.config):
        # The file now matches the config. Record that, or its next change to the value would be missed.
        version = edits.reapply(current, author=author, now_ms=now_ms)
    after = drift.after_apply(base, file.config, file.version, version)
    standing = _describe_drift(after, version, layers)
    if version is current:
        return Applied(current, standing, [], skipped, changed)
    settled = list(_resolved_drift(base, after, current, version))
    if base.reverts:
        old, new = tree(current.config), tree(version.config)
        kept = tuple(
            each for each in base.reverts if same(value_at(old, each.path), value_at(new, each.path))
        )
        undone = (each for each in base.reverts if each not in kept)
        settled += [f"the file undoes {_by(each)} on {_field(each.path)}" for each in undone]
        after = after.model_copy(update={"reverts": kept})
    listed = settled[:_LISTED] + [f"{len(settled) - _LISTED} more"] * (len(settled) > _LISTED)
    updates = {"edited_from": copied} if copied else {"file": after}
    return Applied(
        version.model_copy(update={"note": "; ".join(filter(None, [version.note, *listed])), **updates}),
        standing,
        [f"{clause[0].upper()}{clause[1:]}." for clause in settled],
        skipped,
        changed,
    )


def merge_base(
    current: Version, file: ConfigFile, history: History, author: str
) -> tuple[AppliedFile, int | None]:
    """What the file is compared with, and the version that it is a copy of, if it is one."""
    copied = _copied_version(current, file)
    return _base_of_copy(current, copied, history, author) if copied else _last_file(current, history), copied


def _skipped(whole: Config, applied: Config) -> list[str]:
    """A file may hold only some layers, so what it leaves out or at its default is no edit."""
    if whole is applied:
        return []
    stated, defaults = tree(whole), tree(Config())
    paths = dict.fromkeys(path[:2] for path in differing(tree(applied), stated))
    return [
        f"The file also changes {_field(path)}, which is not applied with these layers."
        for path in paths
        if not same(value_at(stated, path), value_at(defaults, path))
    ]


def describe_drift(version: Version) -> list[str]:
    """A sentence for each recorded difference from the file last applied."""
    return _describe_drift(version.file, version) if version.file else []


def _merged(
    current: Version, base: AppliedFile, config: Config, copied: int | None, author: str, now_ms: int
) -> Version:
    if not base.outside_changes:
        return edits.apply(current, config, author=author, now_ms=now_ms)
    merged, conflicts = merge(drift.config_of(base, current), current.config, config)
    if conflicts:
        advice = f"This is a copy of version {copied}. {_COPY_AGAIN}" if copied else ""
        raise UnsafeEdit(describe_conflicts(conflicts, base, current, config, advice))
    try:
        return edits.apply(current, merged, author=author, now_ms=now_ms)
    except InvalidConfig as error:
        # The errors may mention values that are not in the file, so say where those came from.
        unmerged = current.model_copy(update={"config": merged})
        standing = _describe_drift(drift.after_apply(base, config, None, unmerged), unmerged)
        context = [
            ErrorDetail((), f"This counts a change made outside the file: {each}") for each in standing
        ]
        raise UnsafeEdit([*error.details, *context]) from None


def _copied_version(current: Version, file: ConfigFile) -> int | None:
    """The version that the file is a copy of. None if it has no `version`, or has another server's."""
    if file.version is None or file.version > current.version:
        return None
    return None if current.file and current.file.stated_version == file.version else file.version


def _base_of_copy(current: Version, number: int, history: History, author: str) -> AppliedFile:
    """The merge base of a copy: its version, plus what the same author has already applied from it."""
    versions = iter([current] if number == current.version else history(number))
    if (start := next(versions, None)) is None or start.version != number:
        raise UnsafeEdit.of(f"version {number} is no longer in the history. {_COPY_AGAIN}")
    return _replay(
        start, versions, current, lambda _, after: (after.edited_from, after.author) == (number, author)
    )


def _last_file(current: Version, history: History) -> AppliedFile:
    """The file last applied. Format 1 did not store it, so it is then reconstructed from the history."""
    if current.file:
        return current.file
    versions = iter(history(1))
    start = next(versions, current)
    file_author = start.author

    def from_file(before: Version, after: Version) -> bool:
        nonlocal file_author
        if after.format > 1 or after.action != "apply" or SHIPPED in after.note:
            return False
        # Format 1 records a ramp and an edited copy as it does a file, so the author has to tell them apart.
        if after.author != file_author and (
            after.author in ("admin", "dashboard") or _is_ramp(before, after)
        ):
            return False
        file_author = after.author
        return True

    return _replay(start, versions, current, from_file)


def _is_ramp(before: Version, after: Version) -> bool:
    paths = differing(tree(before.config), tree(after.config))
    return [path[::2] for path in paths] == [("layers", "experiments", "traffic")]


def _replay(
    before: Version, later: Iterable[Version], current: Version, from_file: Callable[[Version, Version], bool]
) -> AppliedFile:
    """Replays the history up to `current`, starting from a file that equals the config of `before`."""
    file = AppliedFile()
    for after in later:
        if after.version > current.version:
            break
        # Where versions are missing, nothing shows that the changes were the file's.
        own = after.version == before.version + 1 and from_file(before, after)
        file = (drift.after_unrecorded_apply if own else drift.after_edit)(file, before, after)
        before = after
    return file


def describe_conflicts(
    paths: Iterable[ValuePath], base: AppliedFile, current: Version, config: Config, advice: str
) -> Iterator[ErrorDetail]:
    changes, now, wanted = drift.by_path(base), tree(current.config), tree(config)
    for path in paths:
        theirs, ours = value_at(now, path), value_at(wanted, path)
        keep = (
            "Remove it from the file" if theirs is ABSENT else f"Write {show_value(path, theirs)} in the file"
        )
        remedy = advice or f"{keep} to keep that. Once that is applied, the file can change it again."
        made = _by(drift.origin(changes, path) or current)
        yield ErrorDetail(
            path,
            f"{made} {_setting(path, theirs)}, and this file would have {_setting(path, ours)}. {remedy}",
        )


def _describe_drift(file: AppliedFile, version: Version, layers: Collection[str] = ()) -> list[str]:
    if not file.outside_changes:
        return []
    now, stated = tree(version.config), tree(drift.config_of(file, version))
    return [
        f"{_field(change.path)}: {_by(change)} "
        + _difference(change.path, value_at(now, change.path), value_at(stated, change.path))
        for change in file.outside_changes
        if not layers or change.path[:2] in [("layers", name) for name in layers]
    ]


def _resolved_drift(
    base: AppliedFile, after: AppliedFile, current: Version, version: Version
) -> Iterator[str]:
    if not base.outside_changes:
        return
    remaining, old, new = drift.by_path(after), tree(current.config), tree(version.config)
    for change in base.outside_changes:
        if not drift.origin(remaining, change.path):
            verb = (
                "agrees with" if same(value_at(old, change.path), value_at(new, change.path)) else "replaces"
            )
            yield f"the file {verb} version {change.version} on {_field(change.path)}"


def _by(change: OutsideChange | Version) -> str:
    return f"version {change.version}, by {printable(change.author)},"


def _difference(path: ValuePath, now: object, stated: object) -> str:
    if stated is ABSENT:
        return f"{'added it' if is_definition(path) else _setting(path, now)}. The file lacks it."
    if now is ABSENT and is_definition(path):
        return "removed it. The file still has it."
    return f"{_setting(path, now)}. The file has {show_value(path, stated)}."


def _setting(path: ValuePath, value: object) -> str:
    return "removed it" if value is ABSENT else f"set it to {show_value(path, value)}"


def show_value(path: ValuePath, value: object) -> str:
    """A definition is shown without the keys that it does not use."""
    if is_definition(path) and isinstance(value, dict):
        return show({key: each for key, each in value.items() if each is not None})
    return show(value)


def _field(path: ValuePath) -> str:
    return ErrorDetail(path, "").field
