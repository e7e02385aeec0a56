"""On a real server: from a bandit's assignments and clicks to its report, its export and `ope`."""

import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
layers:
  ranking:
    experiments:
      rankers:
        kind: bandit
        status: %s
        traffic: 1
        every: 1s
        floor: 0.1
        min_duration: 0s
        context: [country]
        guardrails: {latency_p95: 1}
        arms: [{name: a}, {name: b}, {name: c}]
"""
RATES = {"DE": {"a": 0.5, "b": 0.1, "c": 0.2}, "US": {"a": 0.4, "b": 0.1, "c": 0.2}}
UNRUN = {"DE": "c", "US": "b"}
ROUNDS, REQUESTS = 3, 1500


def results(server, **params):
    return server.admin.get("/v1/experiments/rankers/results", params=params)


def listing(server):
    return server.admin.get("/v1/experiments").raise_for_status().json()["experiments"][0]["results"]


def counted(server, decisions, rewarded):
    def report():
        found = results(server).raise_for_status().json()
        arms = found["bandit"]["arms"].values()
        totals = [sum(arm[name] for arm in arms) for name in ("decisions", "rewarded")]
        return found if found["complete"] and totals == [decisions, rewarded] else None

    return eventually(report)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The server, and its callers' own count of each arm's requests and clicks."""
    rng, drawn, clicked = random.Random(0), Counter(), Counter()
    with Server(tmp_path_factory.mktemp("bandit") / "data").start() as server:
        server.apply(CONFIG % "running")

        def assign(requests):
            return (
                server.client.post("/v1/assign/batch", json={"requests": requests}).raise_for_status().json()
            )

        for turn in range(ROUNDS):
            requests = [
                {
                    "unit": f"u{rng.randrange(600)}",
                    "id": f"r{turn}-{n}",
                    "attributes": {"country": [*RATES][n % 2]},
                }
                for n in range(REQUESTS)
            ]
            events = []
            for request, answer in zip(requests, assign(requests)["results"], strict=True):
                arm, own = (
                    answer["layers"]["ranking"]["arm"],
                    {"unit": request["unit"], "request": request["id"]},
                )
                click = rng.random() < RATES[request["attributes"]["country"]][arm]
                events += [
                    own | {"type": "latency", "value": rng.uniform(20, 40)},
                    *[own | {"type": "click"}] * 2 * click,
                ]
                drawn[arm], clicked[arm] = drawn[arm] + 1, clicked[arm] + click
            server.client.post("/v1/events", json={"events": events}).raise_for_status()
            counted(server, drawn.total(), clicked.total())
        yield server, drawn, clicked


def cli(server, *arguments, **options):
    return evenhand(
        *arguments,
        EVENHAND_URL=server.url,
        EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN,
        EVENHAND_DATA_DIR=str(server.data_dir),
        **options,
    )


def test_the_report_names_the_best_arm_in_every_form(site):
    server, drawn, clicked = site
    report = counted(server, drawn.total(), clicked.total())
    assert {name: arm["decisions"] for name, arm in report["bandit"]["arms"].items()} == drawn
    assert (report["verdict"]["decision"], report["verdict"]["arm"]) == ("ship", "a")
    listed = eventually(lambda: (each := listing(server)) and each["decision"] == "ship" and each)
    assert (listed["lead"]["arm"], listed["units"] <= 600) == ("a", True)
    assert {check["status"] for check in report["health"].values()} == {"pass"}
    assert list(report["bandit"]["contexts"]) == ["country=DE", "country=US"]
    gain = report["bandit"]["gain"]["summary"]
    for text in (cli(server, "results", "rankers").stdout, server.admin.get("/experiments/rankers").text):
        assert all(
            each in " ".join(text.split()) for each in (gain, "cannot measure retention", "country=DE")
        )
    assert 'evenhand_bandit_weight{arm="b"' in eventually(
        lambda: (text := server.admin.get("/metrics").text) and "bandit_gain" in text and text
    )


def test_what_a_bandit_cannot_give_is_refused_with_the_reason(site):
    server = site[0]
    assert "is a bandit, which has no breakdown" in results(server, by="country").text
    assert "several arms" in results(server, metric="x: {count: click}").text
    assert "--ope" in cli(server, "export", "rankers", "--units", status=1).stderr


def test_ope_finds_the_value_of_a_policy_that_never_ran(site, tmp_path):
    server, drawn, _ = site
    cli(server, "export", "rankers", "--ope", "-o", path := tmp_path / "log.parquet")
    log = pq.read_table(path)
    assert Counter(log["arm"].to_pylist()) == drawn
    pq.write_table(
        log.append_column("unrun", pa.array(map(UNRUN.get, log["dimension:country"].to_pylist()))), path
    )
    found = json.loads(
        cli(
            server,
            "ope",
            path,
            "--action",
            "arm",
            "--target-action",
            "unrun",
            "--context",
            "dimension:country",
            "--json",
        ).stdout
    )
    estimate, truth = (
        found["estimates"][found["estimator"]],
        sum(RATES[c][arm] for c, arm in UNRUN.items()) / 2,
    )
    # The draws depend on when the weights moved, so no seed fixes them.
    assert estimate["value"] == pytest.approx(truth, abs=4 * estimate["se"])
    high = estimate["interval"][1]
    assert high < found["logging"]["value"] and found["units"] == len(set(log["unit"].to_pylist()))


def test_an_ended_phase_keeps_its_results(site):
    server, drawn, clicked = site
    running = counted(server, drawn.total(), clicked.total())["bandit"]
    server.apply(CONFIG % "stopped")
    ended = counted(server, drawn.total(), clicked.total())
    assert (ended["status"], ended["verdict"]["arm"]) == ("stopped", "a")
    assert ended["bandit"]["gain"]["summary"] == running["gain"]["summary"]
