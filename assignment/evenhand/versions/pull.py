"""What a file should state after a pull: the current config, with the file's own unapplied edits."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from evenhand.config.loading import ConfigFile, from_tree
from evenhand.config.model import Config
from evenhand.errors import ErrorDetail, InvalidConfig, UnsafeEdit
from evenhand.formatting import show, suggest
from evenhand.versions import drift
from evenhand.versions.apply_file import History, describe_conflicts, merge_base, show_value
from evenhand.versions.merge import ABSENT, ValuePath, differing, merge, same, tree, value_at, with_layers
from evenhand.versions.model import Version

_VERSIONS_SEARCHED = 100
_ADVICE = "Undo one of the two, or pull with --force to take the server's value."


@dataclass(frozen=True)
class Pulled:
    file: ConfigFile
    changes: list[str]
    """A sentence for each value of the file that changes."""
    unapplied: list[str]
    """The fields in which the file keeps an edit of its own."""


def pull(
    current: Version,
    file: ConfigFile | None,
    history: History,
    *,
    author: str,
    layers: Collection[str] = (),
    force: bool = False,
) -> Pulled:
    """Raises `UnsafeEdit` where both changed one value, unless `force` gives the current config the say."""
    if file is None:
        whole = current.config
        _check_layers(layers, whole.layers)
        return Pulled(ConfigFile(with_layers(Config(), whole, layers, ()) if layers else whole), [], [])
    _check_layers(layers, current.config.layers | file.config.layers)
    base, copied = merge_base(current, file, history, author)
    last = drift.config_of(base, current)
    known = last.metrics | current.config.metrics
    stated = file.config
    if layers:
        stated = with_layers(last, stated, [name for name in layers if name in stated.layers], known)
    stated = _without_earlier_pulls(last, stated, current, history)
    merged, conflicts = merge(last, current.config, stated)
    if conflicts and not force:
        raise UnsafeEdit(describe_conflicts(conflicts, base, current, stated, _ADVICE))
    merged = _taking(merged, current.config, conflicts)
    unapplied = [ErrorDetail(path, "").field for path in differing(tree(current.config), tree(merged))]
    if layers:
        merged = with_layers(file.config, merged, layers, last.metrics)
    old, new = tree(file.config), tree(merged)
    changes = [_change(path, value_at(old, path), value_at(new, path)) for path in differing(old, new)]
    return Pulled(ConfigFile(merged, current.version if copied else file.version), changes, unapplied)


def _check_layers(layers: Iterable[str], known: Collection[str]) -> None:
    for name in layers:
        if name not in known:
            raise InvalidConfig.of(f"there is no layer {show(name)}. {suggest(name, known)}")


def _without_earlier_pulls(last: Config, file: Config, current: Version, history: History) -> Config:
    """A value that the server has had since the file was applied came from a pull, and is out of date."""
    base, stated = tree(last), tree(file)
    paths = differing(stated, tree(current.config))
    edited = [path for path in paths if not same(value_at(stated, path), value_at(base, path))]
    if not edited:
        return file
    recent = list(history(max(1, current.version - _VERSIONS_SEARCHED)))

    def was_pulled(path: ValuePath) -> bool:
        for version in reversed(recent):
            applied = version.file and drift.config_of(version.file, version)
            if not applied or not same(_value(applied, path), value_at(base, path)):
                return False
            if same(_value(version.config, path), value_at(stated, path)):
                return True
        return False

    return _taking(file, current.config, filter(was_pulled, edited))


def _value(config: Config, path: ValuePath) -> Any:
    """As in `tree(config)`, without dumping the rest."""
    only: Any = True
    for key in reversed(path):
        only = {key: only}
    value = value_at(config.model_dump(mode="json", include=only), path)
    return ABSENT if value is None and len(path) == 1 else value


def _taking(config: Config, source: Config, paths: Iterable[ValuePath]) -> Config:
    values, taken = tree(config), tree(source)
    for path in paths:
        # Where a map that holds the value is missing, the whole of it is taken.
        while value_at(values, path[:-1]) is ABSENT:
            path = path[:-1]
        parent = reduce(getitem, path[:-1], values)
        if (value := value_at(taken, path)) is ABSENT:
            parent.pop(path[-1], None)
        else:
            parent[path[-1]] = value
    return from_tree(values)


def _change(path: ValuePath, old: object, new: object) -> str:
    field = ErrorDetail(path, "").field
    if old is ABSENT or new is ABSENT:
        return f"{field}: {'added' if old is ABSENT else 'removed'}"
    return f"{field}: {show_value(path, old)} → {show_value(path, new)}"
