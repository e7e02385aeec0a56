"""The compose file's services as local processes: one cluster, which the tests use in turn."""

import asyncio
import re
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from evenhand_service.pipeline.kafka.topic import describe_durability
from evenhand_service.runtime.settings import Settings
from tests.deployment.compose import SECRETS, LocalCompose
from tests.deployment.monitoring import PROMETHEUS, alerts, panel_queries, read_yaml
from tests.service.api import harness
from tests.service.pipeline.broker import Topic
from tests.support.programs import program
from tests.support.waiting import eventually

UNITS = 400


def bearer(secret):
    return {"Authorization": f"Bearer {SECRETS[secret]}"}


def run_to_end(process):
    with process.start(wait=False):
        assert process.wait() == 0, process.log


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    program("traefik")
    compose = LocalCompose(tmp_path_factory.mktemp("compose"))
    url = f"http://127.0.0.1:{compose.port('proxy', 8000)}"
    with ExitStack() as stack:
        names = ("redis", "kafka", "api-1", "api-2", "consumer")
        running = {name: stack.enter_context(compose.process(name)) for name in names}
        for name in ("api-1", "api-2"):
            running[name].ready = partial(compose.healthy, name)
            running[name].wait_until_ready()
        run_to_end(compose.process("first-config"))
        stack.enter_context(compose.process("proxy"))
        client, admin = (
            stack.enter_context(
                httpx.Client(base_url=url, headers=bearer(secret), trust_env=False, timeout=30)
            )
            for secret in SECRETS
        )
        eventually(
            lambda: all(client.get("/readyz").is_success for _ in range(4)), ignoring=[httpx.HTTPError]
        )
        yield SimpleNamespace(compose=compose, running=running, client=client, admin=admin)


@pytest.fixture(scope="module")
def enrolled(up):
    """How many units the first experiment has. Each reports a latency, and some click."""
    count = 0
    for n in range(UNITS):
        answer = up.client.post("/v1/assign", json={"unit": f"u{n}"}).raise_for_status().json()
        count += answer["layers"]["ranking"]["arm"] is not None
    events = [{"type": "click", "unit": f"u{n}"} for n in range(0, UNITS, 3)]
    events += [{"type": "latency", "unit": f"u{n}", "value": 40} for n in range(UNITS)]
    up.client.post("/v1/events", json={"events": events}).raise_for_status()
    return count


def scrape(up):
    """Each target's samples, fetched as prometheus.yml says."""
    [job] = read_yaml(PROMETHEUS / "prometheus.yml")["scrape_configs"]
    [secret] = up.compose.services["prometheus"]["secrets"]
    assert job["authorization"]["credentials_file"] == secret["target"]
    for target in job["static_configs"][0]["targets"]:
        url = f"http://{up.compose.localise('prometheus', target)}/metrics"
        families = text_string_to_metric_families(up.admin.get(url).raise_for_status().text)
        yield [sample for family in families for sample in family.samples]


def test_traffic_through_the_one_port_reaches_both_nodes_and_the_results(up, enrolled):
    def counted():
        arms = up.admin.get("/v1/experiments/two-tower/results").json()["arms"]
        return sum(arm["units"] for arm in arms.values())

    eventually(lambda: counted() == enrolled > 0)
    for samples in scrape(up):
        assert next(each.value for each in samples if each.name == "evenhand_assignments_total") > 0


def test_the_port_wants_the_secrets(up):
    assert up.admin.post("/v1/assign", json={"unit": "u"}).status_code == 403
    assert up.client.get("/v1/config").status_code == 403
    assert up.client.get("/v1/config", headers={"Authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.usefixtures("enrolled")
def test_alerts_and_panels_name_only_series_and_labels_that_are_exported(up):
    def all_exported():
        samples = next(scrape(up))
        for query in [rule["expr"] for rule in alerts()] + panel_queries():
            for name, selector in re.findall(r"\b(evenhand_\w+)(?:\{(.*?)\})?", query):
                found = [each.labels for each in samples if each.name == name]
                wanted = set(re.findall(r'(\w+)="(.*?)"', selector))
                assert any(wanted <= labels.items() for labels in found), f"no {name}{{{selector}}}"
                grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
                assert grouped <= {"instance", *found[0]}, f"{name} lacks one of {grouped}"
        return True

    eventually(all_exported, interval_s=0.5)


def test_the_broker_syncs_each_batch_even_of_a_topic_that_does_not_ask_for_it(up):
    bootstrap = up.compose.environment("consumer")["EVENHAND_KAFKA"]
    (topic := Topic(Settings(namespace="older"), bootstrap)).create(1)
    found = asyncio.run(describe_durability(topic.name, {"bootstrap_servers": bootstrap}))
    assert found.configs["flush.messages"] == "1"


def test_the_locust_profile_runs_without_a_failure(up):
    options = ("--headless", "--users", 2, "--spawn-rate", 2, "--run-time", 1, "--only-summary")
    locust = up.compose.process("locust", *options)
    run_to_end(locust)
    assert re.search(r"/v1/assign +[1-9]\d* +0\(", locust.log), locust.log


def test_starting_again_undoes_no_newer_edit(up):
    config = up.admin.get("/v1/config").json() | {"dimensions": ["country", "device"]}
    version = up.admin.put("/v1/config", json=config).raise_for_status().json()["version"]
    run_to_end(up.compose.process("first-config"))
    assert up.admin.get("/v1/config/history").json()["versions"][-1]["version"] == version


def test_the_port_keeps_answering_when_a_node_stops(up):
    assert up.running["api-2"].stop() == 0
    assert not up.compose.healthy("api-2")
    assert {up.client.post("/v1/assign", json={"unit": "u"}).status_code for _ in range(20)} == {200}
    up.running["api-2"].start()
    eventually(lambda: up.compose.healthy("api-2"))


def test_the_time_of_a_halt_is_exported_even_while_redis_is_down(up):
    def halted_s():
        return harness.scrape(up.admin)["evenhand_experiment_halted_timestamp_seconds", "two-tower", "1"]

    assert halted_s() == 0
    before_s = int(time.time())
    up.admin.post("/v1/experiments/two-tower/halt").raise_for_status()
    eventually(lambda: all(halted_s() for _ in range(4)))
    up.running["redis"].kill()
    eventually(lambda: before_s <= halted_s() <= time.time())
