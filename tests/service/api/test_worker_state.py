"""A worker's background work outlives its own failures."""

import asyncio

from evenhand.versions import edits
from evenhand_service.api.worker_state import keep_running
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from tests.service.api.harness import scrape
from tests.support.waiting import eventually

AGE = ("evenhand_config_age_seconds", "0")


def test_while_refreshing_fails_the_last_config_is_served_and_ages_and_then_it_catches_up(
    own_worker, monkeypatch
):
    def reason():
        return own_worker.client.post("/v1/assign", json={"unit": "u1"}).json()["layers"]["ranking"]["reason"]

    runtime = own_worker.runtime
    with monkeypatch.context() as patch:
        patch.setattr(runtime.config_sync, "refresh", lambda: 1 / 0)
        eventually(lambda: scrape(own_worker.anonymous)[AGE] > 0.6)
        elsewhere = ConfigSync(runtime.settings, runtime.store)
        elsewhere.commit(lambda now: edits.halt(now, "two-tower", author="a", reason="", now_ms=0))
        assert reason() == "assigned"
    eventually(lambda: reason() == "halted" and scrape(own_worker.anonymous)[AGE] < 0.6)


def test_a_task_that_dies_is_started_again(caplog):
    outcomes = [1, 0, 0]

    async def job():
        return 1 / outcomes.pop()

    asyncio.run(keep_running(job, pause_s=0))
    assert outcomes == [] and caplog.text.count("will be started again") == 2
