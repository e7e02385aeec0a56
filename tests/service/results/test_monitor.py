"""Automatic halts, ramps and the monitor's stored alarms, on real processes."""

import json
import random
import secrets
import time

import pytest

from evenhand import Client
from tests.support.evenhand import ADMIN_TOKEN, Consumer, Server, evenhand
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
RAMPS = """
metrics:
  errors: {any: error, better: lower}
layers:
  search:
    defaults: {index: v1}
    experiments:
      harmless:
        traffic: 0.1  # to begin with
        arms: [{name: control}, {name: new, params: {index: v2}}]
        goal: no_harm
        guardrails: {errors: 0.5}
        min_duration: 0s
        ramp: {to: [0.3, 0.6, 1], every: 1s, then: ship}
  cache:
    defaults: {store: old}
    experiments:
      harmful:
        traffic: 0.1
        arms: [{name: control}, {name: new, params: {store: new}}]
        goal: no_harm
        guardrails: {errors: 0.1}
        ramp: {to: [0.3, 0.6, 1], every: 1s, then: ship}
    unit_type: device
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server, kafka_server):
    """Two servers and a consumer, with what the webhook for halts and a subscriber have received."""
    folder, namespace = tmp_path_factory.mktemp("fleet"), f"test-{secrets.token_hex(6)}"
    cluster = {"redis": redis_server.url, "kafka": kafka_server.bootstrap, "namespace": namespace}
    with receiver(lambda post: 503 if len(hook.posts) == 1 else 204) as hook, receiver() as subscriber:
        webhooks = json.dumps([{"name": "log", "url": subscriber.url, "kinds": ["ramp", "pause", "ship"]}])
        with (
            Server(folder / "a", **cluster) as first,
            Server(folder / "b", **cluster) as second,
            Consumer(
                folder / "consumer", webhook_url=hook.url, webhooks=webhooks, kafka_session_s=1.5, **cluster
            ) as consumer,
        ):
            yield first, second, consumer, hook, subscriber.accepted


def assign(server, units):
    requests = [{"unit": unit, "attributes": {"country": "DE" if len(unit) % 2 else "US"}} for unit in units]
    answers = server.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
    return {unit: answer["layers"]["ranking"] for unit, answer in zip(units, answers, strict=True)}


def send_latencies(server, latencies):
    events = [{"type": "latency", "unit": unit, "value": value} for unit, value in latencies]
    server.client.post("/v1/events", json={"events": events}).raise_for_status()


def results(server, name, **query):
    return server.admin.get(f"/v1/experiments/{name}/results", params=query).raise_for_status().json()


def test_clear_harm_halts_the_whole_fleet_whatever_a_bot_sends(fleet):
    first, second, consumer, hook, _ = fleet
    chance, units = random.Random(0), [f"u{number}" for number in range(5000)]
    first.apply(CONFIG)
    served = assign(first, units)
    # One bot would hide the harm if it counted in full, and another would invent some.
    for model, value in (("slow", 1.0), ("fine", 5000.0)):
        bot = next(unit for unit in units if served[unit]["params"]["model"] == model)
        for _ in range(8):
            send_latencies(first, [(bot, value)] * 5000)
    for _ in range(3):
        slowdown = {unit: 2 if answer["params"]["model"] == "slow" else 1 for unit, answer in served.items()}
        send_latencies(first, [(unit, slowdown[unit] * chance.lognormvariate(3.5, 0.3)) for unit in units])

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

    def countries():
        """A reader waits only a few seconds for history, and may then be given no breakdown yet."""
        breakdown = results(first, "all-launches", by="country")["breakdown"]
        return breakdown and set(breakdown["segments"])

    eventually(lambda: countries() == {"DE", "US"})


def test_a_harmless_ramp_reaches_everyone_through_a_pause_and_a_crash_and_a_harmful_one_is_halted(
    fleet, tmp_path
):
    first, second, consumer, _, notified = fleet
    units, file = [f"r{number}" for number in range(4500)], tmp_path / "experiments.yaml"
    file.write_text(RAMPS)

    def command(*words):
        return evenhand(*words, "--url", first.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout

    def visit(layer, unit_type):
        """Returns the units with the feature. One unit in ten errs, or three in the harmful arm."""
        requests = [{"units": {unit_type: unit}, "layers": [layer], "expose": False} for unit in units]
        answers = first.client.post("/v1/assign/batch", json={"requests": requests}).json()["results"]
        served, events = {u: a["layers"][layer] for u, a in zip(units, answers, strict=True)}, []
        for number, (unit, answer) in enumerate(served.items()):
            if answer["arm"]:
                own = {"units": {unit_type: unit}}
                events.append(
                    own | {"type": "exposure"} | {key: answer[key] for key in ("experiment", "phase", "arm")}
                )
                errs = number % 10 < (3 if answer["params"] == {"store": "new"} else 1)
                events += [own | {"type": "error"}] * errs
        first.client.post("/v1/events", json={"events": events}).raise_for_status()
        return {unit for unit, answer in served.items() if answer["params"] == {"index": "v2"}}

    def ramp():
        return results(second, "harmless")["ramp"]

    first.apply(RAMPS)
    eventually(lambda: ramp()["waiting_for"] == ["100 units in each arm"])
    assert "Paused the ramp of harmless" in command("ramp", "pause", "harmless", "--reason", "a sale")
    visit("cache", "device")
    had = visit("search", "user")
    eventually(lambda: results(second, "harmful")["status"] == "halted")
    assert results(second, "harmful")["ramp"]["step"] < 3
    eventually(lambda: (found := ramp())["status"] == "paused" and not found["waiting_for"])
    assert "Step 1 of 4, at 10% of the layer. Paused by" in command("ramp", "status", "harmless")

    second.admin.post("/v1/experiments/harmless/ramp/resume").raise_for_status()
    eventually(lambda: ramp()["step"] > 1)
    consumer.restart()
    assert not first.apply(RAMPS)["changed"]
    deadline = time.monotonic() + 120
    while not ramp()["shipped"]:
        has = visit("search", "user")
        assert had <= has and time.monotonic() < deadline, ramp()
        had = has
        time.sleep(0.5)

    history = first.admin.get("/v1/config/history").json()["versions"]
    steps = [each["note"] for each in history if each["author"] == "ramp" and "harmless" in each["note"]]
    assert [note.partition(";")[0] for note in steps] == [
        "harmless traffic 10% → 30%",
        "harmless traffic 30% → 60%",
        "harmless traffic 60% → 100%",
        "harmless: shipped arm new",
    ]
    eventually(lambda: any(each["event"] == "ship" for each in notified))
    texts = list(dict.fromkeys(each["text"] for each in notified if each["experiment"] == "harmless"))
    assert ("paused the ramp of harmless. a sale" in texts[0], "resumed" in texts[1], len(texts)) == (
        True,
        True,
        6,
    )
    assert texts[2] == "Evenhand ramped harmless from 10% to 30% of traffic."

    with Client(first.url, local=True) as local:
        assert local.wait_until_ready()
        eventually(lambda: all(local.assign(unit, expose=False)["index"] == "v2" for unit in units[:50]))
    flag = first.client.post("/ofrep/v1/evaluate/flags/index", json={"context": {"targetingKey": "r1"}})
    assert flag.json()["value"] == "v2"
    command("config", "pull", file)
    assert "defaults: {index: v2}" in file.read_text() and "# to begin with" in file.read_text()
    assert not first.apply(file.read_text())["standing"]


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
