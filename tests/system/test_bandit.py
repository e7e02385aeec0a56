"""A bandit's life on real Redis and Kafka: it learns, loses an arm, reports, outlasts Redis, and ships."""

import csv
import random
from collections import Counter

import pytest

from evenhand import Client
from evenhand_service.runtime.clock import now_ms
from tests.support.evenhand import ADMIN_TOKEN, Consumer, Server, evenhand
from tests.support.redis import RedisServer
from tests.support.waiting import eventually

CONFIG = """
dimensions: [country]
layers:
  ranking:
    defaults: {model: old}
    experiments:
      rankers:
        kind: bandit
        traffic: 1
        every: 1s
        floor: 0.1
        context: [country]
        guardrails: {latency_p95: 0.2}
        arms:
          - {name: a, params: {model: a}}
          - {name: b, params: {model: b}}
          - {name: slow, params: {model: slow}}
"""
BEST = {"DE": "a", "US": "b"}


def visit(client, rng, count):
    """The draws by country, arm and propensity, and the clicks, which are yet to be sent."""
    drawn, clicks = Counter(), []
    for _ in range(count):
        unit, country = f"u{rng.randrange(1500)}", rng.choice(list(BEST))
        answer = client.assign(unit, attributes={"country": country})
        drawn[country, answer["model"], answer.layers["ranking"].propensity] += 1
        latency = rng.gauss(200 if answer["model"] == "slow" else 40, 5)
        client.track("latency", unit, value=latency, request=answer.id)
        if rng.random() < (0.4 if answer["model"] == BEST[country] else 0.1):
            clicks.append({"type": "click", "unit": unit, "request": answer.id})
    assert client.flush(30)
    return drawn, clicks


def chances(server):
    requests = [
        {"unit": n, "attributes": {"country": each}, "expose": False} for each in BEST for n in range(200)
    ]
    results = server.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
    return {
        (request["attributes"]["country"], (answer := result["layers"]["ranking"])["arm"]): answer[
            "propensity"
        ]
        for request, result in zip(requests, results, strict=True)
    }


@pytest.mark.calibrate
def test_a_bandit_learns_from_late_rewards_loses_a_slow_arm_outlasts_redis_and_ships(tmp_path, cluster):
    learned = {("DE", "a"): 0.9, ("DE", "b"): 0.1, ("US", "a"): 0.1, ("US", "b"): 0.9}
    rng, archive = random.Random(1), tmp_path / "archive"
    with RedisServer(tmp_path / "redis") as redis:
        settings = cluster | {"redis": redis.url, "archive": archive, "partitions": 2}
        with (
            Server(tmp_path / "node", workers=1, **settings) as server,
            Consumer(tmp_path / "consumer", **settings) as consumer,
        ):
            server.apply(CONFIG)
            with Client(server.url, local=True, poll_interval_s=0.05) as client:
                assert client.wait_until_ready(30)
                drawn, clicks = visit(client, rng, 3000)

                def history():
                    return server.admin.get("/v1/config/history").json()["versions"]

                eventually(lambda: len(history()) == 2, timeout_s=120)
                assert history()[1]["author"] == "guardrail" and "arm slow removed" in history()[1]["note"]
                eventually(lambda: set(chances(server).values()) == {0.5})

                server.client.post("/v1/events", json={"events": clicks}).raise_for_status()
                eventually(lambda: chances(server) == learned)
                assert len(history()) == 2

                def local_chance():
                    answer = client.assign("u1", attributes={"country": "DE"}, expose=False)
                    return answer.layers["ranking"].propensity

                eventually(lambda: local_chance() in (0.1, 0.9))
                later, _ = visit(client, rng, 500)
                assert {(country, arm): chance for country, arm, chance in later} == learned

            server.apply(CONFIG.replace("every: 1s", "every: 2s"))
            assert chances(server) == learned

            sent_ms = now_ms()
            eventually(lambda: server.admin.get("/v1/status").json()["consumers"]["as_of_ms"] > sent_ms)
            where = (
                "--redis",
                redis.url,
                "--kafka",
                cluster["kafka"],
                "--archive",
                archive,
                "--namespace",
                cluster["namespace"],
            )
            evenhand("export", *where, "--data-dir", tmp_path / "reader", "-o", tmp_path / "events.csv")
            with (tmp_path / "events.csv").open() as file:
                exposures = [row for row in csv.DictReader(file) if row["type"] == "exposure"]
            assert Counter((row["dimension:country"], row["propensities"]) for row in exposures) == {
                (country, f"rankers:1:{arm}={chance}"): n
                for (country, arm, chance), n in (drawn + later).items()
            }

            log = tmp_path / "log.csv"
            evenhand("export", "rankers", "--ope", *where, "--data-dir", tmp_path / "reader", "-o", log)
            with log.open() as file:
                rows = list(csv.DictReader(file))
            logged = Counter((row["dimension:country"], row["arm"], float(row["propensity"])) for row in rows)
            assert logged == drawn + later
            assert sum(float(row["reward"]) for row in rows) == len(clicks)

            def reported():
                found = server.admin.get("/v1/experiments/rankers/results").json()["bandit"]
                return found if found["decisions"] == len(rows) else None

            arms = eventually(reported)["arms"]
            assert arms["slow"]["standing"] == "removed"
            for name, arm in arms.items():
                own = [(float(row["reward"]), float(row["propensity"])) for row in rows if row["arm"] == name]
                assert arm["decisions"] == len(own)
                rate = sum(reward / chance for reward, chance in own) / sum(1 / chance for _, chance in own)
                assert arm["rate"] == pytest.approx(rate)

            consumer.kill()
            redis.kill()
            server.restart()
            assert chances(server) == learned
            redis.start()
            eventually(lambda: server.admin.get("/v1/status").json()["store_error"] is None)
            assert chances(server) == learned

            options = {"EVENHAND_URL": server.url, "EVENHAND_ADMIN_TOKEN": ADMIN_TOKEN}
            eventually(
                lambda: server.admin.post("/v1/experiments/rankers/ship", json={"arm": "b"}).is_success
            )
            assert "(no_experiment)" in (
                explained := evenhand("explain", "u1", "--id", "r1", **options).stdout
            )
            assert '{"model": "b"}' in explained
