"""Names that clients invent without end, and one unit that never stops, under a memory cap."""

import json
import random
import secrets

import pytest

from evenhand_analysis.aggregates.summary import OTHER
from evenhand_service.history.breakdowns import LISTED_VALUES
from evenhand_service.pipeline.rollup.vocabulary import LISTED_TYPES
from tests.stress.capped import MIB, capped_server, results, send, settle
from tests.support.waiting import eventually

BATCH = 5000
PARTITIONS = 12
GUARDED = """
layers:
  ranking:
    experiments:
      slow: {traffic: 1, arms: [{name: control}, {name: treatment}], guardrails: {latency_p95: 0.1}}
"""


def total(report, count):
    return sum(count(arm) for arm in report["arms"].values())


def size_bytes(directory, pattern):
    return sum(path.stat().st_size for path in directory.glob(pattern))


@pytest.mark.parametrize("batches", [3, pytest.param(100, marks=pytest.mark.calibrate)])
def test_a_flood_of_names_is_counted_whole_in_a_report_and_a_store_of_bounded_size(tmp_path, batches):
    def name():
        return secrets.token_hex(32)

    with capped_server(tmp_path / "data") as server:
        for batch in range(batches):
            units = [f"{batch}-{number}" for number in range(BATCH)]
            requests = [{"unit": unit, "id": name(), "attributes": {"country": name()}} for unit in units]
            send(server, "/v1/assign/batch", requests=requests)
            events = [
                {"type": name(), "units": {"user": unit, name(): unit}, "id": name(), "request": name()}
                for unit in units
            ]
            send(server, "/v1/events", events=events)
        send(server, "/v1/events", events=[{"type": "purchase", "unit": "0-0", "value": 7}])
        settle(server)

        report, sent = results(server, "two-tower").json(), batches * BATCH
        assert total(report, lambda arm: arm["units"]) == sent
        assert (
            total(report, lambda arm: sum(each["count"] for each in arm["events"].values())) == 2 * sent + 1
        )
        assert total(report, lambda arm: arm["events"].get("purchase", {}).get("sum", 0)) == 7
        for arm in report["arms"].values():
            assert OTHER in arm["events"] and len(arm["events"]) <= PARTITIONS * LISTED_TYPES

        def broken_down():
            reply = results(server, "two-tower", by="country")
            return OTHER in json.dumps(reply.json()["breakdown"]) and reply

        assert len(eventually(broken_down, interval_s=0.5).content) < PARTITIONS * LISTED_VALUES * 2000
        assert len(server.admin.get("/metrics").content) < 100_000
        assert 0 < size_bytes(server.data_dir, "*.sqlite*") < 32 * MIB


@pytest.mark.calibrate
@pytest.mark.timeout(1800)
def test_one_bot_with_ten_million_events_hides_no_harm_and_spoils_no_metric(tmp_path):
    chance, units = random.Random(0), [f"u{number}" for number in range(BATCH)]
    # Half is for the bot's history, and a third is address space that the consumer reserves but never uses.
    with capped_server(tmp_path / "data", GUARDED, headroom_bytes=3072 * MIB) as server:
        answers = send(server, "/v1/assign/batch", requests=[{"unit": unit} for unit in units]).json()
        arms = dict(
            zip(units, (each["layers"]["ranking"]["arm"] for each in answers["results"]), strict=True)
        )
        bot = next(unit for unit in units if arms[unit] == "treatment")
        flood = [{"type": "click", "unit": bot}, {"type": "latency", "unit": bot, "value": 1}] * (BATCH // 2)
        body = json.dumps({"events": flood})
        for _ in range(10_000_000 // BATCH):
            # The journal's quota holds the bot back until the consumer has caught up.
            eventually(lambda: server.client.post("/v1/events", content=body).is_success, timeout_s=300)
        settle(server, timeout_s=900)

        for _ in range(3):
            events = [
                {
                    "type": "latency",
                    "unit": unit,
                    "value": chance.lognormvariate(3.5 + (arm != "control"), 0.3),
                }
                for unit, arm in arms.items()
            ]
            send(server, "/v1/events", events=events)
        eventually(lambda: results(server, "slow").json()["status"] == "halted", timeout_s=300, interval_s=1)
        settle(server)

        report = results(server, "slow").json()
        treated = report["arms"]["treatment"]
        assert treated["events"]["click"]["count"] == 5_000_000
        assert report["metrics"]["ctr"]["values"]["treatment"] < 1000 / treated["units"] * 1.01
        assert [each["metric"] for each in report["halt"]["evidence"]] == ["latency_p95"]
