"""On a real server: from merged lists and clicks to a report."""

import random
from collections import Counter

import pytest

from evenhand_analysis.interleaving import compare_rankers
from tests.support.evenhand import Server
from tests.support.waiting import eventually

CONFIG = """
layers:
  ranking:
    experiments:
      tower: {kind: interleaving, traffic: 1, min_duration: 0s, arms: [{name: control}, {name: treatment}]}
  layout:
    experiments:
      grid: {traffic: 1, arms: [{name: narrow}, {name: wide}]}
"""
RANKINGS = {"control": [*"sabcd"], "treatment": [*"swxyz"]}


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "data").start() as server:
        yield server


def send(server, events):
    server.client.post("/v1/events", json={"events": events}).raise_for_status()


def page(server, unit, request, **fields):
    body = {"unit": unit, "experiment": "tower", "request": request, "rankings": RANKINGS, "k": 4} | fields
    return server.client.post("/v1/interleave", json=body).raise_for_status().json()


def click(unit, request, item):
    return {"type": "click", "unit": unit, "request": request, "item": item}


def report(server, experiment="tower"):
    return server.admin.get(f"/v1/experiments/{experiment}/results").raise_for_status().json()


def test_clicks_are_credited_once_whether_they_arrive_before_or_after_their_list(server):
    server.apply(CONFIG)
    rng, units = random.Random(1), [f"u{number}" for number in range(200)]
    # Users share request ids, and like the treatment's items more.
    chosen = {
        (unit, request): [item for item in "sabcdwxyz" if rng.random() < (0.4 if item > "s" else 0.15)]
        for unit in units
        for request in ("r1", "r2")
    }
    clicks = [click(*visit, item) for visit, items in chosen.items() for item in items]
    rng.shuffle(clicks)
    early, late = clicks[:300], clicks[300:]
    server.client.post("/v1/assign/batch", json={"requests": [{"unit": u} for u in units]}).raise_for_status()
    send(server, early)
    credited, coins, deferred = Counter(), Counter(), []
    for (unit, request), items in chosen.items():
        pages = [page(server, unit, request), page(server, unit, request, offset=4, expose=False)]
        if request == "r1":
            assert page(server, unit, request) == pages[0]
        deferred.append(pages[1]["exposure"])
        coins[deferred[-1]["arm"]] += 1
        credited.update((unit, each["arm"]) for p in pages for each in p["items"] if each["item"] in items)
    strays = [click("u1", "r3", "w"), click("stranger", "r1", "w"), {"type": "click", "unit": "u1"}]
    send(server, late + deferred + early[:50] + strays)

    expected = compare_rankers(*([credited[unit, arm] for unit in units] for arm in RANKINGS))
    expected = expected.model_dump(mode="json") | {"went_first": dict(coins)}

    def settled():
        found = report(server)
        whole = found["complete"] and found["interleaving"]["clicks"] == expected["clicks"]
        return whole and found["arms"]["interleaved"]["exposures"] >= 800 and found

    found = eventually(settled)
    for name in ("won", "lost", "tied", "went_first", "preference", "interval"):
        assert found["interleaving"][name] == pytest.approx(expected[name])
    assert found["arms"]["interleaved"]["exposures"] == 800
    assert (found["arms"]["interleaved"]["units"], found["verdict"]["decision"]) == (200, "ship")
    assert sum(arm["exposures"] for arm in report(server, "grid")["arms"].values()) == 200
    eventually(lambda: 'evenhand_preference{experiment="tower"' in server.admin.get("/metrics").text)
