"""Small random worlds in which everything that can collide does: ids, instants, arms and phase ends."""

import json
import random

import pyarrow as pa

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_analysis.aggregates.measures import PhaseSpec
from evenhand_service.pipeline.archive.keys import with_keys
from evenhand_service.pipeline.archive.schema import SCHEMA
from evenhand_service.state import summary_documents

MINUTE_MS = 60_000
FORTNIGHT_MINUTES = 14 * 24 * 60
START_MS = 1_800_000_000_000
NOW_MS = START_MS + 25 * MINUTE_MS

METRICS = {
    "ctr": {"ratio": ["click", "exposure"], "cap": 4, "better": "higher"},
    "latency_p95": {"quantile": 0.95, "of": "latency", "cap": 3, "better": "lower"},
    "revenue": {"sum": "purchase", "cap": 30, "better": "higher"},
    "clicks": {"count": "click", "better": "higher"},
    "returned": {"any": "click", "window": {"from": "2m", "to": "8m"}, "better": "higher"},
    "early_latency": {"quantile": 0.5, "of": "latency", "window": {"to": "5m"}, "better": "lower"},
    "order_value": {"mean": "purchase", "cap": 2, "better": "higher"},
    "net": {"ratio": [{"sum": ["purchase", "reranked"]}, ["click", "latency"]], "better": "higher"},
}


MERGE = {"kind": "interleaving", "traffic": 1, "arms": [{"name": "z"}, {"name": "a"}]}


def experiment(**more):
    return {"traffic": 0.3, "arms": [{"name": "z"}, {"name": "a"}, {"name": "m"}], **more}


def applied(current, config, now_ms):
    return edits.apply(current, load_config(json.dumps(config)), author="test", now_ms=now_ms)


def _define_a_metric(config):
    config["metrics"]["reranks"] = {"ratio": ["reranked", "click"], "better": "higher"}
    config["layers"]["one"]["experiments"]["plain"]["guardrails"]["reranks"] = 0.1


def _redefine_and_remove_metrics(config):
    config["metrics"]["revenue"] = {"sum": "purchase", "cap": 20, "better": "higher"}
    for layer in config["layers"].values():
        for each in layer["experiments"].values():
            each.get("guardrails", {}).pop("returned", None)
    del config["metrics"]["returned"]


def _change_dimensions_and_a_warmup(config):
    config["layers"]["one"]["experiments"]["plain"]["warmup"] = "7m"
    config["dimensions"] = ["app"]


INVALIDATING_EDITS = [_define_a_metric, _redefine_and_remove_metrics, _change_dimensions_and_a_warmup]
"""Edits after which a rollup lacks a measure."""


def versions(edit=None):
    """A history in which phases start, end, restart, gain overrides, and are deleted and added again."""
    guarded = dict.fromkeys(METRICS, 0.1)
    config = {
        "dimensions": ["country", "app"],
        "metrics": dict(METRICS),
        "layers": {
            "one": {
                "experiments": {"plain": experiment(guardrails={"ctr": 0.1, "latency_p95": 0.1}, warmup="3m")}
            },
            "two": {"experiments": {"triggered": experiment(trigger="reranked", guardrails=dict(guarded))}},
            "merged": {"experiments": {"merge": MERGE | {"phase": 1}}},
            "devices": {
                "unit_type": "device",
                "experiments": {"by-device": experiment(guardrails={"clicks": 0.1})},
            },
        },
    }
    history = []

    def apply(minute):
        history.append(applied(history[-1] if history else None, config, START_MS + minute * MINUTE_MS))

    apply(0)
    config["layers"]["one"]["experiments"]["second"] = experiment(
        trigger="click", warmup="2m", guardrails={"ctr": 0.1}
    )
    config["layers"]["one"]["experiments"]["brief"] = experiment(metrics=["revenue"])
    apply(4)
    config["layers"]["one"]["experiments"]["plain"]["overrides"] = {"u1": "a"}
    del config["layers"]["one"]["experiments"]["brief"]
    apply(6)
    config["layers"]["devices"]["experiments"]["by-device"]["status"] = "stopped"
    config["layers"]["one"]["experiments"]["brief"] = experiment(
        phase=2, primary="clicks", guardrails=dict(guarded)
    )
    apply(9)
    config["layers"]["two"]["experiments"]["triggered"]["phase"] = 2
    config["layers"]["merged"]["experiments"]["merge"] |= {"phase": 2, "reward": "reranked"}
    config["exclude_units"] = ["u2", "u5"]
    apply(12)
    config["exclude_units"] = ["u2"]
    apply(13)
    history.append(
        edits.halt(history[-1], "second", author="test", reason="", now_ms=START_MS + 16 * MINUTE_MS)
    )
    if edit:
        edit(config)
        apply(18)
        # Phases that ended with another `revenue` gain this one, though no definition is new.
        config["metrics"]["takings"] = config["metrics"]["revenue"]
        apply(20)
    return history


def records(rng: random.Random, count, units):
    phases = versions()[-1].phases
    made = []
    for _ in range(count):
        unit_type = rng.choice(["user"] * 4 + ["device"])
        number, minute = int(rng.random() ** 2 * units), rng.randrange(-6, 24)
        minute -= FORTNIGHT_MINUTES * (rng.random() < 0.05) + 60 * (rng.random() < 0.05)
        record = {
            "type": rng.choice(
                ["exposure"] * 3 + ["click", "click", "latency", "latency", "purchase", "reranked"]
            ),
            "unit_type": unit_type,
            "unit": f"u{number}",
            "time": START_MS + minute * MINUTE_MS,
            "id": rng.choice([None, None, f"id{rng.randrange(4)}"]),
        }
        request = rng.randrange(3)
        if record["type"] == "exposure" and unit_type == "user" and rng.random() < 0.3:
            coin = "za"[(number + request + (rng.random() < 0.1)) % 2]
            pairs = list("pqrstu")[2 * rng.randrange(2) :][: 2 * rng.randrange(4)]
            record |= {
                "arms": [f"merge:{1 + (minute > 10)}:{coin}"],
                "request": f"r{request}",
                "pairs": pairs,
                "lengths": [None, None, [0, 4], [2, 3], [0, 0], [6, 1]][(number + 2 * request) % 6],
            }
            # Duplicates of an id at one instant are told apart by their arm and dimensions, not their items.
            record["id"] = record["id"] and f"{request}{pairs}"
        elif record["type"] == "click" or (record["type"] == "reranked" and rng.random() < 0.7):
            record |= {"request": f"r{request}", "item": rng.choice([*"pqrstuv", None])}
            record["id"] = record["id"] and f"{request}{record['item']}"
        elif record["type"] == "exposure":
            record["arms"] = [
                phase.label("zam"[(number + (rng.random() < 0.1)) % 3])
                for phase in phases
                if phase.unit_type == unit_type and phase.experiment != "merge" and rng.random() < 0.5
            ]
            record["linked_arms"] = [
                phase.label("zam"[(number + (rng.random() < 0.1)) % 3])
                for phase in phases
                if phase.unit_type != unit_type and phase.experiment != "merge" and rng.random() < 0.2
            ]
            if request == 1:  # A caller may list the arms in any order.
                record["arms"].reverse()
                record["linked_arms"].reverse()
            record["dimensions"] = [f"country={'DE' if minute % 2 else 'a=b'}", f"app={number % 2}"][
                : minute % 3
            ]
        else:
            record["value"] = rng.choice([-7.3, 0.0, 0.1, 19.9, 41.7, 42.0, 7e5])
            if not record["id"] and rng.random() < 0.3:
                record["request"] = f"id{request}"
        if record["type"] != "exposure" and not record["id"] and rng.random() < 0.5:
            record["other_unit_types"] = [
                rng.choice(["session", "device" if unit_type == "user" else "user"])
            ]
        if record["id"] and record["type"] == "exposure" and minute < -FORTNIGHT_MINUTES // 2:
            # The live tier follows a chain of repeats beyond a fortnight only for outcomes.
            record["id"] += " before"
        elif rng.random() < 0.03:
            record["time"] -= 3 * FORTNIGHT_MINUTES * MINUTE_MS
        made.append(record)
    return made


def table(some_records):
    return pa.Table.from_pylist(some_records, SCHEMA)


def keyed(some_records):
    return with_keys(table(some_records))


def running(version):
    return [PhaseSpec.of(phase, version) for phase in version.running_phases]


def summary_of(published, version, phase):
    """From each partition's live documents."""
    keys = PhaseSpec.of(phase, version).deciding
    names = [summary_documents.counts_name(phase), summary_documents.quantiles_name(phase)]
    first, *rest = (
        summary_documents.load(partition[name], keys) for partition in published for name in names
    )
    return sum(rest, first)
