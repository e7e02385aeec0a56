"""A server with one of each kind of experiment, and markup wherever a user can write."""

import json
import random
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

from tests.support.evenhand import Server
from tests.support.waiting import eventually

MARKUP = """</title></textarea>"'><img id=injected src=x>{{7*7}}"""
UNITS = 4000


def experiment(traffic, parameter, **fields):
    arms = [{"name": "control"}, {"name": "treatment", "params": {parameter: MARKUP}}]
    return {"traffic": traffic, "arms": arms, "min_duration": "0s"} | fields


def config(**tower):
    return {
        "dimensions": ["country"],
        "holdout": {"name": "held", "traffic": 0.02},
        "layers": {
            "ranking": {
                "defaults": {"model": "old"},
                "experiments": {
                    "tower": experiment(0.9, "model", description=MARKUP, hypothesis=MARKUP, **tower),
                    "drafted": experiment(0.1, "model", status="draft", description=MARKUP),
                },
            },
            "search": {
                "defaults": {"ranker": "bm25"},
                "experiments": {
                    "merged": experiment(0.5, "ranker", kind="interleaving"),
                    "halted": experiment(0.2, "ranker"),
                    "rolling": experiment(
                        0.01, "ranker", ramp={"to": [0.1, 0.2], "every": "1d", "then": "ship"}
                    )
                    | {"goal": "no_harm", "guardrails": {"latency_p95": 0.1}},
                },
            },
            "layout": {
                "unit_type": "device",
                "defaults": {"grid": 2},
                "experiments": {"quiet-" + "long" * 25: experiment(0.3, "grid")},
            },
            "offers": {
                "defaults": {"offer": "none"},
                "experiments": {"picks": experiment(0.2, "offer", kind="bandit")},
            },
            "unused": {},
        },
    }


@contextmanager
def populated(data_dir):
    """`tower` is in its second phase, where the treatment doubles clicks; `merged` prefers the treatment."""
    with Server(data_dir) as server:
        server.apply(json.dumps(config()))
        server.apply(json.dumps(config(phase=2, guardrails={"latency_p95": 0.5})))
        author = {"Evenhand-Author": quote(MARKUP)}
        server.admin.post(
            "/v1/experiments/halted/halt", json={"reason": MARKUP}, headers=author
        ).raise_for_status()
        server.admin.post("/v1/experiments/rolling/ramp/pause", json={"reason": MARKUP}).raise_for_status()
        rng, enrolled = random.Random(1), 0
        for start in (0, UNITS // 2):
            enrolled += _visit(server, rng, [f"u{number}" for number in range(start, start + UNITS // 2)])
            eventually(partial(_is_charted, server, enrolled))
        eventually(lambda: "A/B test next" in server.admin.get("/").text)
        yield server


def report_of(server, name, **query):
    return server.admin.get(f"/v1/experiments/{name}/results", params=query).raise_for_status().json()


def _is_charted(server, enrolled):
    report = report_of(server, "tower")
    points, units = report["timeline"]["points"], {name: arm["units"] for name, arm in report["arms"].items()}
    return report["complete"] and sum(units.values()) == enrolled and points and points[-1]["units"] == units


def _visit(server, rng, units):
    """Returns how many of them joined `tower`."""
    requests = [{"unit": unit, "attributes": {"country": rng.choice(["DE", MARKUP])}} for unit in units]
    answers = server.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
    events, merges = [], 0
    for unit, answer in zip(units, answers, strict=True):
        arm = answer["layers"]["ranking"]["arm"]
        events.append({"type": "latency", "unit": unit, "value": rng.lognormvariate(3.5, 0.4)})
        if answer["layers"]["search"]["reason"] == "interleave" and (merges := merges + 1) <= 100:
            rankings = {"control": ["a"], "treatment": ["b"]}
            asked = {"unit": unit, "experiment": "merged", "request": "r", "rankings": rankings, "k": 2}
            server.client.post("/v1/interleave", json=asked).raise_for_status()
            events.append({"type": "click", "unit": unit, "request": "r", "item": rng.choice("abbb")})
        elif rng.random() < (0.4 if arm == "treatment" else 0.2):
            events.append({"type": "click", "unit": unit})
    server.client.post("/v1/events", json={"events": events}).raise_for_status()
    return sum(answer["layers"]["ranking"]["arm"] is not None for answer in answers)
