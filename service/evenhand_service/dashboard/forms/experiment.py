"""The experiment form. Its fields and groups of rows are named after the config's keys.

An edit sets only the keys whose fields were changed, so it keeps whatever the form does not show.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from evenhand.config.model import DEFAULT_UNIT_TYPE, Entry, Experiment
from evenhand.formatting import show
from evenhand.versions import lifecycle
from evenhand.versions.model import Version
from evenhand_service.dashboard.forms import rules, values
from evenhand_service.dashboard.forms.fields import Fields, Reader

LABELS = {
    "name": "Name",
    "kind": "Kind",
    "description": "Description",
    "hypothesis": "Hypothesis",
    "owner": "Owner",
    "tags": "Tags",
    "layer": "Layer",
    "new_layer": "Name of the new layer",
    "unit_type": "Randomise by",
    "defaults": "Defaults to add",
    "traffic": "Traffic",
    "ramp": "Ramp",
    "targeting": "Targeting",
    "arms": "Arms",
    "goal": "Goal",
    "primary": "Primary metric",
    "reward": "Credited event",
    "every": "Update the weights every",
    "context": "Context",
    "floor": "Floor",
    "mde": "Smallest effect",
    "guardrails": "Guardrails",
    "min_duration": "Shortest run",
    "max_duration": "Longest run",
    "trigger": "Trigger event",
    "warmup": "Warm-up",
    "overrides": "Overrides",
    "metrics": "Other metrics reported",
    "conclusion": "Conclusion",
    "status": "Status",
    "phase": "Phase",
}
KINDS = {"ab": "A/B test", "interleaving": "Interleaving", "bandit": "Bandit"}
GOALS = {"improve": "Improve the primary metric", "no_harm": "Do no harm: the guardrails alone decide"}
ENDINGS = {"": "A person ships it", "ship": "Ship it, once the verdict is to ship"}
EFFECTS = {"block": "Must pass to ship", "halt": "Only halts it"}
BLANK_ROWS = {"arms": {"weight": "1"}, "targeting": rules.BLANK_ROW, "guardrails": {"effect": "block"}}
NEW_LAYER = "+"
"""The choice of a new layer. No layer can have this name."""

_BANDIT_FIELDS: dict[str, Any] = {"every": None, "context": (), "floor": None}
_NOT_IN: dict[str, dict[str, Any]] = {
    "ab": {"reward": None} | _BANDIT_FIELDS,
    "interleaving": {"trigger": None, "primary": "ctr", "metrics": None, "guardrails": {}} | _BANDIT_FIELDS,
    "bandit": {"trigger": None, "primary": "ctr", "metrics": None},
}
_ONLY_AB = {"goal": "improve", "ramp": None}
_NOT_IN_NO_HARM = {"mde": None, "primary": "ctr"}


def blank(current: Version, layer: str) -> Fields:
    arms = [{"name": "control"}, {"name": "treatment"}]
    layer = layer if layer in current.config.layers else next(iter(current.config.layers), NEW_LAYER)
    entry = Entry("", layer, DEFAULT_UNIT_TYPE, Experiment.model_validate({"traffic": 0.1, "arms": arms}))
    return to_fields(entry) | {"mde": "5"}


def to_fields(entry: Entry) -> Fields:
    experiment = entry.definition
    typed = {
        "layer": entry.layer or "",
        "kind": experiment.kind,
        "description": experiment.description,
        "hypothesis": experiment.hypothesis,
        "owner": experiment.owner or "",
        "tags": values.list_text(experiment.tags),
        "traffic": values.percent_text(experiment.traffic),
        "goal": experiment.goal,
        "primary": experiment.primary,
        "reward": experiment.reward or "",
        "every": values.duration_text(experiment.every),
        "context": ", ".join(experiment.context),
        "floor": values.percent_text(experiment.floor) if experiment.floor else "",
        "mde": values.percent_text(experiment.mde) if experiment.mde else "",
        "min_duration": values.duration_text(experiment.min_duration),
        "max_duration": values.duration_text(experiment.max_duration),
        "trigger": experiment.trigger or "",
        "warmup": values.duration_text(experiment.warmup),
        "overrides": "\n".join(
            f"{values.value_text(unit)}: {arm}" for unit, arm in experiment.overrides.items()
        ),
    }
    if ramp := experiment.ramp:
        steps = ", ".join(map(values.percent_text, ramp.to))
        typed |= {
            "ramp.to": steps,
            "ramp.every": values.duration_text(ramp.every),
            "ramp.then": ramp.then or "",
        }
    for index, arm in enumerate(experiment.arms):
        row = {"name": arm.name, "weight": str(arm.weight), "params": values.params_text(arm.params)}
        typed |= {f"arms.{index}.{part}": text for part, text in row.items()}
    for index, (metric, guardrail) in enumerate(experiment.guardrails.items()):
        effect = "halt" if guardrail.halt_only else "block"
        row = {"metric": metric, "margin": values.percent_text(guardrail.margin), "effect": effect}
        typed |= {f"guardrails.{index}.{part}": text for part, text in row.items()}
    return Fields(typed | rules.to_fields("targeting", experiment.targeting))


def create(current: Version, fields: Fields, *, author: str, now_ms: int) -> Version:
    reader = Reader(fields)
    name = reader.required("name", LABELS["name"], values.read_name) or ""
    placement, definition = _placement(reader, current), _changes(reader, _READERS)
    reader.finish()
    definition["status"] = "running" if fields["then"] == "start" else "draft"
    return lifecycle.create(current, name, placement, definition, author=author, now_ms=now_ms)


def update(current: Version, name: str, fields: Fields, *, author: str, now_ms: int) -> Version:
    reader, entry = Reader(fields), lifecycle.find(current, name)
    changed = fields.differing(to_fields(entry), _READERS)
    placement, changes = _placement(reader, current, entry), _changes(reader, changed)
    reader.finish()
    if fields["then"] == "start":
        changes = lifecycle.starting(current, name) | changes
    return lifecycle.update(current, name, changes, placement, author=author, now_ms=now_ms)


def read_traffic(text: str) -> float:
    """A layer is divided into hundredths of a percent, so a smaller share is none."""
    share = values.read_percent(text)
    return share and values.read_percent(text, low=0.01)


def read_steps(text: str) -> list[float]:
    return [values.read_percent(each, low=0.01) for each in values.read_list(text)]


def _placement(reader: Reader, current: Version, entry: Entry | None = None) -> lifecycle.Placement:
    defaults = reader.optional("defaults", LABELS["defaults"], values.read_params) or {}
    if reader.fields["layer"] != NEW_LAYER:
        layer = reader.required("layer", LABELS["layer"], values.read_name) or ""
        if layer and layer not in current.config.layers and not (entry and entry.layer == layer):
            reader.refuse("layer", LABELS["layer"], f"{show(layer)} no longer exists. Choose another.")
        return lifecycle.Placement(layer, entry.unit_type if entry else DEFAULT_UNIT_TYPE, defaults)
    layer = reader.required("new_layer", LABELS["new_layer"], values.read_name) or ""
    if layer in current.config.layers:
        reader.refuse("new_layer", LABELS["new_layer"], f"{show(layer)} exists. Choose it from the list.")
    unit_type = reader.optional("unit_type", LABELS["unit_type"], values.read_name)
    return lifecycle.Placement(layer, unit_type or DEFAULT_UNIT_TYPE, defaults)


def _changes(reader: Reader, keys: Iterable[str]) -> dict[str, Any]:
    """The fields that the chosen kind or goal lacks are hidden, so they are reset and not read."""
    unused = _NOT_IN.get(reader.fields["kind"], {})
    if reader.fields["kind"] != "ab":
        unused = unused | _ONLY_AB
    elif reader.fields["goal"] == "no_harm":
        unused = unused | _NOT_IN_NO_HARM
    changes = {key: _READERS[key](reader, key, LABELS[key]) for key in keys if key not in unused}
    for key in [key for key, value in changes.items() if value is None]:
        changes[key] = Experiment.model_fields[key].get_default(call_default_factory=True)
    return changes | unused if changes.keys() & {"kind", "goal"} else changes


def _arms(reader: Reader, group: str, _: str) -> list[dict[str, Any]]:
    return [
        {
            "name": reader.required(f"{row}.name", f"Arm {number}, name", values.read_name),
            "weight": reader.optional(f"{row}.weight", f"Arm {number}, weight", values.read_count) or 1,
            "params": reader.optional(f"{row}.params", f"Arm {number}, params", values.read_params) or {},
        }
        for number, row in enumerate(reader.fields.rows(group), 1)
    ]


def _guardrails(reader: Reader, group: str, _: str) -> dict[str, Any]:
    guardrails: dict[str, Any] = {}
    for number, row in enumerate(reader.fields.rows(group), 1):
        if not (reader.fields[f"{row}.metric"] or reader.fields[f"{row}.margin"]):
            continue
        label = f"Guardrail {number}"
        metric = reader.required(f"{row}.metric", f"{label}, metric", values.read_name) or ""
        if metric and metric in guardrails:
            reader.refuse(f"{row}.metric", label, f"{metric} already has a guardrail. Remove one.")
        margin = reader.required(
            f"{row}.margin", f"{label}, harm tolerated", partial(values.read_percent, high=100_000)
        )
        guardrails[metric] = {"margin": margin, "halt_only": reader.fields[f"{row}.effect"] == "halt"}
    return guardrails


def _ramp(reader: Reader, group: str, label: str) -> dict[str, Any] | None:
    if not reader.fields.group(group):
        return None
    return {
        "to": reader.required(f"{group}.to", f"{label}, later steps", read_steps),
        "every": reader.required(f"{group}.every", f"{label}, time at each step", values.read_duration),
        "then": reader.fields[f"{group}.then"] or None,
    }


def _read_tags(text: str) -> list[str]:
    tags = (values.read_value(tag) if tag.startswith('"') else tag for tag in values.read_list(text))
    return list(dict.fromkeys(tags))


def _optional(read: Callable[[str], Any]) -> Callable[[Reader, str, str], Any]:
    return lambda reader, name, label: reader.optional(name, label, read)


def _required(read: Callable[[str], Any]) -> Callable[[Reader, str, str], Any]:
    return lambda reader, name, label: reader.required(name, label, read)


_READERS: dict[str, Callable[[Reader, str, str], Any]] = {
    "kind": _required(str),
    "description": _optional(str),
    "hypothesis": _optional(str),
    "owner": _optional(str),
    "tags": _optional(_read_tags),
    "traffic": _required(read_traffic),
    "ramp": _ramp,
    "targeting": rules.read,
    "arms": _arms,
    "goal": _optional(str),
    "primary": _required(values.read_name),
    "reward": _optional(values.read_name),
    "every": _optional(values.read_duration),
    "context": _optional(lambda text: list(map(values.read_name, values.read_list(text)))),
    "floor": _optional(partial(values.read_percent, low=0.01, high=50)),
    "mde": _optional(partial(values.read_percent, low=0.001, high=100_000)),
    "guardrails": _guardrails,
    "min_duration": _required(values.read_duration),
    "max_duration": _optional(values.read_duration),
    "trigger": _optional(values.read_name),
    "warmup": _optional(values.read_duration),
    "overrides": _optional(values.read_pairs),
}
GROUPS = ("layer", *_READERS)
