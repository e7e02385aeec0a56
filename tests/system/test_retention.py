"""`retention` on a running server."""

import json

from evenhand_service.runtime.clock import now_ms
from tests.support.evenhand import ADMIN_TOKEN, Server, evenhand
from tests.support.waiting import eventually

DAY_MS = 86_400_000
CONFIG = "layers: {ranking: {experiments: {x: {traffic: 1, arms: [{name: a}, {name: b}]}}}}\n"


def test_old_dates_go_but_not_the_history_of_a_running_phase_and_nothing_reads_as_lost(tmp_path):
    def run(*arguments):
        return evenhand(*arguments, "--url", server.url, EVENHAND_ADMIN_TOKEN=ADMIN_TOKEN).stdout

    def status_with(events):
        status = json.loads(run("status", "--json"))
        return status["archive"] and status["archive"]["events"] == events and status

    def report():
        return server.admin.get("/v1/experiments/x/results").json()

    rows = [f"click,user,u{n},{now_ms() - days * DAY_MS}" for n in range(50) for days in (80, 90, 400)]
    (tmp_path / "old.csv").write_text("\n".join(["type,unit_type,unit,time", *rows]))
    with Server(tmp_path / "node", partitions=2) as server:
        server.apply(CONFIG)
        run("import", tmp_path / "old.csv")
        assert eventually(lambda: status_with(150))["archive"]["trimmed_before_ms"] is None
        server.client.post("/v1/assign/batch", json={"requests": [{"unit": f"u{n}"} for n in range(50)]})
        eventually(lambda: sum(arm["units"] for arm in report()["arms"].values()) == 50)
        arms = report()["arms"]

        server.apply(CONFIG + "retention: 1d")
        trimmed_ms = eventually(lambda: status_with(50))["archive"]["trimmed_before_ms"]
        assert trimmed_ms % DAY_MS == 0 and 84 <= (now_ms() - trimmed_ms) / DAY_MS < 85.1
        assert "Trimmed    events dated before" in run("status")

        assert server.stop() == 0
        server.start()
        since_ms = now_ms()
        eventually(lambda: (server.admin.get("/v1/status").json()["consumers"]["as_of_ms"] or 0) > since_ms)
        assert (report()["arms"], report()["health"]["lost_events"]["status"]) == (arms, "pass")
