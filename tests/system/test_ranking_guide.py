"""The ranking guide on a real server: clicks, labels, judge, comparison, interleaving and A/B test."""

# ruff: noqa: F811

import csv
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
from pytest import approx

from evenhand_service.offline.clicks import labels_from_archive
from evenhand_service.offline.trec import read_qrels
from tests.analysis.offline.simulated_clicks import World, top
from tests.service.offline.judge.conftest import serve  # noqa: F401
from tests.support.evenhand import ADMIN_TOKEN, EVENHAND
from tests.support.programs import program
from tests.support.waiting import eventually
from tests.system.test_interleaving import RANKINGS, click, page, report, send, server  # noqa: F401

GUIDE = Path(__file__).parents[2] / "docs" / "ranking-guide.md"
EARLIER = """
layers:
  ranking:
    experiments:
      earlier: {traffic: 1, status: %s, arms: [{name: control}, {name: treatment}]}
"""
QUERIES, SHOWN = 25, 5
CURVE = 1 / np.arange(1, SHOWN + 1) ** 0.7


class Shop:
    """Searches whose clicks fall with the position."""

    def __init__(self, server):
        self.server, self.world = server, World.seeded(0, QUERIES, 12, skew=0.3)
        self.rankers = {"control": self.world.ranker(3), "treatment": self.world.ranker(3)}

    def search(self, searches, shown):
        """`shown` gives the items for a unit and a query."""
        rng, events = self.world.rng, []
        for unit in searches:
            query = rng.choice(QUERIES, p=self.world.popularity)
            for place, item in enumerate(shown(unit, query)):
                fields = {"unit": unit, "request": "search", "item": f"d{item}"}
                properties = {"query": f"query {query}", "position": place + 1}
                events.append({"type": "impression", "properties": properties, **fields})
                if rng.random() < CURVE[place] * min(2 * self.world.attractiveness[query, item], 1):
                    events.append({"type": "click", **fields})
        for start in range(0, len(events), 1000):
            send(self.server, events[start : start + 1000])

    def run_an_earlier_test(self):
        self.server.apply(EARLIER % "running")
        arms = {}
        for batch in range(4):
            units = [f"shopper-{batch}-{number}" for number in range(1000)]
            arms |= {unit: each["arm"] for unit, each in assigned(self.server, units)}
        self.search(arms, lambda unit, query: self.rankers[arms[unit]][query, :SHOWN])
        self.server.apply(EARLIER % "stopped")

    def write_files(self, directory):
        quality = self.world.quality
        tables = {
            "queries": [("id", "text"), *((f"query {q}",) * 2 for q in range(QUERIES))],
            "documents": [("id", "text"), *((f"d{d}", f"item {d}") for d in range(quality.shape[1]))],
        }
        for name, ranking in (("gbdt", self.rankers["control"]), ("tower", top(quality))):
            rows = ((f"query {q}", f"d{d}", -rank) for (q, rank), d in np.ndenumerate(ranking))
            tables[name] = [("query", "item", "score"), *rows]
        for name, rows in tables.items():
            with (directory / f"{name}.csv").open("w") as file:
                csv.writer(file).writerows(rows)

    def judge(self, request):
        query, item = (int(re.search(rf"{word} (\d+)", request.prompt)[1]) for word in ("query", "item"))
        return {str(round(3 * self.world.attractiveness[query, item])): 1}


def assigned(server, units):
    answers = server.client.post("/v1/assign/batch", json={"requests": [{"unit": unit} for unit in units]})
    return zip(units, (each["layers"]["ranking"] for each in answers.json()["results"]), strict=True)


def visit(server, units):
    """A recommender that does as assign says, for users who like the tower's items more."""
    rng, events = random.Random(3), []
    for unit, ranking in assigned(server, units):
        if ranking["reason"] == "interleave":
            shown = [each["item"] for each in page(server, unit, "r", k=5)["items"]]
        else:
            shown = RANKINGS["treatment" if ranking["params"]["model"] == "tower" else "control"]
            events += [{"type": "latency", "unit": unit, "value": rng.gauss(40, 3)}]
        events += [click(unit, "r", item) for item in shown if rng.random() < (0.3 if item > "s" else 0.1)]
    send(server, events)


def test_the_guide_takes_a_ranker_from_clicks_to_a_launch(server, serve, tmp_path):
    program("curl", "apt-get install curl")
    shop = Shop(server)
    shop.run_an_earlier_test()
    shop.write_files(tmp_path)
    judge = serve(shop.judge)
    environment = os.environ | {
        "PATH": f"{EVENHAND.parent}{os.pathsep}{os.environ['PATH']}",
        "EVENHAND_URL": server.url,
        "EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN,
        "EVENHAND_DATA_DIR": str(server.data_dir),
        "JUDGE_URL": judge.url,
        "JUDGE_MODEL": "scripted",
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
    _, labelled, _, offline, _, calls, preference, _, lift, launch = outputs
    assert "harvested from the differences between rankers" in " ".join(labelled.split())
    assert [float(each) for each in re.findall(r"^  \d +(\S+)", labelled, re.M)] == approx(CURVE, rel=0.25)
    from_clicks, filled = (read_qrels(tmp_path / f"{name}.qrels").grades for name in ("clicks", "labels"))
    assert from_clicks == {
        f"query {q}": {
            f"d{d}": filled[f"query {q}"][f"d{d}"] for each in shop.rankers.values() for d in each[q, :SHOWN]
        }
        for q in range(QUERIES)
    }
    assert len(judge.requests) == sum(len(filled[query]) - len(from_clicks[query]) for query in filled) > 0
    assert "BETTER" in offline
    assert '"reason":"interleave"' in calls and '{"item":"d","arm":"treatment"}' in calls
    assert "\nA/B TEST NEXT" in preference
    assert "\nSHIP" in lift
    assert "Shipped treatment" in launch
    assert dict(assigned(server, ["u1"]))["u1"]["params"] == {"model": "tower"}


def test_the_coin_of_an_interleaving_reveals_position_bias(server):
    server.apply((EARLIER % "running").replace("traffic: 1", "kind: interleaving, traffic: 1"))
    shop = Shop(server)

    def merged(unit, query):
        rankings = {arm: each[query].tolist() for arm, each in shop.rankers.items()}
        items = page(server, unit, "search", experiment="earlier", rankings=rankings, k=2)["items"]
        return [each["item"] for each in items]

    shop.search([f"shopper-{number}" for number in range(1500)], merged)
    found = labels_from_archive(experiments=["earlier"], data_dir=server.data_dir).report
    assert (found.method, found.impressions) == ("between_rankers", 3000)
    assert [each.examination for each in found.bias] == approx(CURVE[:2], rel=0.25)
