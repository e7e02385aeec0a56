"""Writes a config as the YAML that a person would: in the model's order, and without default values."""

from typing import Any

import yaml

from evenhand.config.metrics import BUILT_IN
from evenhand.config.model import Config
from evenhand.config.yaml_reader import NUMBER


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# PyYAML quotes text that YAML 1.1 would misread. This adds what only YAML 1.2 would, such as 1e3.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", NUMBER, list("+-.0123456789"))


def to_yaml(config: Config, version: int | None = None) -> str:
    """Text that loads as `config`. With a `version`, applying it is an edit of that version."""
    return dump(({"version": version} if version else {}) | concise(config))


def concise(config: Config) -> dict[str, Any]:
    """The values that a file must state."""
    stated = config.model_dump(mode="json", exclude_defaults=True)
    metrics = stated.get("metrics", {})
    for name, metric in BUILT_IN.items():
        if config.metrics[name] == metric:
            metrics.pop(name, None)
    if not metrics:
        stated.pop("metrics", None)
    for layer in stated.get("layers", {}).values():
        for experiment in layer.get("experiments", {}).values():
            for name, guardrail in experiment.get("guardrails", {}).items():
                if list(guardrail) == ["margin"]:
                    experiment["guardrails"][name] = guardrail["margin"]
    return stated | {"layers": stated.get("layers", {})}


def dump(value: object) -> str:
    return yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=2**30
    )
