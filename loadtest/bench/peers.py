"""Eppo's and GrowthBook's Python clients, offline, each deciding ten layers and logging the exposures.

They get the easier job. A layer has one experiment where Evenhand's has five, and to log is only to
append to a short queue in memory, with no validation and no JSON.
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


def eppo(log: deque[Any], own_url: str) -> Decide:
    """It polls nothing. `own_url` only stands in for its default host."""

    def flag(name: str) -> dict[str, Any]:
        shards = [{"salt": name, "ranges": [{"start": start, "end": start + 5000}]} for start in (0, 5000)]
        allocation = {
            "key": f"{name}-test",
            "rules": [
                {"conditions": [{"attribute": "country", "operator": "ONE_OF", "value": ["US", "DE"]}]}
            ],
            "splits": [
                {"variationKey": value, "shards": [shard]}
                for value, shard in zip(VALUES, shards, strict=True)
            ],
            "doLog": True,
        }
        return {
            "key": name,
            "enabled": True,
            "variationType": "STRING",
            "variations": {value: {"key": value, "value": value} for value in VALUES},
            "allocations": [allocation],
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


def growthbook(log: deque[Any]) -> Decide:
    """One instance for all units, which is faster than its usual one for each request."""
    rule = {"condition": {"country": {"$in": ["US", "DE"]}}, "variations": VALUES, "hashVersion": 2}
    client = GrowthBook(
        features={name: {"defaultValue": "", "rules": [rule | {"key": name}]} for name in PARAMETERS},
        on_experiment_viewed=lambda experiment, result, user_context: log.append(result),
    )

    def decide(unit: str) -> list[Any]:
        client.set_attributes({"id": unit, "country": "DE"})
        return [client.get_feature_value(name, "") for name in PARAMETERS]

    return decide
