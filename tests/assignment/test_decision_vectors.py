"""The product and a port from the manual both give the answers of docs/decision-vectors.json."""

import hashlib
import json
from pathlib import Path
from typing import get_args

import pytest
from pydantic import TypeAdapter

from evenhand.assign.engine import Reason, Snapshot
from evenhand.assign.weights import Weights
from evenhand.config.targeting import Comparison, Rule, compile_rules
from evenhand.versions import public_snapshot
from tests.assignment import reference
from tests.assignment.client.world import CONFIG
from tests.service.api.harness import running_worker

DOCS = Path(__file__).parents[2] / "docs"
VECTORS = json.loads((DOCS / "decision-vectors.json").read_text())
RULE = TypeAdapter(Rule)
FROZEN = {
    "bucketing-vectors.json": "5fcbece2ef6eeb5908964450cdf3ff33fd6c89b0336c73ebbbbd410393f3e04f",
    "decision-vectors.json": "fe1f366a4487a6350fb27cd9f41bc0fc6fbf6ddb28b098649de5872a032bebbd",
}
BANDIT = """
  banner:
    experiments:
      offers:
        kind: bandit
        traffic: 0.9
        context: [country]
        arms: [{name: a, params: {offer: 1}}, {name: b, params: {offer: 2}}, {name: c, params: {offer: 3}}]
"""


def each(key):
    return pytest.mark.parametrize("case", VECTORS[key], ids=lambda case: case["about"])


def product_passes(rule, value):
    [test] = compile_rules({"x": RULE.validate_python(rule)})
    return test({"x": value})


@pytest.mark.parametrize("name", FROZEN)
def test_published_vectors_never_change(name):
    """Ports have been proved against these. New cases go in a new file."""
    assert hashlib.sha256((DOCS / name).read_text().encode()).hexdigest() == FROZEN[name]


@each("targeting")
@pytest.mark.parametrize("passes", [product_passes, reference.passes], ids=["product", "port"])
def test_a_rule_passes_and_fails_the_listed_values(passes, case):
    assert [value for value in case["passes"] if not passes(case["rule"], value)] == []
    assert [value for value in case["fails"] if passes(case["rule"], value)] == []


@each("targeting")
def test_the_port_agrees_on_the_values_of_every_other_rule_too(case):
    rule = case["rule"]
    values = [value for other in VECTORS["targeting"] for value in other["passes"] + other["fails"]]
    assert [value for value in values if product_passes(rule, value) != reference.passes(rule, value)] == []


@each("scenarios")
def test_a_scenarios_requests_get_the_listed_answers(case):
    version = public_snapshot.read(json.dumps(case["snapshot"]).encode())
    snapshot = Snapshot(version, Weights.model_validate(case["weights"]))
    for decision in case["decisions"]:
        layer, request = decision["layer"], decision["request"]
        [got] = snapshot.decide(
            request["units"], request.get("attributes", {}), [layer], request.get("id", "")
        )
        ported = reference.decide(case["snapshot"], layer, request, case["weights"])
        assert got.as_reply() == ported == decision["answer"], decision["about"]


def test_the_vectors_cover_every_reason_and_operator():
    reasons = {each["answer"]["reason"] for case in VECTORS["scenarios"] for each in case["decisions"]}
    assert reasons == set(get_args(Reason))
    rules = [case["rule"] for case in VECTORS["targeting"] if type(case["rule"]) is dict]
    assert {key for rule in rules for key in rule if rule[key] is not None} == set(Comparison.model_fields)


def test_the_port_gives_a_servers_answers_from_what_the_server_publishes(tmp_path):
    """The vectors hold only the fields that a port reads, so this checks that a server still sends those."""
    requests = [
        {
            "units": {"user": f"qa-{number}"} | ({"device": f"d{number}"} if number % 5 else {}),
            "attributes": {"country": "DE", "build": 380 + number},
            "id": f"r{number}",
        }
        for number in range(60)
    ]
    reasons = set()
    with running_worker(tmp_path, config=CONFIG + BANDIT) as worker:
        for name, body in [("offers", {"arm": "b"}), ("two-tower", {}), ("kept-back", {})]:
            worker.admin.post(f"/v1/experiments/{name}/halt", json=body).raise_for_status()
            snapshot, weights = (worker.client.get(f"/v1/{path}").json() for path in ("snapshot", "weights"))
            results = worker.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
            for request, result in zip(requests, results, strict=True):
                for layer, answer in result["layers"].items():
                    assert reference.decide(snapshot, layer, request, weights) == answer
                    reasons.add(answer["reason"])
    assert reasons == set(get_args(Reason))
