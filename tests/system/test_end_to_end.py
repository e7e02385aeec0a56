"""The whole path, from HTTP to the report, on real processes."""

import random

from evenhand_service.runtime.clock import now_ms
from tests.chaos import lossless
from tests.chaos.audit import counts_of, misses
from tests.chaos.fleet import Fleet


def requests_for(time_ms):
    """Assignments and events, out of order, with some that have ids sent twice."""
    rng, requests = random.Random(0), []
    for batch in range(40):
        entries = [
            {"unit": f"u{rng.randrange(1500)}", "time": time_ms + rng.randrange(1000), "id": f"{batch}-{n}"}
            for n in range(300)
        ]
        events = [
            entry | {"type": rng.choice(["click", "latency", "purchase"]), "value": rng.randrange(500)}
            for entry in entries[100:]
        ]
        requests += [("/v1/assign/batch", {"requests": entries[:100]}), ("/v1/events", {"events": events})]
    requests += rng.sample(requests, 20)
    return rng.sample(requests, len(requests))


def arms_after(fleet, requests):
    with fleet:
        fleet.configure()
        for turn, (path, body) in enumerate(requests):
            fleet.nodes[turn % len(fleet.nodes)].client.post(path, json=body).raise_for_status()
        fleet.settle()
        return {phase.key: fleet.report(phase)["arms"] for phase in fleet.version().phases}


def test_two_nodes_and_a_consumer_give_exactly_the_counts_of_embedded_mode(tmp_path, cluster):
    requests = requests_for(now_ms() + 60_000)
    embedded = arms_after(Fleet(tmp_path / "embedded", workers=1), requests)
    clustered = arms_after(Fleet(tmp_path / "cluster", nodes=2, workers=1, consumers=1, **cluster), requests)

    assert clustered == embedded
    everyone = [counts_of(arm) for arm in embedded["steady:1"].values()]
    assert sum(arm["exposures"] for arm in everyone) == 4000
    assert all(arm["click"][0] > 100 for arm in everyone)


def test_an_embedded_server_killed_under_load_counts_every_acknowledged_event_once(tmp_path):
    kills = ["node_killed", "node_killed_mid_frame"]
    assert misses(lossless.embedded(tmp_path, seed=1, faults=2, events=10_000, rate=4_000, only=kills)) == []
