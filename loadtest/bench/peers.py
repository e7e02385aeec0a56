"""Eppo's and GrowthBook's Python clients, offline, each deciding ten layers and logging the exposures.

For them, to log is only to append to a short queue in memory, with no validation and no JSON. A layer
with one experiment is a plain flag, which needs no draw for the layer.
"""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

import eppo_client
from growthbook import GrowthBook

from loadtest.bench.rig import LAYERS

Decide = Callable[[str], list[Any]]
PARAMETERS = [f"model-{layer}" for layer in range(LAYERS)]
VALUES = ["current", "new"]


def eppo(log: deque[Any], experiments: int, own_url: str) -> Decide:
    """It polls nothing. `own_url` only stands in for its default host."""

    def shard(salt: str, part: int, parts: int) -> dict[str, Any]:
        size = 10_000 // parts
        return {"salt": salt, "ranges": [{"start": part * size, "end": (part + 1) * size}]}

    def allocation(name: str, number: int) -> dict[str, Any]:
        in_layer = [shard(name, number, experiments)] if experiments > 1 else []
        condition = {"attribute": "country", "operator": "ONE_OF", "value": ["US", "DE"]}
        splits = [
            {"variationKey": value, "shards": [*in_layer, shard(f"{name}-{number}", arm, len(VALUES))]}
            for arm, value in enumerate(VALUES)
        ]
        return {"key": f"e{number}", "rules": [{"conditions": [condition]}], "splits": splits, "doLog": True}

    def flag(name: str) -> dict[str, Any]:
        return {
            "key": name,
            "enabled": True,
            "variationType": "STRING",
            "variations": {value: {"key": value, "value": value} for value in VALUES},
            "allocations": [allocation(name, number) for number in range(experiments)],
            "totalShards": 10_000,
        }

    class Logger(eppo_client.AssignmentLogger):
        log_assignment = log.append

    flags = {
        "createdAt": "2027-01-01T00:00:00Z",
        "format": "SERVER",
        "environment": {"name": "bench"},
        "flags": {name: flag(name) for name in PARAMETERS},
    }
    config = eppo_client.ClientConfig(
        api_key="offline",
        base_url=own_url,
        assignment_logger=Logger(),
        is_graceful_mode=False,
        poll_interval_seconds=None,
        initial_configuration=eppo_client.Configuration(flags_configuration=json.dumps(flags).encode()),
    )
    assign = eppo_client.init(config).get_string_assignment

    def decide(unit: str) -> list[Any]:
        attributes = {"country": "DE"}
        return [assign(name, unit, attributes, "") for name in PARAMETERS]

    return decide


def growthbook(log: deque[Any], experiments: int) -> Decide:
    """One instance for all units, so that none is built for a request."""

    def rule(name: str, number: int) -> dict[str, Any]:
        in_layer = {"seed": name, "ranges": [[number / experiments, (number + 1) / experiments]]}
        return {
            "key": f"{name}-{number}",
            "condition": {"country": {"$in": ["US", "DE"]}},
            "variations": VALUES,
            "hashVersion": 2,
        } | ({"filters": [in_layer]} if experiments > 1 else {})

    client = GrowthBook(
        features={
            name: {"defaultValue": "", "rules": [rule(name, number) for number in range(experiments)]}
            for name in PARAMETERS
        },
        on_experiment_viewed=lambda experiment, result, user_context: log.append(result),
    )

    def decide(unit: str) -> list[Any]:
        client.set_attributes({"id": unit, "country": "DE"})
        return [client.get_feature_value(name, "") for name in PARAMETERS]

    return decide
