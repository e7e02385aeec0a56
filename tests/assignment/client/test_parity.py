"""However a team calls, the same is decided, logged and reported."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from uuid import UUID

import numpy as np
import pytest

from evenhand import AsyncClient, Client
from tests.assignment.client.world import CONFIG, DEFAULTS, visit, without
from tests.service.api.harness import KEY
from tests.support.evenhand import Server
from tests.support.waiting import eventually

VISITS = [visit(number) for number in range(450)]
PAGES = [
    {
        "experiment": "blend",
        "unit": f"u{number}",
        "request": f"r{number}",
        "rankings": {"sparse": [1, 2, 3, 4, 5, 6], "dense": [1, 7, 2, 8, 9, 3]},
        "k": 4,
        "offset": number % 2 * 4,
    }
    for number in range(40)
]
EVERY_CLIENT = pytest.mark.parametrize(
    ("kind", "local"), [(Client, False), (Client, True), (AsyncClient, False), (AsyncClient, True)]
)


def call_all(client, method, calls):
    async def with_asyncio():
        answers = [await getattr(client, method)(**call) for call in calls]
        assert await client.flush(30)
        return answers

    if isinstance(client, AsyncClient):
        return asyncio.run(with_asyncio())
    answers = [getattr(client, method)(**call) for call in calls]
    assert client.flush(30)
    return answers


@EVERY_CLIENT
def test_a_client_decides_and_logs_what_assign_does(worker, connect, kind, local):
    replies = worker.client.post("/v1/assign/batch", json={"requests": VISITS[:150]}).json()["results"]
    expected = worker.new_records()
    answers = call_all(connect(kind, local=local), "assign", VISITS[:150])

    for answer, reply in zip(answers, replies, strict=True):
        layers = {
            name: {"rankers": None, "propensity": None} | layer for name, layer in reply["layers"].items()
        }
        assert {name: asdict(layer) for name, layer in answer.layers.items()} == layers
        assert answer == DEFAULTS | {k: v for layer in layers.values() for k, v in layer["params"].items()}
        assert (answer.config_version, answer.fallback) == (1, None)
    records = worker.new_records()
    assert without(records, "id", "time") == without(expected, "id", "time")
    assert all(
        ours["id"] == theirs.get("id", ours["id"]) for ours, theirs in zip(records, expected, strict=True)
    )
    reasons = {layer["reason"] for reply in replies for layer in reply["layers"].values()}
    assert reasons == {
        *("assigned", "override", "interleave", "holdout", "no_experiment", "not_targeted", "missing_unit")
    }


@EVERY_CLIENT
def test_a_client_interleaves_and_logs_what_the_route_does(worker, connect, kind, local):
    replies = [worker.client.post("/v1/interleave", json=page).json() for page in PAGES]
    expected = worker.new_records()
    pages = call_all(connect(kind, local=local), "interleave", PAGES)
    for page, reply in zip(pages, replies, strict=True):
        assert [{"item": i, "arm": a} for i, a in zip(page.items, page.arms, strict=True)] == reply["items"]
        assert (page.reason, page.fallback) == (reply["reason"], None)
    assert without(worker.new_records(), "time") == without(expected, "time")
    assert 0 < len(expected) < len(PAGES)


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    "items", [np.arange(8)[::-1], [UUID(int=n) for n in range(8)], [1, "b", 3, "d", 5, "f"]]
)
def test_a_page_holds_the_items_that_the_caller_gave(connect, local, items):
    client, rankings = connect(local=local), {"sparse": items[:3], "dense": items[3:6]}
    pages = [client.interleave("blend", n, request="r", rankings=rankings, k=6) for n in range(9)]
    assert {frozenset(page.items) for page in pages} == {frozenset(items[:6]), frozenset(items[:3])}


def numbers_of(report):
    by_country = {value: segment["units"] for value, segment in report["breakdown"]["segments"].items()}
    assert all(
        sum(units[name] for units in by_country.values()) == arm["units"]
        for name, arm in report["arms"].items()
    )
    return {"arms": report["arms"], "ctr": report["metrics"]["ctr"]["values"], "by_country": by_country}


def results_of(data_dir, mode):
    with Server(data_dir, api_key=KEY).start() as server:
        server.apply(CONFIG)
        with Client(server.url, KEY, local=mode == "local", deadline_s=30) as client:
            assert client.wait_until_ready(30)
            for number, request in enumerate(VISITS):
                if number % 50 == 0:
                    time.sleep(0.002)  # a user's visits in one millisecond would tie for being the first
                if mode == "http":
                    server.client.post("/v1/assign", json=request).raise_for_status()
                else:
                    client.assign(**request)
            for number, request in enumerate(VISITS):
                units = {key: request[key] for key in ("unit", "units") if key in request}
                client.track("click", **units)
                client.track("purchase", **units, value=number)

        def settled():
            reports = [
                server.admin.get(f"/v1/experiments/{name}/results", params={"by": "country"}).json()
                for name in ("kept-back", "two-tower", "grid")
            ]
            purchases = sum(arm["events"]["purchase"]["count"] for arm in reports[0]["arms"].values())
            assert purchases == sum("unit" in each or "user" in each["units"] for each in VISITS)
            # Units with no user can be in partitions that the holdout's count does not wait for.
            assert all(
                arm["events"]["purchase"]["count"] == arm["units"] for arm in reports[2]["arms"].values()
            )
            return [numbers_of(report) for report in reports]

        return eventually(settled, ignoring=(KeyError, TypeError))


def test_reports_are_the_same_over_http_and_from_either_client(tmp_path):
    with ThreadPoolExecutor() as pool:
        over_http, remote, local = pool.map(
            lambda mode: results_of(tmp_path / mode, mode), ["http", "remote", "local"]
        )
    assert all(arm["units"] > 5 for report in over_http for arm in report["arms"].values())
    assert len(over_http[0]["by_country"]) > 1
    assert remote == local == over_http
