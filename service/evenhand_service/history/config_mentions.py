"""Finding erased units in the config's history, which is never rewritten."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evenhand.config.model import Config
from evenhand.config.targeting import Comparison
from evenhand.protocol.records import unit_key
from evenhand.versions.model import Version
from evenhand_service.state.erasures import ConfigMention, ErasureRequest


class _Named(NamedTuple):
    unit: str
    unit_type: str | None
    """None where the field could mean a unit of any type."""
    field: str


class ConfigMentions:
    """Reads each version once, as a history may have thousands."""

    def __init__(self) -> None:
        self.next_version = 1
        self._first_versions: dict[_Named, int] = {}

    def add(self, versions: Iterable[Version]) -> None:
        for version in versions:
            for config in filter(None, (version.config, version.file.config if version.file else None)):
                for named in _named(config):
                    self._first_versions.setdefault(named, version.version)
            self.next_version = version.version + 1

    def of(self, request: ErasureRequest) -> tuple[ConfigMention, ...]:
        indices = {key: index for index, key in reversed(list(enumerate(request.keys)))}
        return tuple(
            ConfigMention(index=indices[key], field=field, version=version)
            for (unit, unit_type, field), version in self._first_versions.items()
            if unit_type in (None, request.unit_type)
            and (key := unit_key(request.unit_type, unit)) in indices
        )


def _named(config: Config) -> Iterator[_Named]:
    for unit in config.exclude_units:
        yield _Named(unit, None, "exclude_units")
    for entry in config.entries():
        path = ".".join(map(str, entry.path))
        for unit in entry.definition.overrides:
            yield _Named(unit, entry.unit_type, f"{path}.overrides")
        for attribute, rule in entry.definition.targeting.items():
            values = (rule.not_in or ()) if isinstance(rule, Comparison) else rule
            for value in values if isinstance(values, tuple) else (values,):
                if type(value) in (str, int):
                    yield _Named(str(value), None, f"{path}.targeting.{attribute}")
