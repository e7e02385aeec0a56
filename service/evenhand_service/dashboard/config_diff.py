"""What differs between two configs, setting by setting."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from evenhand.config.fields import canonical
from evenhand.errors import ErrorDetail, FieldPath

_ABSENT = object()


@dataclass(frozen=True)
class Difference:
    field: str
    before: str | None
    """As a config file could spell it, or None where the setting does not exist."""
    after: str | None


def differences(before: object, after: object, path: FieldPath = ()) -> Iterator[Difference]:
    old, new = _members(before), _members(after)
    # An added or removed layer is expanded, so that each of its experiments has a row.
    expanded = len(path) < 4 and path[:1] == ("layers",) and (old or new)
    if expanded or (old is not None and new is not None):
        old, new = old or {}, new or {}
        for name in old | new:
            yield from differences(old.get(name, _ABSENT), new.get(name, _ABSENT), (*path, name))
    elif before is _ABSENT or after is _ABSENT or canonical(before) != canonical(after):
        yield Difference(ErrorDetail(path, "").field, _shown(before), _shown(after))


def _members(value: object) -> dict[str, object] | None:
    if isinstance(value, BaseModel):
        return {field.alias or name: getattr(value, name) for name, field in type(value).model_fields.items()}
    return value if isinstance(value, dict) else None


def _shown(value: object) -> str | None:
    if value is _ABSENT:
        return None
    if isinstance(value, BaseModel):
        settings = value.model_dump(mode="json", exclude_defaults=True)
        return "\n".join(f"{name}: {_shown(each)}" for name, each in settings.items()) or "{}"
    return json.dumps(value, ensure_ascii=False, default=to_jsonable_python)
