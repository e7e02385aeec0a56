"""Pydantic's findings about a config, reworded to name the value and the way forward."""

from collections.abc import Mapping

from pydantic_core import ErrorDetails

from evenhand.config import Arm, Config, Experiment, Guardrail, Holdout, Layer, Metric, Window
from evenhand.fields import Model
from evenhand.problems import FieldPath, Problem, show, suggest
from evenhand.targeting import Comparison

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

# The model at each kind of place, with None for a name or an index.
_EXPERIMENT = ("layers", None, "experiments", None)
_MODELS: Mapping[tuple[str | None, ...], type[Model]] = {
    (): Config,
    ("holdout",): Holdout,
    ("metrics", None): Metric,
    ("metrics", None, "window"): Window,
    ("layers", None): Layer,
    _EXPERIMENT: Experiment,
    (*_EXPERIMENT, "arms", None): Arm,
    (*_EXPERIMENT, "targeting", None): Comparison,
    (*_EXPERIMENT, "guardrails", None): Guardrail,
}


def reword(error: ErrorDetails) -> Problem:
    path = tuple(step for step in error["loc"] if step != "[key]")
    value = show(error["input"])
    if error["type"] == "extra_forbidden":
        key = str(path[-1])
        return Problem(path, f"{show(key)} is not a known key. {suggest(key, _keys_at(path[:-1]))}")
    if template := _MESSAGES.get(error["type"]):
        return Problem(path, template.format(value=value, **error.get("ctx", {})))
    return Problem(path, f"{value} is not allowed. {error['msg']}.")


def _keys_at(path: FieldPath) -> list[str]:
    model = _MODELS[tuple(None if index % 2 else str(step) for index, step in enumerate(path))]
    return [field.alias or name for name, field in model.model_fields.items()]
