"""The config file's JSON Schema, for editors: the model's schema, plus the shorthands that load too."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from evenhand.config.model import Config

_HELP = {
    "dimensions": "The only attributes that are logged. Results can be broken down by them.",
    "exclude_units": "Ids of any unit type that are served as usual, and left out of every phase's results.",
    "retention": "Events older than this are deleted, as in 400d. At least 1d. By default none are.",
    "holdout": "Units that join no experiment, to show what all launches added up to.",
    "layers": "By name. A unit is in at most one experiment of each.",
    "metrics": "By name. ctr and latency_p95 are built in.",
    "Experiment.metrics": "What to report beside the primary and guardrails. All by default.",
    "unit_type": "Which of a request's units is randomised.",
    "defaults": "The params served unless an arm sets them. A param belongs to one layer.",
    "experiments": "By name, which is unique across layers.",
    "owners": "The names and groups that may change this layer. With none, any editor may.",
    "owner": "Whom to ask about the experiment. It grants no rights.",
    "tags": "Words to find the experiment by.",
    "conclusion": "What was learnt. It is kept after the experiment is deleted from the config.",
    "kind": "An interleaving shows each unit both arms' rankings, merged.",
    "traffic": "The share of the layer, from 0 to 1.",
    "Holdout.traffic": "The share of all units that is held out.",
    "arms": "The first is the control.",
    "weight": "The arm's part of the experiment's traffic, relative to the others'.",
    "params": "Served over the defaults.",
    "targeting": "By attribute: a value, a list of values, or comparisons. All must pass.",
    "overrides": "Unit to arm. Such a unit is served, and never analysed.",
    "trigger": "An event type. Each unit is analysed from its first such event on.",
    "goal": "With no_harm the guardrails alone decide: it ships once each is shown within its margin.",
    "ramp": "The service raises `traffic` step by step, while health passes and no guardrail fails.",
    "Ramp.to": "The share of the layer at each step, rising, as in [0.1, 0.5, 1].",
    "Ramp.every": "The least time at each step, as in 1d.",
    "Ramp.then": "With ship, the service ships after the last step, once the verdict is ship.",
    "primary": "The metric that decides the verdict.",
    "mde": "The smallest relative effect worth detecting.",
    "min_duration": "How long to run before a verdict, as in 7d.",
    "max_duration": "When to stop waiting for a verdict, as in 4w.",
    "guardrails": "Metric to tolerated relative harm.",
    "warmup": "Events in this first stretch of a phase are left out of the guardrails, as in 5m.",
    "halt_only": "It can halt the experiment, but need not pass for it to ship.",
    "status": "A draft serves nobody. Stopping ends the phase.",
    "phase": "Raise it to start afresh.",
    "reward": "In an interleaving, the event type that is credited to a ranker. It is click by default.",
    "ratio": "The count of one event type over that of another. A side may be {sum: TYPE} or {count: TYPE}.",
    "mean": "The mean of this event type's values.",
    "rank": "mrr, ndcg@K or precision@K per exposure, by the `request` and `position` of events in `of`.",
    "distinct": "Distinct values of `item`, `request` or a property among the events in `of`, per unit.",
    "coverage": "Distinct values of `item` or a property among the events in `of`, per arm at equal units.",
    "funnel": "The share of units with these event types in this order.",
    "within": "The most time from a funnel's first step to its last, as in 1d.",
    "where": "Targeting's rules, on each event's properties.",
    "grace": "Events count for this long after the phase ends, as in 30d.",
    "sum": "The sum of this event type's values, per unit.",
    "count": "Events of this type, per unit.",
    "any": "The share of units with an event of this type.",
    "quantile": "A quantile of the values of the event type named by `of`.",
    "cap": "The most that one unit counts for.",
    "better": "A guardrail's metric must state it.",
}


class _ForEditors(GenerateJsonSchema):
    schema_dialect = "http://json-schema.org/draft-07/schema#"  # the one that every editor reads

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        """Forbids keys that are not names, which pydantic's schema would accept with any value."""
        found = super().dict_schema(schema)
        return found | {"additionalProperties": False} if "patternProperties" in found else found


def allow_applied_state(config: dict[str, Any], experiment: dict[str, Any]) -> None:
    """Adds to these two schemas the fields that an applied config is shown with."""
    ignored = {
        "description": "Shown with an applied config. Sending it back does not set it.",
        "readOnly": True,
    }
    config["properties"]["version"] = experiment["properties"]["buckets"] = ignored


def config_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_ForEditors)
    models = schema["$defs"]
    for name, model in {**models, "Config": schema}.items():
        for key, field in model.get("properties", {}).items():
            if text := _HELP.get(f"{name}.{key}", _HELP.get(key)):
                field["description"] = text
            if key in ("description", "hypothesis", "conclusion"):
                field["type"] = ["string", "null"]
    models["Guardrail"] = {"anyOf": [models["Guardrail"]["properties"]["margin"], models["Guardrail"]]}
    # pydantic does not translate bounds that follow a validator.
    held = models["Holdout"]["properties"]["traffic"]
    held |= {"exclusiveMinimum": held.pop("gt"), "maximum": held.pop("le")}
    allow_applied_state(schema, models["Experiment"])
    return {"$schema": _ForEditors.schema_dialect, **schema, "title": "Evenhand config"}
