"""On a real server: from merged lists and clicks to a report, and the ranking guide's commands."""

import os
import random
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from evenhand_analysis.interleaving import compare_rankers
from tests.support.evenhand import ADMIN_TOKEN, EVENHAND, Server
from tests.support.programs import program
from tests.support.waiting import eventually

GUIDE = Path(__file__).parents[2] / "docs" / "ranking-guide.md"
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


def write_runs(directory):
    rng, qrels, runs = random.Random(2), [], {"gbdt": [], "tower": []}
    for query in range(60):
        for item in range(20):
            grade = rng.randrange(4)
            qrels.append(f"q{query} 0 d{item} {grade}\n")
            for name, noise in (("gbdt", 3), ("tower", 1)):
                runs[name].append(f"q{query} Q0 d{item} {item} {rng.gauss(grade, noise):.4f} {name}\n")
    (directory / "qrels.txt").write_text("".join(qrels))
    for name, lines in runs.items():
        (directory / f"{name}.run").write_text("".join(lines))


def visit(server, units):
    """A recommender that does as assign says, for users who like the tower's items more."""
    rng, events = random.Random(3), []
    answers = server.client.post("/v1/assign/batch", json={"requests": [{"unit": unit} for unit in units]})
    for unit, answer in zip(units, answers.json()["results"], strict=True):
        ranking = answer["layers"]["ranking"]
        if ranking["reason"] == "interleave":
            shown = [each["item"] for each in page(server, unit, "r", k=5)["items"]]
        else:
            shown = RANKINGS["treatment" if ranking["params"]["model"] == "tower" else "control"]
            events += [{"type": "latency", "unit": unit, "value": rng.gauss(40, 3)}]
        events += [click(unit, "r", item) for item in shown if rng.random() < (0.3 if item > "s" else 0.1)]
    send(server, events)


def test_the_guide_takes_a_ranker_from_offline_scores_to_a_launch(server, tmp_path):
    program("curl", "apt-get install curl")
    write_runs(tmp_path)
    environment = os.environ | {
        "PATH": f"{EVENHAND.parent}{os.pathsep}{os.environ['PATH']}",
        "EVENHAND_URL": server.url,
        "EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN,
        "no_proxy": "127.0.0.1",
    }
    cohorts, outputs = iter((400, 1500)), []
    for block in re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.S):
        if block.startswith("evenhand results"):
            visit(server, [f"visitor-{number}" for number in range(next(cohorts))])
            eventually(lambda: report(server)["verdict"]["decision"] == "ship")
        script = block.replace(
            "min_duration: 7d", "min_duration: 0s"
        )  # the one thing that a test cannot wait for
        done = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        outputs.append(done.stdout)
    offline, _, calls, preference, _, lift, launch = outputs
    assert "ndcg@10" in offline
    assert '"reason":"interleave"' in calls and '{"item":"d","arm":"treatment"}' in calls
    assert "\nA/B TEST NEXT" in preference
    assert "\nSHIP" in lift
    assert "Shipped treatment" in launch
    assigned = server.client.post("/v1/assign", json={"unit": "u1"}).json()
    assert assigned["layers"]["ranking"]["params"] == {"model": "tower"}
