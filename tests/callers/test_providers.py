"""OpenFeature's own OFREP providers against a real worker. docs/openfeature.md states what these show."""

import json
from pathlib import Path

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from tests.callers.toolchains import LANGUAGES, build, run
from tests.service.api.harness import KEY, bearer, running_worker, scrape

SOURCES = {"go": "evaluate.go", "java": "Evaluate.java", "node": "evaluate.mjs"}
CONFIG = """
layers:
  ranking:
    defaults:
      {model: gbdt, depth: 3, boost: 1, scale: 2.0, seed: 5000000000, weights: {fresh: [1, 2.5]}, note: null}
    experiments:
      two-tower:
        traffic: 1
        targeting: {country: DE}
        arms: [{name: control}, {name: treatment, params: {model: tower, boost: 1.5, rerank: true}}]
        overrides: {treated: treatment, untreated: control}
"""
FALLBACKS = {"string": "ours", "boolean": False, "integer": -1, "float": -0.5, "object": {"ours": True}}
MISMATCH = "TYPE_MISMATCH"
FAST = ("evenhand_fast_path_requests_total",)


def case(type, flag, unit="treated"):
    return {
        "type": type,
        "flag": flag,
        "fallback": FALLBACKS[type],
        "unit": unit,
        "attributes": {"country": "DE"},
    }


CASES = {
    "targeted": case("string", "model", "u1"),
    "string": case("string", "model"),
    "boolean": case("boolean", "rerank"),
    "integer": case("integer", "depth"),
    "float": case("float", "boost"),
    "object": case("object", "weights"),
    "whole in this arm only": case("float", "boost", "untreated"),
    "3 as a float": case("float", "depth"),
    "2.0 as an integer": case("integer", "scale"),
    "over 32 bits": case("integer", "seed"),
    "unset": case("boolean", "rerank", "untreated"),
    "null": case("string", "note"),
    "unknown": case("string", "modle"),
    "no unit": case("string", "model", None),
}


def in_python(url):
    provider = OFREPProvider(url, headers_factory=lambda: bearer(KEY))
    provider.session.trust_env = False
    api.set_provider(provider)
    with provider.session:
        for each in CASES.values():
            get = getattr(api.get_client(), f"get_{each['type']}_details")
            found = get(each["flag"], each["fallback"], EvaluationContext(each["unit"], each["attributes"]))
            yield vars(found) | {
                "error": found.error_code and found.error_code.value,
                "experiment": found.flag_metadata.get("experiment"),
            }
    api.shutdown()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with running_worker(tmp_path_factory.mktemp("worker"), config=CONFIG) as worker:
        yield worker


@pytest.fixture(scope="module", params=["python", *LANGUAGES])
def language(request):
    return request.param


@pytest.fixture(scope="module")
def found(language, worker, tmp_path_factory):
    """The details of each case by its name, and what the worker logged and served on the fast path."""
    worker.new_records()
    before = scrape(worker.client)[FAST]
    url = f"http://127.0.0.1:{worker.port}"
    if language == "python":
        details = in_python(url)
    else:
        source = (Path(__file__).with_name("providers") / SOURCES[language]).read_text()
        command = build(language, source, tmp_path_factory.mktemp(language))
        done = run(command, stdin=json.dumps([*CASES.values()]), EVENHAND_URL=url, EVENHAND_API_KEY=KEY)
        details = map(json.loads, done.stdout.splitlines())
    by_name = dict(zip(CASES, details, strict=True))
    return by_name | {"records": worker.new_records(), "fast": scrape(worker.client)[FAST] - before}


def outcome(found, name):
    """The value, or the error's code. After an error the caller must have its own default."""
    if error := found[name].get("error"):
        assert found[name]["value"] == CASES[name]["fallback"]
    return error or found[name]["value"]


def test_a_provider_gets_the_arm_that_assign_gives(found, worker):
    request = {"unit": "u1", "attributes": {"country": "DE"}, "expose": False}
    layer = worker.client.post("/v1/assign", json=request).json()["layers"]["ranking"]
    got = [found["targeted"][key] for key in ("value", "variant", "experiment", "reason")]
    assert got == [layer["params"]["model"], layer["arm"], "two-tower", "SPLIT"]
    assert found["records"][0]["arms"] == [f"two-tower:1:{layer['arm']}"]


def test_a_provider_reads_every_type(found):
    assert [outcome(found, type) for type in FALLBACKS] == ["tower", True, 3, 1.5, {"fresh": [1, 2.5]}]


def test_a_float_that_is_whole_in_one_arm_reads_as_a_float(found):
    assert outcome(found, "whole in this arm only") == 1


def test_whole_numbers_read_as_the_manual_says(found, language):
    expected = {
        "python": [MISMATCH, MISMATCH, 5_000_000_000],
        "go": [3, 2, 5_000_000_000],
        "java": [MISMATCH, MISMATCH, MISMATCH],
        "node": [3, 2, 5_000_000_000],
    }
    names = ("3 as a float", "2.0 as an integer", "over 32 bits")
    assert [outcome(found, name) for name in names] == expected[language]


@pytest.mark.parametrize("name", ["unset", "null"])
def test_an_unset_parameter_gives_the_codes_default(found, language, name):
    error = {"java": "FLAG_NOT_FOUND", "node": "GENERAL"}.get(language)
    assert (found[name]["value"], found[name].get("error") or None) == (CASES[name]["fallback"], error)
    assert found[name]["reason"] == ("ERROR" if error else "DISABLED")


def test_a_refused_evaluation_gives_its_code_and_every_other_logs_an_exposure(found, language):
    no_unit = "INVALID_CONTEXT" if language == "java" else "TARGETING_KEY_MISSING"
    assert (outcome(found, "unknown"), outcome(found, "no unit")) == ("FLAG_NOT_FOUND", no_unit)
    assert [record["type"] for record in found["records"]] == ["exposure"] * (len(CASES) - 2)


def test_every_evaluation_that_succeeds_takes_the_fast_path(found):
    assert found["fast"] == len(CASES) - 2
