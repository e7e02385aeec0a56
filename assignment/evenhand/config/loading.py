"""Loads a config file's text into a `Config`, or reports all of its errors with their line numbers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evenhand.config.directory import Directory
from evenhand.config.fields import Model
from evenhand.config.metrics import Guardrail, Metric, Side, Window
from evenhand.config.model import Arm, Config, Experiment, Holdout, Layer, Ramp
from evenhand.config.targeting import Comparison
from evenhand.config.validation import check
from evenhand.config.yaml_reader import Document, check_size
from evenhand.errors import MAX_DETAILS, MAX_ERRORS_READ, ErrorDetail, FieldPath, InvalidConfig
from evenhand.formatting import show, suggest

MAX_DEFINITIONS = 25_000


@dataclass(frozen=True)
class ConfigFile:
    config: Config
    version: int | None = None
    """The `version` that an applied config is shown with, if the file has one."""


def decode(data: bytes) -> str:
    """Decodes a config file as UTF-8. Raises `InvalidConfig`."""
    check_size(data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidConfig.of("this is not UTF-8. Save the config as UTF-8.", line) from None


def load_config(text: str) -> Config:
    return load_file(text).config


def load_file(text: str, *, checked: bool = True) -> ConfigFile:
    """Reads YAML 1.2 or JSON. Raises `InvalidConfig`."""
    return load_document(Document(text), checked=checked)


def load_document(document: Document | Directory, *, checked: bool = True) -> ConfigFile:
    """Without `checked`, the rules that span fields are skipped, as they must be for a part of a config."""
    if document.root is None:
        # Most likely a truncated file, which must not read as "stop everything".
        raise InvalidConfig.of("the config is empty. To run no experiments, write `layers: {}`.")
    _check_definition_count(document.root)
    version = _take_applied_state(document.root)
    config, errors = _validate(document.root)
    # Where the model expects text, an unquoted 1.10 or 007 is read as it was written.
    if sum(document.take_as_text(error["loc"]) for error in errors if error["type"] == "string_type"):
        config, errors = _validate(document.root)

    reported = {replace(detail, message="") for detail in document.errors}
    invalid = (
        reword(each) for each in errors if document.locate(ErrorDetail(each["loc"], "")) not in reported
    )
    details = _add_lines(chain(document.errors, invalid), document)
    if checked and (valid := config or _valid_part(document.root, errors)):
        details += _add_lines(check(valid), document)
    if config is None or details:
        raise InvalidConfig(sorted(details, key=lambda detail: (detail.file or "", detail.line or 0)))
    return ConfigFile(config, version)


def from_tree(tree: object) -> Config:
    """A config from plain values that Evenhand has edited. Raises `InvalidConfig`."""
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InvalidConfig(map(reword, error.errors())) from None


def check_limits(text: str) -> None:
    """Only the limits on a file's size. Raises `InvalidConfig`."""
    _check_definition_count(Document(text).root)


@contextmanager
def with_lines(text: str) -> Iterator[None]:
    """Adds line numbers from the config's text to any `InvalidConfig` that is raised in the block."""
    try:
        yield
    except InvalidConfig as error:
        if any(detail.path and detail.line is None for detail in error.details):
            raise type(error)(_add_lines(error.details, Document(text))) from None
        raise


def _add_lines(details: Iterable[ErrorDetail], document: Document | Directory) -> list[ErrorDetail]:
    return [document.locate(each) for each in islice(details, MAX_DETAILS)]


def _validate(root: object) -> tuple[Config | None, list[ErrorDetails]]:
    try:
        return Config.model_validate(root), []
    except ValidationError as error:
        if (count := error.error_count()) > MAX_ERRORS_READ:
            raise InvalidConfig.of(
                f"there are {count:,} problems, too many to list. Check a part of the file."
            ) from None
        # pydantic also reports a list as too short when its items are invalid, so drop those errors.
        errors = error.errors(include_url=False)
        return None, [
            each
            for each in errors
            if each["type"] != "too_short" or len(each["input"]) < each["ctx"]["min_length"]
        ]


def _maps(parent: object, key: str) -> list[dict[str, Any]]:
    children = parent.get(key) if isinstance(parent, dict) else None
    values = children.values() if isinstance(children, dict) else ()
    return [child for child in values if isinstance(child, dict)]


def _check_definition_count(root: object) -> None:
    """Limits the definitions before validation, in which each invalid one costs kilobytes of memory."""
    layers = _maps(root, "layers")
    experiments = [experiment for layer in layers for experiment in _maps(layer, "experiments")]
    groups = [root.get("layers"), root.get("metrics")] if isinstance(root, dict) else []
    groups += [layer.get("experiments") for layer in layers]
    groups += [experiment.get(key) for experiment in experiments for key in ("targeting", "guardrails")]
    if (count := sum(len(each) for each in groups if isinstance(each, dict))) > MAX_DEFINITIONS:
        raise InvalidConfig.of(
            f"layers, metrics, experiments, targeting rules and guardrails come to {count:,}; "
            f"the limit is {MAX_DEFINITIONS:,}. Delete stopped experiments."
        )


def _take_applied_state(root: object) -> int | None:
    """An applied config is shown with its version and buckets. It can be sent back, but cannot set them."""
    version = root.pop("version", None) if isinstance(root, dict) else None
    for layer in _maps(root, "layers"):
        for experiment in _maps(layer, "experiments"):
            experiment.pop("buckets", None)
    return version if type(version) is int and version > 0 else None


def _valid_part(root: Any, errors: list[ErrorDetails]) -> Config | None:
    """The config without its malformed experiments, so that they do not hide errors in the others."""
    places = {error["loc"][:4] for error in errors}
    if any(len(place) < 4 or place[0::2] != ("layers", "experiments") for place in places):
        return None
    layers = {
        name: layer | {"experiments": dict(layer.get("experiments", {}))}
        for name, layer in root["layers"].items()
    }
    for _, layer, _, experiment in places:
        del layers[layer]["experiments"][experiment]
    with suppress(ValidationError):
        # The holdout is removed too, since only the removed experiments may define its params.
        return Config.model_validate(root | {"layers": layers, "holdout": None})
    return None


_MESSAGES = {
    "missing": "this is required. Add it.",
    "string_type": "{value} is not text. Write some, in quotes.",
    "float_type": "{value} is not a number. Write one without quotes or signs, such as 0.05 for 5%.",
    "int_type": "{value} is not a whole number. Write one without quotes, such as 2.",
    "bool_type": "{value} is not a boolean. Write true or false.",
    "dict_type": "{value} is not a map. Write `key: value` pairs, or {{}} for none.",
    "model_type": "{value} is not a map. Write `key: value` pairs.",
    "tuple_type": "{value} is not a list. Write one, as in [a, b].",
    "literal_error": "{value} is not allowed. Use {expected}.",
    "greater_than": "{value} is too low. Use more than {gt:g}.",
    "greater_than_equal": "{value} is too low. Use at least {ge:g}.",
    "less_than": "{value} is too high. Use less than {lt:g}.",
    "less_than_equal": "{value} is too high. Use at most {le:g}.",
    "too_short": "{value} is too short. List at least {min_length}.",
    "too_long": "this is too long. List at most {max_length}.",
    "string_too_short": "{value} is empty. Write a name.",
    "string_too_long": "{value} is too long. Use at most {max_length} characters.",
    "string_pattern_mismatch": (
        "{value} is not a name. Start with a letter or digit, then use those, `_`, `.` and `-`."
    ),
    "value_error": "{error}",
}

# The model at each path, where None stands for any name or index.
_EXPERIMENT = ("layers", None, "experiments", None)
_MODELS: Mapping[tuple[str | None, ...], type[Model]] = {
    (): Config,
    ("holdout",): Holdout,
    ("metrics", None): Metric,
    ("metrics", None, "window"): Window,
    ("metrics", None, "ratio", None): Side,
    ("metrics", None, "funnel", None): Side,
    ("layers", None): Layer,
    _EXPERIMENT: Experiment,
    (*_EXPERIMENT, "arms", None): Arm,
    (*_EXPERIMENT, "ramp"): Ramp,
    (*_EXPERIMENT, "guardrails", None): Guardrail,
}


def reword(error: ErrorDetails) -> ErrorDetail:
    path = tuple(step for step in error["loc"] if step != "[key]")
    value = show(error["input"])
    if error["type"] == "extra_forbidden":
        # The unknown key may itself be "[key]", which pydantic otherwise uses as a marker.
        path = error["loc"]
        key = str(path[-1])
        return ErrorDetail(path, f"{show(key)} is not a known key. {suggest(key, _keys_at(path[:-1]))}")
    if template := _MESSAGES.get(error["type"]):
        return ErrorDetail(path, template.format(value=value, **error.get("ctx", {})))
    return ErrorDetail(path, f"{value} is not allowed. {error['msg']}.")


def _keys_at(path: FieldPath) -> list[str]:
    shape = tuple(None if index % 2 else str(step) for index, step in enumerate(path))
    model = Comparison if shape[-2:] in (("targeting", None), ("where", None)) else _MODELS[shape]
    return [field.alias or name for name, field in model.model_fields.items()]
