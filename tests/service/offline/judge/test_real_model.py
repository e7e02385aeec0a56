"""The protocol against llama.cpp. The model is too small to judge well, so nothing here depends on that."""

import json
import math

import httpx
import pytest
from pytest import approx

from evenhand.errors import InvalidInput
from evenhand_service.offline import trec
from evenhand_service.offline.compare import compare_scores
from evenhand_service.offline.judge import ChatEndpoint, Judge, judge_lists, judge_runs
from evenhand_service.offline.judge.endpoint import API_KEY
from tests.service.offline.given import text
from tests.support.evenhand import evenhand
from tests.support.llama import LlamaServer

KEY = "llama-test-key"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with LlamaServer(tmp_path_factory.mktemp("llama"), KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(API_KEY, KEY)


def test_the_command_writes_the_model_s_expected_grades(llama, collection):
    command = ["offline", "judge", *collection.runs, "--queries", collection.queries, "--documents"]
    command += [collection.documents, "--endpoint", llama.url, "--model", "smollm2", "-o", collection.output]
    report = json.loads(evenhand(*command, "--param", "grammar=root ::= [0-3]", "--json").stdout)
    assert (report["labels"], report["with_probabilities"]) == (7, 7)
    assert report["plan"]["estimated_tokens"] == approx(report["tokens_used"], rel=0.4)
    grades = trec.read_qrels(collection.output).grades
    assert len({*grades["q1"].values()}) == 4

    # The same probabilities, by llama.cpp's own protocol.
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=llama.url.removesuffix("/v1"), headers=headers, trust_env=False) as client:
        messages = [{"role": "user", "content": report["plan"]["example"]}]
        request = client.post("/apply-template", json={"messages": messages}, timeout=100).json()
        reply = client.post("/completion", json=request | {"n_predict": 1, "n_probs": 20}, timeout=100).json()
    top = reply["completion_probabilities"][0]["top_logprobs"]
    chances = {int(each["token"]): math.exp(each["logprob"]) for each in top if each["token"] in list("0123")}
    assert grades["q1"]["d0"] == approx(
        sum(g * p for g, p in chances.items()) / sum(chances.values()), abs=0.1
    )

    assert (
        "model-labelled"
        in evenhand("offline", "compare", "--qrels", collection.output, *collection.runs).stdout
    )


def test_lists_are_judged_in_both_orders(llama, collection, tmp_path):
    with ChatEndpoint(llama.url, "smollm2", parameters={"grammar": "root ::= [AB]"}) as endpoint:
        texts, output = (collection.queries, collection.documents), tmp_path / "verdicts.csv"
        report = judge_lists(*collection.runs, *texts, Judge(endpoint), output, depth=1)
    assert (report.labels, report.with_probabilities, report.position_bias.inputs) == (2, 2, 1)
    assert compare_scores(output).metrics["wins"].pairs == 2


def test_a_prompt_past_the_context_is_missing(llama, collection):
    text(collection.queries, f"id,text\nq1,wings\nq2,{'1 ' * 2000}\n")
    with ChatEndpoint(llama.url, "smollm2", parameters={"grammar": "root ::= [0-3]"}) as endpoint:
        report = judge_runs(judge=Judge(endpoint), depth=1, **vars(collection))
    assert (report.labels, report.missing) == (2, 1)
    assert "context size" in report.notes[0]


def test_prose_is_no_grade(llama, collection):
    with ChatEndpoint(llama.url, "smollm2", parameters={"max_tokens": 8}) as endpoint:
        assert "Paris" in endpoint("The capital of France is").text
        judge = Judge(endpoint, prompt="Write a poem about {query} and {document}")
        with pytest.raises(InvalidInput, match=r"3 answers could not be read.*cut off at max_tokens"):
            judge_runs(judge=judge, depth=1, **vars(collection))


def test_a_wrong_key_is_named(llama, monkeypatch):
    monkeypatch.setenv(API_KEY, "wrong")
    with ChatEndpoint(llama.url, "smollm2") as endpoint, pytest.raises(InvalidInput, match=API_KEY):
        endpoint("Hello")
