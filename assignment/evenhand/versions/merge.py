"""The difference between two configs, and the three-way merge of configs, value by value.

A list, a param's value, a metric, a targeting rule and a guardrail are each one value.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from evenhand.config.fields import canonical
from evenhand.config.loading import from_tree
from evenhand.config.model import Config

ValuePath = tuple[str, ...]
ABSENT: Any = object()

# The maps whose members are compared one by one, with None for a name.
_LAYER = ("layers", None)
_EXPERIMENT = (*_LAYER, "experiments", None)
_MAPS = {
    (),
    ("metrics",),
    ("holdout",),
    ("holdout", "params"),
    ("layers",),
    _LAYER,
    (*_LAYER, "defaults"),
    (*_LAYER, "experiments"),
    _EXPERIMENT,
    *((*_EXPERIMENT, key) for key in ("targeting", "overrides", "guardrails")),
}


def tree(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.model_dump(mode="json").items() if value is not None}


def value_at(value: Any, path: ValuePath) -> Any:
    for key in path:
        value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def same(one: object, other: object) -> bool:
    return one is other if one is ABSENT or other is ABSENT else canonical(one) == canonical(other)


def differing(one: Any, other: Any, path: ValuePath = ()) -> Iterator[ValuePath]:
    """The paths at which two trees differ. A map that only one of them has is a single difference."""
    if same(one, other):
        return
    if one is ABSENT or other is ABSENT or _shape(path) not in _MAPS:
        yield path
        return
    for key in one | other:
        yield from differing(one.get(key, ABSENT), other.get(key, ABSENT), (*path, key))


def merge(base: Config, current: Config, file: Config) -> tuple[Config, list[ValuePath]]:
    """`current` with the changes from `base` to `file`, and the conflicts, which take the file's value."""
    merger = _Merger()
    return from_tree(merger.merge(tree(base), tree(current), tree(file), ())), merger.conflicts


def with_layers(config: Config, source: Config, layers: Collection[str], known: Collection[str]) -> Config:
    """`config` with these layers as in `source`, and the metrics that they use which are not yet `known`."""
    taken = {name: source.layers[name] for name in layers if name in source.layers}
    used = {
        name
        for layer in taken.values()
        for each in layer.experiments.values()
        for name in (each.primary, *each.guardrails, *(each.metrics or ()))
    }
    added = {
        name: metric
        for name, metric in source.metrics.items()
        if name in used and name not in known and name not in config.metrics
    }
    kept = {name: layer for name, layer in config.layers.items() if name in taken or name not in layers}
    # Validated, since the parts together may pass a limit, and such a version could not be read back.
    return from_tree(dict(config) | {"layers": kept | taken, "metrics": config.metrics | added})


def is_definition(path: ValuePath) -> bool:
    """Whether the value is a whole layer, experiment, metric or holdout."""
    return _shape(path) in (_LAYER, _EXPERIMENT, ("holdout",)) or path[:-1] == ("metrics",)


def _shape(path: ValuePath) -> tuple[str | None, ...]:
    named = path[:1] == ("layers",)
    return tuple(None if named and index % 2 else key for index, key in enumerate(path))


@dataclass
class _Merger:
    conflicts: list[ValuePath] = field(default_factory=list)

    def merge(self, base: Any, current: Any, file: Any, path: ValuePath) -> Any:
        if same(base, file):
            return current
        if same(base, current) or same(current, file):
            return file
        shape = _shape(path)
        if base is ABSENT:
            return self._members({}, current, file, path)
        if shape == _EXPERIMENT:
            return self._experiment(base, current, file, path)
        if shape == ("holdout",):
            return self._holdout(base, current, file, path)
        if shape == _LAYER and file is ABSENT:
            # Deleting a layer ends its experiments, but conflicts with outside defaults or experiments.
            self.conflicts += [
                each
                for each in differing(base, current, path)
                if len(each) <= len(_EXPERIMENT) and value_at(current, each[len(path) :]) is not ABSENT
            ]
            return file
        return self._members(base, current, file, path)

    def _experiment(self, base: Any, current: Any, file: Any, path: ValuePath) -> Any:
        """A ramp and a stop belong to their phase, so deleting it or starting the next is no conflict."""
        if file is ABSENT:
            return file
        if file["phase"] > base["phase"]:
            if current is ABSENT:
                return file
            if file["phase"] > current["phase"]:
                current = current | {key: file[key] for key in ("traffic", "status")}
        return self._members(base, current, file, path)

    def _holdout(self, base: Any, current: Any, file: Any, path: ValuePath) -> Any:
        """A renamed holdout is a new one, so it does not inherit the params that a ship pinned."""
        was, now, wanted = (value_at(each, ("name",)) for each in (base, current, file))
        if now == wanted:
            return self._members(base, current, file, path)
        if now != was:
            self.conflicts.append(path)
        return file

    def _members(self, base: Any, current: Any, file: Any, path: ValuePath) -> Any:
        if current is ABSENT or file is ABSENT or _shape(path) not in _MAPS:
            self.conflicts.append(path)
            return file
        merged = {
            key: self.merge(
                base.get(key, ABSENT), current.get(key, ABSENT), file.get(key, ABSENT), (*path, key)
            )
            for key in file | current
        }
        return {key: value for key, value in merged.items() if value is not ABSENT}
