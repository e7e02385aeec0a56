"""Requests that schemathesis makes from the OpenAPI document, valid and not, never get a server error."""

import itertools
import json
import secrets
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from starlette.routing import compile_path

from tests.chaos.process_control import repeatedly
from tests.service.dashboard import site
from tests.stress.capped import capped_server, send

ROLES = ("caller", "viewer", "editor", "admin")
# Half of the names are real, since a made-up one goes no further than a 404.
SETTINGS = """
[dictionaries.experiments]
values = ["tower", "drafted", "merged", "rolling", "picks", "held"]
[dictionaries.flags]
values = ["model", "ranker", "offer"]
[dictionaries.breakdowns]
values = ["country", "date", "property:surface", "experiment:rolling"]
[dictionaries.blank]
values = [""]
[parameters]
"path.name" = { dictionary = "experiments", probability = 0.5 }
"path.key" = { dictionary = "flags", probability = 0.5 }
"query.by" = { dictionary = "breakdowns", probability = 0.5 }
"query.wait" = 0
"query.search" = { dictionary = "blank", probability = 0.8 }
"query.owner" = { dictionary = "blank", probability = 0.8 }
"query.tag" = { dictionary = "blank", probability = 0.8 }
[phases.stateful]
inference.algorithms = []
"""
CHECKS = "not_a_server_error,response_schema_conformance"
REACHED = {
    "caller": {"assign", "events", "evaluate_flag"},
    "viewer": {"get_results", "plan_ship", "plan_config", "pull_config", "get_version"},
    "editor": {"apply_config", "roll_back", "halt", "ship"},
    "admin": {"apply_config", "create_token", "revoke_token", "erase", "get_erasure", "get_audit_log"},
}
"""What the stateful phase of a long run must succeed in, so that it tests more than refusals."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("capped") / "data", json.dumps(site.config())) as server:
        server.phases = itertools.count(2)
        server.document = server.admin.get("/openapi.json").json()
        yield server


def restart_experiments(server):
    """Random edits soon end them all."""
    config, phase = site.config(), next(server.phases)
    for each in (
        config["holdout"],
        *(each for layer in config["layers"].values() for each in layer.get("experiments", {}).values()),
    ):
        each["phase"] = phase
    version = server.admin.get("/v1/config").json()["version"]
    assert server.admin.put("/v1/config", json=config | {"version": version}).status_code in (200, 409)
    units = [f"u{number}" for number in range(100)]
    send(server, "/v1/assign/batch", requests=[{"unit": unit} for unit in units])
    send(server, "/v1/events", events=[{"type": "click", "unit": unit, "value": 1} for unit in units[::2]])


def token_for(server, role):
    """A new one for each run, since an admin's run revokes those that it finds."""
    if role == "admin":
        return server.env["EVENHAND_ADMIN_TOKEN"]
    asked = {"name": f"{role}-{secrets.token_hex(4)}", "role": role}
    return server.admin.post("/v1/tokens", json=asked).raise_for_status().json()["token"]


def with_more_links(document):
    """A link names only the first entry of a list, and that experiment has no ramp to pause."""
    document = deepcopy(document)
    links = document["paths"]["/v1/experiments"]["get"]["responses"]["200"]["links"]
    for (name, link), index in itertools.product(list(links.items()), range(1, 8)):
        links[f"{name}_{index}"] = json.loads(json.dumps(link).replace("/0/", f"/{index}/"))
    return document


def without_noise(document):
    """A random filter, `If-Match` or extra key would end most sequences early. Fuzzing covers those."""
    document = deepcopy(document)
    for operation in (each for path in document["paths"].values() for each in path.values()):
        links = [link for each in operation["responses"].values() for link in each.get("links", {}).values()]
        for link in links:
            link["x-schemathesis"] = {"merge_body": False}
        # A link's own body has no media type, so schemathesis needs the operation to have only one.
        operation.get("requestBody", {}).get("content", {}).pop("application/yaml", None)
        kept = ("if-none-match", "before", "wait")
        parameters = operation.get("parameters", ())
        operation["parameters"] = [each for each in parameters if each["required"] or each["name"] in kept]
    return document


def run(server, directory, role, phases, examples, *options, change=lambda document: document):
    """How often each operation succeeded."""
    (directory / "schemathesis.toml").write_text(SETTINGS)
    (directory / "openapi.json").write_text(json.dumps(with_more_links(change(server.document))))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url]
    command += ["--header", f"Authorization: Bearer {token_for(server, role)}", "--checks", CHECKS, *options]
    command += ["--phases", phases, "--max-examples", str(examples), "--seed", "1", "--no-shrink"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--max-redirects", "0"]
    command += ["--request-timeout", "60", "--report-har-path", "requests.har"]
    restart_experiments(server)
    with repeatedly(lambda: restart_experiments(server), 5):
        done = subprocess.run(command, cwd=directory, env={"NO_PROXY": "*"}, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    succeeded = Counter()
    for entry in json.loads((directory / "requests.har").read_bytes())["log"]["entries"]:
        method, sent = entry["request"]["method"].lower(), urlsplit(entry["request"]["url"]).path
        for path, operations in server.document["paths"].items() if entry["response"]["status"] < 300 else ():
            if method in operations and compile_path(path)[0].match(sent):
                assert operations[method]["x-role"] in allowed(role), (method, path)
                succeeded[operations[method]["operationId"]] += 1
    print(role, dict(succeeded))
    return succeeded


def allowed(role):
    return ["anyone", role] if role == "caller" else ["anyone", *ROLES[1 : ROLES.index(role) + 1]]


def own_operations(server, role):
    """Options that keep a short run to what this role may do."""
    operations = (each for path in server.document["paths"].values() for each in path.values())
    return including(each["operationId"] for each in operations if each["x-role"] in allowed(role))


def including(names):
    return [word for name in names for word in ("--include-operation-id", name)]


def test_every_link_joins_two_operations_by_parameters_that_they_have(server):
    operations = {e["operationId"]: e for path in server.document["paths"].values() for e in path.values()}
    responses = [response for each in operations.values() for response in each["responses"].values()]
    links = [link for response in responses for link in response.get("links", {}).values()]
    assert len(links) > 30
    for link in links:
        target = operations[link["operationId"]]
        assert link.get("parameters", {}).keys() <= {each["name"] for each in target.get("parameters", ())}
        assert "requestBody" not in link or "requestBody" in target


@pytest.mark.parametrize("role", ROLES)
def test_no_request_gets_a_server_error_or_an_answer_unlike_its_schema(server, tmp_path, role):
    phases = "fuzzing,stateful" if role in ("caller", "admin") else "stateful"
    assert run(server, tmp_path, role, phases, 4, *own_operations(server, role))


@pytest.mark.calibrate
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("role", ROLES)
def test_nor_does_any_in_a_long_run(server, tmp_path, role):
    run(server, tmp_path, role, "examples,coverage,fuzzing,stateful", 100)


@pytest.mark.calibrate
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("role", ROLES)
def test_nor_does_any_in_sequences_that_reach_all_that_the_role_may_do(server, tmp_path, role):
    # A pass ends at the first replay that the server's changing state makes differ. A budget repeats them.
    options = *own_operations(server, role), "--max-time", "150"
    succeeded = run(server, tmp_path, role, "stateful", 300, *options, change=without_noise)
    assert succeeded.keys() >= REACHED[role]


@pytest.mark.calibrate
def test_nor_does_any_in_sequences_that_pause_and_resume_a_ramp(server, tmp_path):
    """These run alone, because among an editor's other operations a halt nearly always comes first."""
    names = {"get_experiments", "pause_ramp", "resume_ramp"}
    options = *including(sorted(names)), "--max-time", "60"
    assert run(server, tmp_path, "editor", "stateful", 300, *options, change=without_noise).keys() == names
