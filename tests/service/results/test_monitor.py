"""Automatic halts and the monitor's stored alarms, on real processes."""

import random

from tests.support.evenhand import Consumer, Server
from tests.support.redis import RedisServer
from tests.support.waiting import eventually
from tests.support.webhook import receiver

CONFIG = """
dimensions: [country]
holdout: {name: all-launches, traffic: 0.1}
layers:
  ranking:
    defaults: {model: old}
    experiments:
      slow:
        traffic: 0.5
        arms: [{name: control}, {name: treatment, params: {model: slow}}]
        guardrails: {latency_p95: 0.1}
      fine:
        traffic: 0.5
        arms: [{name: control}, {name: treatment, params: {model: fine}}]
        guardrails: {latency_p95: 0.1}
"""


def assign(server, units):
    requests = [{"unit": unit, "attributes": {"country": "DE" if len(unit) % 2 else "US"}} for unit in units]
    answers = server.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
    return {unit: answer["layers"]["ranking"] for unit, answer in zip(units, answers, strict=True)}


def send_latencies(server, latencies):
    events = [{"type": "latency", "unit": unit, "value": value} for unit, value in latencies]
    server.client.post("/v1/events", json={"events": events}).raise_for_status()


def results(server, name, **query):
    return server.admin.get(f"/v1/experiments/{name}/results", params=query).raise_for_status().json()


def test_clear_harm_halts_the_whole_fleet_whatever_a_bot_sends(tmp_path, cluster):
    chance, units = random.Random(0), [f"u{number}" for number in range(5000)]
    with (
        receiver(lambda post: 503 if len(hook.posts) == 1 else 204) as hook,
        Server(tmp_path / "a", **cluster) as first,
        Server(tmp_path / "b", **cluster) as second,
        Consumer(tmp_path / "consumer", webhook_url=hook.url, **cluster) as consumer,
    ):
        first.apply(CONFIG)
        served = assign(first, units)
        # One bot would hide the harm if it counted in full, and another would invent some.
        for model, value in (("slow", 1.0), ("fine", 5000.0)):
            bot = next(unit for unit in units if served[unit]["params"]["model"] == model)
            for _ in range(8):
                send_latencies(first, [(bot, value)] * 5000)
        for _ in range(3):
            slowdown = {
                unit: 2 if answer["params"]["model"] == "slow" else 1 for unit, answer in served.items()
            }
            send_latencies(
                first, [(unit, slowdown[unit] * chance.lognormvariate(3.5, 0.3)) for unit in units]
            )

        victim = next(unit for unit in units if served[unit]["params"]["model"] == "slow")
        for node in (first, second):
            eventually(lambda node=node: node.client.get("/readyz").is_success)
            eventually(lambda node=node: assign(node, [victim])[victim]["reason"] == "halted")
        assert assign(second, [victim])[victim]["params"] == {"model": "old"}

        report = eventually(lambda: (found := results(second, "slow"))["complete"] and found)
        (evidence,) = report["halt"]["evidence"]
        assert (report["status"], report["verdict"]["decision"]) == ("halted", "hold")
        assert (evidence["metric"], evidence["arm"]) == ("latency_p95", "treatment")
        assert evidence["statistics"]["treatment"] > 1.5 * evidence["statistics"]["control"]

        (posted,) = eventually(lambda: hook.accepted)
        assert list(posted) == ["event", "text", "experiment", "phase", "time", "reason", "evidence"]
        assert (posted["text"], posted["evidence"]) == (
            f"Evenhand halted slow: {evidence['reason']}",
            [evidence],
        )
        assert "secret-path" not in consumer.log
        assert results(first, "fine")["status"] == "running"

        held = sum(answer["reason"] == "holdout" for answer in served.values())
        arms = results(first, "all-launches")["arms"]
        assert (arms["holdout"]["units"], arms["everyone_else"]["units"]) == (held, len(units) - held)
        segments = results(first, "all-launches", by="country")["breakdown"]["segments"]
        assert set(segments) == {"DE", "US"}


def test_an_alarm_stands_after_later_data_hides_it_and_after_redis_is_flushed(
    tmp_path, kafka_server, namespace
):
    def expose(arm, units):
        shown = {"type": "exposure", "experiment": "fine", "phase": 1, "arm": arm}
        events = [shown | {"unit": f"{arm}-{number}"} for number in units]
        node.client.post("/v1/events", json={"events": events}).raise_for_status()

    def alarm_stands():
        report = results(node, "fine")
        balanced = [arm["units"] for arm in report["arms"].values()] == [1000, 1000]
        return balanced and report["health"]["srm"]["status"] == "fail" and report["timeline"]["points"]

    with RedisServer(tmp_path / "redis") as redis:
        cluster = {"redis": redis.url, "kafka": kafka_server.bootstrap, "namespace": namespace}
        with Server(tmp_path / "node", **cluster) as node, Consumer(tmp_path / "consumer", **cluster):
            node.apply(CONFIG)
            expose("control", range(1000))
            eventually(lambda: "Found at" in results(node, "fine")["health"]["srm"]["detail"])
            expose("treatment", range(1000))
            eventually(alarm_stands)
            redis.flush()
            eventually(alarm_stands)
            assert results(node, "fine")["verdict"]["decision"] == "hold"
